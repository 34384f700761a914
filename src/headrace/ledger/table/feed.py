"""The rows lately added, tagged or removed, so that a client can keep a listing current without asking for it all."""

from __future__ import annotations

from collections.abc import Iterable

from headrace.ledger.table.rows import RowSet

MIN_ENTRIES = 65536


class Feed:
    """Begins when first asked for, and is never saved: a reader that it cannot serve gets the whole listing."""

    def __init__(self, instance: int, now: float) -> None:
        self._identity = (instance, now)
        self._rows: list[int] = []
        self._forgotten = 0

    def note(self, rows: Iterable[int], present: int) -> None:
        self._rows += rows
        kept = max(MIN_ENTRIES, present)  # for a reader further behind, the whole listing is shorter
        if len(self._rows) > 2 * kept:
            self._forgotten += len(self._rows) - kept
            del self._rows[:-kept]

    @property
    def cursor(self) -> tuple[int, float, int]:
        return *self._identity, self._forgotten + len(self._rows)

    def since(self, cursor: tuple[int, float, int] | None) -> RowSet | None:
        if cursor is None or cursor[:2] != self._identity or cursor[2] < self._forgotten:
            return None
        return RowSet(self._rows[cursor[2] - self._forgotten :])
