"""Memory for large results, reused once the caller has let them go.

A copy into a new page costs several times a copy into a used one, and `malloc` keeps no large block.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from headrace.settings import MIB
from headrace.store.extents import round_up
from headrace.store.mapping import HUGE_PAGE, MADV_FREE, MADV_HUGEPAGE, PAGE

FROM_BYTES = 1 * MIB
MAX_SPARE_BYTES = 2048 * MIB
MAX_SPARE_BLOCKS = 128


class Recycler:
    """It never waits for its lock, since a finalizer may run while the same thread holds it."""

    def __init__(self, max_spare_bytes: int = MAX_SPARE_BYTES) -> None:
        self._max_spare_bytes = max_spare_bytes
        self.forget_all()

    def forget_all(self) -> None:
        self._spare: list[mmap.mmap] = []  # the longest unused first
        self._lock = threading.Lock()

    @property
    def spare_bytes(self) -> int:
        return sum(map(len, self._spare))

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """It starts on a page. Its block comes back when the last array or tensor that views it has gone."""
        block = self._reuse(size) or _new_block(size)
        buffer = np.frombuffer(block, np.uint8, size)  # numpy makes this the base of all its views
        weakref.finalize(buffer, self._keep, block).atexit = False
        return buffer

    def _reuse(self, size: int) -> mmap.mmap | None:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            # A result that the caller keeps must not hold much more than its own size.
            block = min((each for each in self._spare if size <= len(each) <= 2 * size), key=len, default=None)
            if block is not None:
                self._spare.remove(block)
            return block
        finally:
            self._lock.release()

    def _keep(self, block: mmap.mmap) -> None:
        if len(block) > self._max_spare_bytes or not self._lock.acquire(blocking=False):
            return
        try:
            _advise(block, MADV_FREE)  # the kernel may take the pages if memory runs short
            self._spare.append(block)
            while len(self._spare) > MAX_SPARE_BLOCKS or self.spare_bytes > self._max_spare_bytes:
                del self._spare[0]
        finally:
            self._lock.release()


def _new_block(size: int) -> mmap.mmap:
    """With room for the next step's result to be larger. Pages that are never touched cost nothing."""
    huge = size >= 2 * HUGE_PAGE
    try:
        block = mmap.mmap(-1, round_up(size + size // 4, HUGE_PAGE if huge else PAGE), mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes for a result: {error.strerror}") from None
    if huge:
        _advise(block, MADV_HUGEPAGE)
    return block


def _advise(block: mmap.mmap, advice: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without it
            block.madvise(advice)


results = Recycler()
os.register_at_fork(after_in_child=results.forget_all)  # a write to the parent's pages would copy them first
