"""The rows that one client has been handed from one topic, and has yet to acknowledge."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress

from headrace.client.batch import Batch
from headrace.errors import StaleHandle


class Holds:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[str, dict[int, tuple[Batch, int]]] = {}  # by consumer and row: a batch, and a position in it

    def add(self, consumer: str, batch: Batch) -> None:
        with self._lock:
            self._held.setdefault(consumer, {}).update({row: (batch, at) for at, row in enumerate(batch.rows)})

    def lacks(self, consumer: str, rows: list[int]) -> list[int]:
        return [row for row in rows if row not in self._held.get(consumer, ())]

    def pop(self, consumer: str, rows: Iterable[int] | None = None) -> list[Batch]:
        """The parts of batches that hold these rows, for the caller to finish."""
        parts: dict[Batch, list[int]] = {}
        with self._lock:
            held = self._held.get(consumer, {})
            for row in list(held) if rows is None else rows:
                if (place := held.pop(row, None)) is not None:
                    parts.setdefault(place[0], []).append(place[1])
        return [batch.select(positions) for batch, positions in parts.items()]

    def commit(self, consumer: str, rows: Iterable[int] | None = None) -> None:
        for part in self.pop(consumer, rows):
            with suppress(StaleHandle):  # the step has ended, or the rows have gone back already
                part.commit()

    def release(self, consumer: str, rows: Iterable[int] | None = None) -> None:
        for part in self.pop(consumer, rows):
            part.release()
