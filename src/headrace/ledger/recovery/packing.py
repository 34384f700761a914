"""Lays a checkpoint's cells back to back in packs, so that it is about the size of its data."""

from __future__ import annotations

from collections.abc import Iterator

from headrace.errors import Unavailable
from headrace.ledger.recovery.snapshot import LOST_BLOB, SavedChunk
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.chunks import Chunk
from headrace.ledger.table.rows import SLICE_ROWS
from headrace.protocol.replies import Saved
from headrace.settings import MIB

PACK_BYTES = 64 * MIB
PACK_SPANS = 4096  # a pack is one read, and a store answers no other call while it looks up the spans


class Packer:
    def __init__(self, capacities: list[int], with_past: bool) -> None:
        self.packs = Saved([], {})
        self.sizes: list[int] = []
        # A pack passes through a store in one piece, so even a small store that spills can load its own checkpoint.
        self._limit = min([PACK_BYTES, *(capacity // 4 for capacity in capacities)])
        self._partition: str | None = None
        self._kept: dict[Chunk, list[int]] = {}
        self._packed: dict[tuple[str, int, int], SavedChunk] | None = {} if with_past else None

    def include(self, kept: CellMap) -> Iterator[None]:
        """A chunk is packed once, so this must hear of the cells that the past has before the first `pack`."""
        for count, (_, chunk, positions) in enumerate(kept.stretches(), 1):
            self._kept.setdefault(chunk, []).extend((positions.start, positions.stop))
            if not count % SLICE_ROWS:
                yield

    def packed(self, field: str, source: SavedChunk) -> SavedChunk:
        """For a chunk of a mark's image, all of whose cells have been packed for a table or for the past."""
        return source if source.blob <= 0 else (self._packed or {})[source.identity(field)]

    def pack(self, partition: str, field: str, chunk: Chunk, source: SavedChunk, edges: list[int] | None) -> SavedChunk:
        """`edges` has the start and stop of each stretch of positions that a table has. It is None for the past."""
        identity = source.identity(field)
        if self._packed is not None and source.blob > 0 and identity in self._packed:
            return self._packed[identity]
        if edges is None and chunk.blob.is_lost:
            source.blob = LOST_BLOB
        else:
            source.blob = self._lay(partition, chunk, source, [*(edges or ()), *self._kept.pop(chunk, ())])
        if self._packed is not None:
            self._packed[identity] = source
        return source

    def _lay(self, partition: str, chunk: Chunk, source: SavedChunk, edges: list[int]) -> int:
        """Changes the column to match, and returns the pack."""
        column, stretches, end = source.column, [], 0
        for start, stop in sorted(zip(edges[::2], edges[1::2])):
            if stop > end:  # rows that share a cell overlap
                stretches.append((max(start, end), stop - max(start, end)))
                end = stop
        if sum(count for _, count in stretches) < chunk.count:
            column.sizes = sizes = [0] * chunk.count
            for first, count in stretches:
                sizes[first : first + count] = chunk.sizes(first, count)
        spans = [span for stretch in stretches if (span := chunk.span(*stretch))[1]]
        column.start, nbytes, packs = 0, sum(size for _, size in spans), self.sizes
        if not nbytes:
            return 0
        if not chunk.blob.homes:
            raise Unavailable("some rows have just been lost with their store; save again")
        # A pack belongs to one partition, so that clearing that frees it.
        is_full = bool(packs) and (packs[-1] + nbytes > self._limit or len(self.packs.packs[-1]) >= 3 * PACK_SPANS)
        if partition != self._partition or is_full:
            self._partition = partition
            packs.append(0)
            self.packs.packs.append([])
        column.start, packs[-1] = packs[-1], packs[-1] + nbytes
        self.packs.homes[chunk.blob.id] = chunk.blob.homes
        self.packs.packs[-1] += [number for span in spans for number in (chunk.blob.id, *span)]
        return len(packs)
