"""What is logged from the oldest mark on, so that a rewind can undo the work of some tasks and keep the rest.

These are stored too: add fields only at the end, with defaults. An entry is replaced, never changed.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace.ledger.table.rows import Rows, RowSet


class Entry(Struct, tag_field="entry", array_like=True, gc=False):
    partition: str
    rows: Rows


class MarkMade(Entry, tag="mark"):
    name: str


class Departed(Entry, tag="departed"):
    """The rows are in the partition's archive."""


class Voided(Entry, tag="voided"):
    """The task that emitted the rows was rewound, so no later rewind brings them back."""


class TaskEntry(Entry):
    task: str | None  # None: a call that held no lease


class Had(TaskEntry, tag="had"):
    """A batch, or a global batch. After a rewind, it waits in `Task.replay`."""

    shards: list[int]  # how many of the rows each rank got
    version: int
    where: bytes | None  # the take's filter, if that is known
    full: bool  # False for the short batch at the end of a stream or step
    bounded: bool  # whether the take had `max_staleness`
    chances: list[float] | None = None  # with which the rows were drawn

    def by_rank(self) -> list[Rows]:
        return [self.rows[start:stop] for start, stop in pairwise(accumulate(self.shards, initial=0))]

    def without(self, unwanted: RowSet) -> Had:
        shards = [[row for row in shard if row not in unwanted] for shard in self.by_rank()]
        rows = [row for shard in shards for row in shard]
        chances = self.chances and [chance for row, chance in zip(self.rows, self.chances) if row not in unwanted]
        return replace(self, rows=rows, shards=list(map(len, shards)), chances=chances)


class Progressed(TaskEntry, tag="progressed"):
    how: Literal["finished", "returned", "emitted"]


class Retagged(TaskEntry, tag="retagged"):
    names: list[str]
    before: bytes  # all the tags that each row had


class CellsChanged(TaskEntry, tag="cells"):
    field: str
    how: Literal["wrote", "appended", "closed", "reopened"]  # an erase is a write of nothing
    before: Any = None  # a `CellMap` of the cells that were overwritten; where it is stored, its number


AnyEntry = MarkMade | Departed | Voided | Had | Progressed | Retagged | CellsChanged
