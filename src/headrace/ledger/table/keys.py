"""Each row's key, in blocks that never change, so that a copy of the column is cheap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from headrace.ledger.table.rows import Rows, RunMap
from headrace.ledger.table.tags import BLOCK_ROWS


class KeyBlock(Struct, eq=False, gc=False):
    first: int
    keys: tuple[str, ...]

    def cut(self, start: int, stop: int) -> tuple[str, ...]:
        return self.keys[start - self.first : stop - self.first]


class KeyColumn(RunMap[KeyBlock]):
    __slots__ = ()

    def name(self, first: int, keys: Sequence[str]) -> None:
        """Gives keys to consecutive rows."""
        for at in range(0, len(keys), BLOCK_ROWS):
            block = KeyBlock(first + at, tuple(keys[at : at + BLOCK_ROWS]))
            self.set_run(block.first, block.first + len(block.keys), block)

    def key(self, row: int) -> str | None:
        block = self.get(row)
        return None if block is None else block.keys[row - block.first]

    def read(self, rows: Rows) -> list[str | None]:
        if not self:
            return [None] * len(rows)
        found: list[str | None] = []
        for start, stop, block in self.runs(rows):
            found += [None] * (stop - start) if block is None else block.cut(start, stop)
        return found

    def keyed(self, rows: Rows) -> list[tuple[str, int]]:
        """The key and id of those rows that have a key."""
        return [(key, row) for key, row in zip(self.read(rows), rows) if key is not None] if self else []


def items(blocks: RunMap[KeyBlock]) -> Iterator[tuple[int, str]]:
    for start, stop, block in blocks:
        yield from enumerate(block.cut(start, stop), start)
