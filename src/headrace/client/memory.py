"""Fast copies between a caller's memory and a store's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.client import recycling
from headrace.protocol.framing import pairs
from headrace.settings import KIB, MIB
from headrace.store.extents import round_up
from headrace.store.mapping import PAGE

Buffer = NDArray[np.uint8]

OFFLOAD_BYTES = 4 * MIB  # from here, work on values leaves the event loop
_UNLOCKED_BYTES = 256 * KIB  # from here, a copy lets other threads run


def _aligned(size: int, alignment: int) -> Buffer:
    if size >= recycling.FROM_BYTES:
        return recycling.results.allocate(size)
    spare = np.empty(size + alignment, np.uint8)
    start = -spare.__array_interface__["data"][0] % alignment
    return spare[start : start + size]


def allocate(sizes: Sequence[int]) -> list[Buffer]:
    """Large buffers start on a page, as large columns in a store do: some offsets between the two slow a copy."""
    if sum(sizes) > _UNLOCKED_BYTES:
        return [_aligned(size, PAGE if size >= 64 * KIB else 64) for size in sizes]
    block, buffers, start = _aligned(sum(sizes) + 64 * len(sizes), 64), [], 0
    for size in sizes:
        buffers.append(block[start : start + size])
        start += round_up(size, 64)
    return buffers


def copy(targets: Iterable[memoryview], sources: Iterable[memoryview]) -> None:
    """Both are one run of bytes of the same length, cut up in different places."""
    remaining, target = iter(targets), memoryview(b"")
    for source in sources:
        while source:
            while not target:
                target = next(remaining)
            count = min(len(source), len(target))
            if count < _UNLOCKED_BYTES:
                target[:count] = source[:count]
            else:
                np.copyto(np.frombuffer(target, np.uint8, count), np.frombuffer(source, np.uint8, count))
            source, target = source[count:], target[count:]


def views(arena: memoryview, extents: Sequence[int]) -> list[memoryview]:
    return [arena[start : start + size] for start, size in pairs(extents)]
