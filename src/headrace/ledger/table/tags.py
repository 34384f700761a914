"""Each row's tags, kept as MessagePack: a tenth of a dict's memory, and a reply can carry them as they are."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct

from headrace.ledger.table.chunks import packed
from headrace.ledger.table.rows import Rows, RunMap, runs
from headrace.protocol.tags import Tags

BLOCK_ROWS = 256  # a block stays for as long as any of its rows does

_NO_TAGS = b"\x80"
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode


class TagBlock(Struct, eq=False, gc=False):
    first: int
    data: bytes
    offsets: array[int] | None = None  # None: `data` is what every one of the rows has

    def cut(self, start: int, stop: int) -> bytes:
        if self.offsets is None:
            return self.data * (stop - start)
        return self.data[self.offsets[start - self.first] : self.offsets[stop - self.first]]

    def nbytes(self, start: int, stop: int) -> int:
        if self.offsets is None:
            return len(self.data) * (stop - start)
        return self.offsets[stop - self.first] - self.offsets[start - self.first]


def list_header(count: int) -> bytes:
    return b"\xdd" + count.to_bytes(4, "big")


def encoded_list(count: int, parts: Sequence[bytes]) -> Any:
    """Stands in a message for a list of `count` items, which `parts` hold encoded already."""
    return Raw(b"".join([list_header(count), *parts]))


def encoded_bytes(tags: Sequence[Tags] | None) -> int:
    return len(_encode(tags)) if tags else 0


class TagColumn:
    def __init__(self) -> None:
        self.blocks = RunMap[TagBlock]()
        self.nbytes = 0

    def set(self, rows: Rows, tags: Sequence[Tags]) -> None:
        self.erase(rows)
        parts, at = list(map(_encode, tags)), 0
        for start, end in runs(rows):
            for first in range(start, end, BLOCK_ROWS):
                stop = min(first + BLOCK_ROWS, end)
                own = parts[at : (at := at + stop - first)]
                if own.count(own[0]) < len(own):
                    self._place(
                        first, stop, TagBlock(first, b"".join(own), packed(accumulate(map(len, own), initial=0)))
                    )
                elif own[0] != _NO_TAGS:
                    self._place(first, stop, TagBlock(first, own[0]))

    def copy_from(self, other: TagColumn, rows: Rows) -> None:
        """The two then share the bytes."""
        self.erase(rows)
        for start, stop, block in other.blocks.runs(rows):
            if block is not None:
                self._place(start, stop, block)

    def _place(self, start: int, stop: int, block: TagBlock) -> None:
        self.blocks.set_run(start, stop, block)
        self.nbytes += block.nbytes(start, stop)

    def erase(self, rows: Rows) -> None:
        found = self.blocks.runs(rows) if self.blocks else ()
        if sizes := [block.nbytes(start, stop) for start, stop, block in found if block]:
            self.blocks.set(rows, None)
            self.nbytes -= sum(sizes)

    def encoded(self, rows: Rows) -> Any:
        """For a reply's list of the rows' tags."""
        found = self.blocks.runs(rows)
        parts = [block.cut(start, stop) if block else _NO_TAGS * (stop - start) for start, stop, block in found]
        return encoded_list(len(rows), parts)

    def encoded_each(self, rows: Rows) -> list[Any]:
        """For a reply that has each row's tags in a place of their own."""
        found: list[Raw] = []
        for start, stop, block in self.blocks.runs(rows):
            if block is None or block.offsets is None:
                found += [Raw(block.data if block else _NO_TAGS)] * (stop - start)
            else:
                offsets = block.offsets[start - block.first : stop - block.first + 1]
                found += [Raw(block.data[begin:end]) for begin, end in pairwise(offsets)]
        return found

    def read(self, rows: Rows) -> list[Tags]:
        found: list[Tags] = _decode(self.encoded(rows))
        return found
