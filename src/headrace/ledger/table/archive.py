"""The rows that have left the partitions of one name, and that a mark or the history still keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from headrace.ledger.table.blobs import Blobs
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.columns import RowColumns
from headrace.ledger.table.records import Group, Task
from headrace.ledger.table.rows import Rows, RowSet, RunMap
from headrace.protocol.options import PartitionSettings


class Fate(NamedTuple):
    when: float
    how: str  # "freed", "deleted", "cleared", "regenerated", "rewound" or "dropped"
    reason: str = ""  # of a drop
    wasted: bool = False  # whether its credit came back

    @property
    def why(self) -> str:
        return f"{self.how}: {self.reason}" if self.reason else self.how


class Archive(RowColumns):
    """A row that a lease still reads is here already, but its cells follow only when the table lets go of them."""

    def __init__(self) -> None:
        super().__init__()
        self.settings, self.sealed = PartitionSettings(), False  # to make the partition again, if it was cleared
        self.fates = RunMap[Fate]()
        self.groups = RunMap[Group]()  # only their ids and names count
        self.done: dict[str, RowSet] = {}  # by task
        self.uses: dict[str, dict[int, int]] = {}  # by task and row
        self.fields: dict[str, CellMap] = {}

    def field(self, name: str) -> CellMap:
        return self.fields.get(name) or self.fields.setdefault(name, CellMap(name))

    def add(self, source: RowColumns, groups: RunMap[Group], tasks: Mapping[str, Task], rows: Rows, fate: Fate) -> None:
        self.copy_rows(source, rows)
        for key, row in source.keys.keyed(rows):
            self.by_key[key] = max(row, self.by_key.get(key, row))
        self.groups.copy_from(groups, rows)
        self.fates.set(rows, fate)
        members = RowSet(rows)
        for name, task in tasks.items():
            if task.done.intersect(members):
                self.done.setdefault(name, RowSet()).update(task.done & members)
            if task.uses:
                self.uses.setdefault(name, {}).update({row: task.uses[row] for row in rows if row in task.uses})

    def remove(self, rows: Rows, blobs: Blobs | None) -> None:
        """Frees their bytes. Without `blobs`, a recount must follow."""
        members = RowSet(rows)
        for field in self.fields.values():
            if field.has_any(members):
                field.forget(rows) if blobs is None else field.let_go(rows, blobs)
        for key, row in self.keys.keyed(rows):
            if self.by_key.get(key) == row:
                del self.by_key[key]
        for each in (self.rows, self.emitted, *self.done.values()):
            each -= members
        for uses in filter(None, self.uses.values()):
            for row in rows:
                uses.pop(row, None)
        self.erase_rows(rows)
        self.fates.set(rows, None)
        self.groups.set(rows, None)
