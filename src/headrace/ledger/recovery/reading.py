"""Reads the rows and cells of a snapshot. It raises `ValueError` where they contradict each other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from msgspec.structs import replace

from headrace.ledger.recovery import snapshot as saved
from headrace.ledger.table.blobs import Blob
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.chunks import Chunk, Placement, make_chunk
from headrace.ledger.table.columns import RowColumns
from headrace.ledger.table.entries import Entry
from headrace.ledger.table.records import Origin
from headrace.ledger.table.rows import RowSet, compact
from headrace.protocol.cells import VARIES
from headrace.settings import MAX_ROWS_PER_CALL

E = TypeVar("E", bound=Entry)


class Reader:
    def __init__(self, next_row: int, blobs: Mapping[int, Blob], shift: int) -> None:
        """`blobs` are by the numbers that the snapshot has for them, and `shift` is added to its ids."""
        self._next_row, self._blobs, self.shift = next_row, blobs, shift
        self._chunks: dict[tuple[str, int, int], Chunk] = {}

    def reuse(self, cells: CellMap) -> None:
        """Its chunks stand for those that the snapshot lists too, so that a shared cell is counted in one place."""
        self._chunks.update({(cells.name, chunk.blob.id, chunk.start): chunk for _, chunk, _ in cells.stretches()})

    def run(self, start: int, stop: int) -> range:
        if not 0 <= start < stop <= min(self._next_row - self.shift, start + saved.MAX_RUN_ROWS):
            raise ValueError(f"there can be no run of rows from {start} to {stop}")
        return range(start + self.shift, stop + self.shift)

    def set(self, found: Iterable[tuple[int, int]]) -> RowSet:
        rows = RowSet()
        for run in found:
            rows |= RowSet(self.run(*run))
        return rows

    def ids(self, rows: Iterable[int]) -> list[int]:
        return [row + self.shift for row in rows]

    def entry(self, source: E) -> E:
        return replace(source, rows=compact(self.ids(source.rows)))

    def columns(self, target: RowColumns, source: saved.SavedRows) -> None:
        target.rows, target.emitted = self.set(source.rows), self.set(source.emitted)
        keyed = sorted((row + self.shift, key) for row, key in source.keys)
        target.by_key = {key: row for row, key in keyed if row in target.rows}
        for _, run in groupby(enumerate(keyed), lambda each: each[1][0] - each[0]):
            neighbours = [pair for _, pair in run]
            target.keys.name(neighbours[0][0], [key for _, key in neighbours])
        for start, stop, names, version in source.origins:
            target.origins.set(self.run(start, stop), Origin(names, version))
        for start, stop, stamp in source.stamps:
            target.stamps.set(self.run(start, stop), stamp)
        for start, stop, tags, first in source.tags:
            rows = self.run(start, stop)
            target.tags.set(rows, _one_each(tags, len(rows)))
            if first is None:
                target.first_tags.copy_from(target.tags, rows)
            else:
                target.first_tags.set(rows, _one_each(first, len(rows)))

    def cells(self, field: CellMap, source: saved.SavedField) -> CellMap:
        for form in source.families:
            field.forms.cover(form)
        chunks = [self._chunk(source.name, each) for each in source.chunks]
        for start, stop, number, base, repeat in source.cells:
            rows = self.run(start, stop)
            if repeat < 1 or base > start or field.ready.range_cardinality(rows.start, rows.stop):
                raise ValueError(f"the cells of `{field.name}` overlap, or lie outside their chunk")
            field.cells.set(rows, Placement(chunks[number], base + self.shift, repeat))
            field.ready.add_range(rows.start, rows.stop)
        for row, number, position in source.tails:
            field.tails[row + self.shift] = (*field.tails.get(row + self.shift, ()), (chunks[number], position))
        field.open = self.set(source.open)
        field.ready -= field.open
        return field

    def _chunk(self, field: str, source: saved.SavedChunk) -> Chunk:
        column, count = source.column, source.count
        sizes = [column.sizes] if isinstance(column.sizes, int) else column.sizes
        counted = len(column.dims) == count * column.form.shape.count(VARIES) and (
            sizes is not column.sizes or len(sizes) == count
        )
        if not (counted and 0 < count <= MAX_ROWS_PER_CALL) or min(column.start, *sizes, *column.dims) < 0:
            raise ValueError("a chunk has the wrong number of sizes, or a negative one")
        has_bytes = source.blob not in (0, saved.LOST_BLOB)
        chunk = make_chunk(
            column, count, self._blobs[source.blob] if has_bytes else Blob(source.blob, [], 0), source.version
        )
        if source.blob != saved.LOST_BLOB and sum(chunk.span(0, count)) > (chunk.blob.size or chunk.start):
            raise ValueError("a chunk lies outside its blob")
        return self._chunks.setdefault(source.identity(field), chunk) if has_bytes else chunk


def _one_each(tags: saved.TagList, count: int) -> saved.TagList:
    if len(tags) not in (1, count):
        raise ValueError(f"{len(tags)} sets of tags are given for {count} rows")
    return tags * (count // len(tags))
