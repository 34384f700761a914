"""Memory for the results of reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.client import recycling
from headrace.settings import KIB, MIB
from headrace.store.extents import round_up
from headrace.store.mapping import PAGE

Buffer = NDArray[np.uint8]

OFFLOAD_BYTES = 4 * MIB  # from here, work on values leaves the event loop
_ONE_BLOCK_BYTES = 256 * KIB  # up to here, the fields of a result share one allocation


def _aligned(size: int, alignment: int) -> Buffer:
    if size >= recycling.FROM_BYTES:
        return recycling.results.allocate(size)
    spare = np.empty(size + alignment, np.uint8)
    start = -spare.__array_interface__["data"][0] % alignment
    return spare[start : start + size]


def allocate(sizes: Sequence[int]) -> list[Buffer]:
    """Large buffers start on a page, as large columns in a store do: some offsets between the two slow a copy."""
    if sum(sizes) > _ONE_BLOCK_BYTES:
        return [_aligned(size, PAGE if size >= 64 * KIB else 64) for size in sizes]
    block, buffers, start = _aligned(sum(sizes) + 64 * len(sizes), 64), [], 0
    for size in sizes:
        buffers.append(block[start : start + size])
        start += round_up(size, 64)
    return buffers
