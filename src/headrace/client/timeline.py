"""Turns the ledger's history into what each worker was doing, and when."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from headrace.protocol.status import Event

_WAITS = ("waited", "waiting", "blocked", "blocking")  # the last two are puts that wait for room


class Span(Struct, frozen=True, gc=False):
    """Work runs from a take to the giving back of rows, so a batch that is finished in parts has a span for each."""

    worker: str
    task: str  # empty for a wait that is no take
    partition: str
    kind: Literal["work", "wait"]
    began: float  # seconds since 1970, by the ledger's clock
    ended: float
    rows: int = 0  # how many
    outcome: str = ""  # the event that ended it, such as "committed" or "worker died"


def spans(events: Iterable[Event]) -> list[Span]:
    """In the order in which they began."""
    found = [
        Span(
            event.worker,
            event.task,
            event.partition,
            "wait" if event.what in _WAITS else "work",
            event.began,
            event.time,
            event.count or len(event.rows),
            event.what,
        )
        for event in events
        if event.began is not None
    ]
    return sorted(found, key=lambda span: (span.began, span.ended))
