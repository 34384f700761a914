"""Bytes that a read wants several times cross the network once.

A *repeat* is a (place, earlier place, size) triple. Places count the bytes of the whole read, repeats included.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from operator import itemgetter

from headrace.protocol.framing import triples

_END = itemgetter(1)


def leave_out(spans: Iterable[Sequence[int]], shared: Container[int]) -> tuple[list[int], list[int]]:
    """The (blob, offset, size) triples to send, and the repeats. Only the blobs in `shared` are looked at."""
    sent: dict[int, list[tuple[int, int, int]]] = {}  # each blob's (start, end, place), in order
    rest, repeats, place = list[int](), list[int](), 0
    for blob, offset, size in (span for each in spans for span in triples(each)):
        runs, end = sent.setdefault(blob, []) if blob in shared else [], offset + size
        while offset < end:
            at = bisect_right(runs, offset, key=_END)
            start, stop, earlier = runs[at] if at < len(runs) else (end, end, 0)
            if start <= offset:
                count = min(end, stop) - offset
                earlier += offset - start
                if repeats and (repeats[-3] + repeats[-1], repeats[-2] + repeats[-1]) == (place, earlier):
                    repeats[-1] += count
                else:
                    repeats += (place, earlier, count)
            else:
                count = min(end, start) - offset
                runs.insert(at, (offset, offset + count, place))
                rest += (blob, offset, count)
            offset, place = offset + count, place + count
    return rest, repeats


def split(
    views: list[memoryview], repeats: list[int], skipped: Container[int] = ()
) -> tuple[list[memoryview], list[memoryview], list[memoryview]]:
    """The parts of `views` that the payload fills; then those that are repeats, and what to copy into them.

    The repeats at the `skipped` places need no copy.
    """
    starts = list(accumulate(map(len, views), initial=0))

    def cut(place: int, end: int) -> Iterable[memoryview]:
        at = bisect_right(starts, place) - 1
        while place < end:
            yield (part := views[at][place - starts[at] : end - starts[at]])
            place, at = place + len(part), at + 1

    received, targets, sources, done = list[memoryview](), list[memoryview](), list[memoryview](), 0
    for place, earlier, size in triples(repeats):
        received += cut(done, place)
        done = place + size
        if place not in skipped:
            targets += cut(place, done)
            sources += cut(earlier, earlier + size)
    return [*received, *cut(done, starts[-1])], targets, sources
