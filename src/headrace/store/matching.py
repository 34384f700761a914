"""Finds the bytes that a new buffer begins with, if the store has them already.

Equal values, and values that share a prefix, begin with the same block. So only that block is hashed, and a hit is
checked byte by byte. Where a match ends, the next block is looked up together with that place. This makes a tree, in
which each turn of an agent finds every turn before it. A distinct buffer costs one hash.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

from headrace.settings import KIB, MIB
from headrace.store.blobs import Blob, Missing, Store

BLOCK = KIB
# A shorter value whose first block repeats one element is left alone. Every row has several such masks, and their
# links would cost time in every put to save little.
MASK_BYTES = 64 * KIB
COMPARE_BYTES = MIB  # between two yields


class Link(NamedTuple):
    """The bytes at `offset` of one blob are those at `at` of `source`."""

    offset: int
    size: int
    source: int
    at: int


class Matcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: dict[int, tuple[Blob, int, int]] = {}  # the offset and size of the new part of each buffer
        self._keys: dict[int, list[int]] = {}  # by blob

    def sift(self, blob: Blob, buffers: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Remembers the (offset, size) buffers that begin with a new block, and returns those that need a `match`.

        Distinct data goes no further, and one put may have thousands of buffers, so this takes many at a time.
        """
        runs, keys, known = self._runs, self._keys.setdefault(blob.id, []), []
        for offset, size, block in self._store.starts(blob, buffers, BLOCK):
            if size < MASK_BYTES and block.endswith(block[:-8]):
                continue
            if (key := hash(block)) in runs:
                known.append((offset, size))
            else:
                runs[key] = blob, offset, size
                keys.append(key)
        return known

    def match(self, blob: Blob, offset: int, size: int) -> Generator[None, None, list[Link]]:
        """Returns where the buffer's start lies already, and remembers the rest. Raises if that has been trimmed."""
        links: list[Link] = []
        end = offset + size
        while end - offset >= BLOCK:
            block = self._store.copy(blob, offset, BLOCK)
            key = hash((links[-1].source, links[-1].at + links[-1].size, block) if links else block)
            run = self._runs.get(key)
            if run is None or not (same := (yield from self._compare(blob, offset, *run, end - offset))):
                if not blob.freed:
                    self._runs[key] = blob, offset, end - offset
                    self._keys.setdefault(blob.id, []).append(key)
                break
            links.append(Link(offset, same, run[0].id, run[1]))
            offset += same
        return links

    def forget(self, blob: int) -> None:
        for key in self._keys.pop(blob, ()):
            if (run := self._runs.get(key)) is not None and run[0].id == blob:
                del self._runs[key]

    def _compare(
        self, blob: Blob, offset: int, source: Blob, at: int, length: int, limit: int
    ) -> Generator[None, None, int]:
        """The size of the common start: all `length` bytes, or a number of whole blocks."""

        def equal(start: int, count: int) -> bool:
            try:
                return self._store.equal(blob, offset + start, source, at + start, count)
            except Missing:
                return False

        same, end = 0, length if length <= limit else limit - limit % BLOCK
        while equal(same, count := min(COMPARE_BYTES, end - same)):
            if (same := same + count) == end:
                return same
            yield
        while count > BLOCK:  # the first difference is within the next `count` bytes
            half = max(BLOCK, count // (2 * BLOCK) * BLOCK)
            same, count = (same + half, count - half) if equal(same, half) else (same, half)
        return same
