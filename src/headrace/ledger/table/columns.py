"""What is known about rows besides their cells. A table and its archive both have these columns."""

from __future__ import annotations

from headrace.ledger.table.keys import KeyColumn
from headrace.ledger.table.records import Origin
from headrace.ledger.table.rows import Rows, RowSet, RunMap
from headrace.ledger.table.stamps import Stamps
from headrace.ledger.table.tags import TagColumn


class RowColumns:
    def __init__(self) -> None:
        self.rows = RowSet()
        self.emitted = RowSet()
        self.by_key: dict[str, int] = {}
        self.keys = KeyColumn()
        self.tags, self.first_tags = TagColumn(), TagColumn()
        self.origins = RunMap[Origin]()
        self.stamps = Stamps()

    def ref(self, row: int) -> int | str:
        """Its key, or else its id."""
        return row if (key := self.keys.key(row)) is None else key

    def label(self, row: int) -> str:
        return f"key {ref!r}" if isinstance(ref := self.ref(row), str) else f"row {row}"

    def copy_rows(self, source: RowColumns, rows: Rows) -> None:
        """All but `by_key`, since two rows may then have one key."""
        members = RowSet(rows)
        self.rows |= members
        self.emitted |= source.emitted & members
        self.keys.copy_from(source.keys, rows)
        self.tags.copy_from(source.tags, rows)
        self.first_tags.copy_from(source.first_tags, rows)
        self.origins.copy_from(source.origins, rows)
        for start, stop, stamp in source.stamps.by_row.runs(rows) if source.stamps.by_row else ():
            self.stamps.set(range(start, stop), stamp)

    def erase_rows(self, rows: Rows) -> None:
        """From the columns that have a value for each row."""
        self.keys.set(rows, None)
        self.tags.erase(rows)
        self.first_tags.erase(rows)
        self.origins.set(rows, None)
        self.stamps.set(rows, None)
