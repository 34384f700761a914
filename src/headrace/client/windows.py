"""Turns windows on a field into windows on the blobs that hold it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from headrace.protocol.windows import Window


def on_blobs(spans: Sequence[int], windows: Sequence[Window]) -> Iterator[tuple[int, Window]]:
    """`spans` are the field's (blob, offset, size) triples. Yields the same bytes in the same order, by blob."""
    starts = list(accumulate(spans[2::3], initial=0))
    pending = list(reversed(windows))
    while pending:
        window = pending.pop()
        index = bisect_right(starts, window.offset) - 1
        room = starts[index + 1] - window.offset
        if window.reach <= room:
            offset = spans[3 * index + 1] + window.offset - starts[index]
            yield spans[3 * index], Window(offset, window.run, window.steps)
        else:  # an extended cell lies in several blobs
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
