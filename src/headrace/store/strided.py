"""Windows on bytes that lie in pieces. The service imports this only when first asked to, since numpy is large."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from headrace.protocol.windows import Window


def copy_window(target: memoryview, window: Window, sources: Sequence[memoryview]) -> None:
    """`sources` are the bytes from the window's first to its last."""
    at = 0
    for index, part in across(list(map(len, sources)), [Window(0, window.run, window.steps)]):
        run = np.dtype((np.void, part.run))
        counts, strides = [count for count, _ in part.steps], [stride for _, stride in part.steps]
        np.copyto(np.ndarray(counts, run, target, at), np.ndarray(counts, run, sources[index], part.offset, strides))
        at += part.nbytes


def across(sizes: Sequence[int], windows: Sequence[Window]) -> Iterator[tuple[int, Window]]:
    """Windows on pieces of these sizes, laid back to back, as windows that each lie within the piece of that index."""
    starts = list(accumulate(sizes, initial=0))
    pending = list(reversed(windows))
    while pending:
        window = pending.pop()
        index = bisect_right(starts, window.offset) - 1
        room = starts[index + 1] - window.offset
        if window.reach <= room:
            yield index, Window(window.offset - starts[index], window.run, window.steps)
        else:
            pending += reversed(_split(window, room))


def _split(window: Window, room: int) -> list[Window]:
    """Two windows, or one with fewer steps. The first ends within `room` bytes if any of its repetitions does."""
    offset, run = window.offset, window.run
    if not window.steps:
        return [Window(offset, room), Window(offset + room, run - room)]
    (count, stride), *inner = window.steps
    if count == 1:
        return [Window(offset, run, tuple(inner))]
    first = max(1, (room - Window(0, run, tuple(inner)).reach) // stride + 1)
    return [
        Window(offset, run, ((first, stride), *inner)),
        Window(offset + first * stride, run, ((count - first, stride), *inner)),
    ]
