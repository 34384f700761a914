"""Turns windows on a field into windows on the blobs that hold it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from headrace.protocol.windows import Window
from headrace.store.strided import across


def on_blobs(spans: Sequence[int], windows: Sequence[Window]) -> Iterator[tuple[int, Window]]:
    """`spans` are the field's (blob, offset, size) triples. Yields the same bytes in the same order, by blob."""
    for index, window in across(spans[2::3], windows):
        yield spans[3 * index], Window(spans[3 * index + 1] + window.offset, window.run, window.steps)
