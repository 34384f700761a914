"""Each row's stamp: the oldest version that wrote any of it."""

from __future__ import annotations

from headrace.ledger.table.rows import Rows, RowSet, RunMap


class Stamps:
    def __init__(self) -> None:
        self.by_row = RunMap[int]()
        self._by_version: dict[int, RowSet] = {}

    def set(self, rows: Rows, version: int | None) -> None:
        for start, stop, old in self.by_row.runs(rows) if self.by_row or version is not None else ():
            if old != version:
                self._move(start, stop, old, version)

    def lower(self, rows: Rows, version: int) -> None:
        for start, stop, old in self.by_row.runs(rows):
            if old is None or version < old:
                self._move(start, stop, old, version)

    def _move(self, start: int, stop: int, old: int | None, new: int | None) -> None:
        self.by_row.set_run(start, stop, new)
        if old is not None:
            self._by_version[old].remove_range(start, stop)
            if not self._by_version[old]:
                del self._by_version[old]
        if new is not None:
            self._by_version.setdefault(new, RowSet()).add_range(start, stop)

    def oldest(self, rows: Rows) -> int | None:
        return min(self.by_row.distinct(rows), default=None)

    def older_than(self, version: int, among: RowSet) -> RowSet:
        found = RowSet()
        for stamp, rows in self._by_version.items():
            if stamp < version and rows.intersect(among):
                found |= rows & among
        return found
