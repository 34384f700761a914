"""Clients, as the ledger knows them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.ledger.table.facts import Outcome
from headrace.ledger.table.records import Lease


class Caller(NamedTuple):
    """A slot has one call at a time, so the last outcome of each is enough to recognise a retry."""

    session: int
    slot: int
    call: int


@dataclass(eq=False)
class Session:
    id: int
    worker: str
    attached: bool = False
    leases: dict[int, Lease] = field(default_factory=dict)
    last: dict[int, tuple[int, Outcome | None]] = field(default_factory=dict)  # the call and its outcome, by slot
