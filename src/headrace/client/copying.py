"""Copies between a caller's memory and a store's. One core cannot fill the memory bus, so a large copy gets helpers."""

from __future__ import annotations

import _thread
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from headrace.protocol.framing import pairs
from headrace.settings import KIB, MIB

UNLOCKED_BYTES = 256 * KIB  # from here, a copy lets other threads run
BYTES_FOR_A_HELPER = 4 * MIB  # less is done before a thread has started
MAX_HELPERS = 3

_Job = tuple[memoryview, memoryview]  # a target and its source


def views(arena: memoryview, extents: Sequence[int]) -> Iterator[memoryview]:
    """Not a list: thousands of live views would set off the garbage collector, whose full pass is slow beside torch."""
    return (arena[start : start + size] for start, size in pairs(extents))


def copy(targets: Iterable[memoryview], sources: Iterable[memoryview]) -> None:
    """Both are one run of bytes of the same length, cut up in different places. They must not overlap."""
    remaining, target, at, room, large = iter(targets), memoryview(b""), 0, 0, list[_Job]()
    for source in sources:
        count = len(source)
        if count <= room and count < UNLOCKED_BYTES:
            target[at : at + count] = source
            at, room = at + count, room - count
            continue
        while source:
            while not room:
                at, room = 0, len(target := next(remaining))
            count = min(len(source), room)
            if count < UNLOCKED_BYTES:
                target[at : at + count] = source[:count]
            else:
                large.append((target[at : at + count], source[:count]))
            source, at, room = source[count:], at + count, room - count
    if large:
        _copy_together(large)


def _copy_together(large: list[_Job]) -> None:
    total = sum(len(source) for _, source in large)
    helpers = min(MAX_HELPERS, total // BYTES_FOR_A_HELPER, _cores() - 1)
    # Few pieces, since each ends with a wait for the interpreter's lock.
    step = max(UNLOCKED_BYTES, total // (8 * helpers)) if helpers else total
    jobs = deque((a[at : at + step], b[at : at + step]) for a, b in large for at in range(0, len(a), step))
    busy = [_thread.allocate_lock() for _ in range(helpers)]
    try:
        for lock in busy:
            with suppress(RuntimeError):  # no thread is to be had
                _thread.start_new_thread(_help, (jobs, lock))  # `threading` would wait for it to start
        _work(jobs.popleft)
    finally:
        jobs.clear()
        for lock in busy:  # even after Ctrl-C, since the caller is about to give this memory up
            with lock:
                pass


def _help(jobs: deque[_Job], busy: _thread.LockType) -> None:
    with busy:
        _work(jobs.pop)


def _work(take: Callable[[], _Job]) -> None:
    with suppress(IndexError):
        while True:
            target, source = take()
            np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
