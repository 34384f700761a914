"""Rows are only ids. A batch is mostly a few runs of consecutive ids, so work is done for each run, not each row."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from itertools import islice
from typing import Any, Generic, TypeVar

from pyroaring import BitMap64

T = TypeVar("T")

RowSet = BitMap64
Rows = Sequence[int]  # in the caller's order; a `range` where possible, which every function here is quick on

SLICE_ROWS = 256  # long work stops after so many, to let other calls in
NO_ROW = -2  # not -1, which would be consecutive with row 0

_PAGE_BITS = 12
_PAGE_END = (1 << _PAGE_BITS) - 1
_NO_PAGES = frozenset[int]()
_EMPTY_PAGE: tuple[list[int], list[Any]] = ([NO_ROW - 1], [None])


def compact(ids: list[int]) -> Rows:
    """The same ids, as a range if they are consecutive."""
    if not ids:
        return ids
    span = range(ids[0], ids[0] + len(ids))
    return span if ids[-1] == span[-1] and (len(ids) < 3 or ids == list(span)) else ids


def has_run(rows: RowSet, start: int, stop: int) -> bool:
    # The library's `contains_range` can say yes when the last block of 2**16 ids is missing, and a later one is not.
    return rows.range_cardinality(start, stop) == stop - start


def in_order(rows: RowSet, limit: int | None = None) -> Rows:
    """The oldest rows of a set."""
    count = len(rows) if limit is None else min(limit, len(rows))
    if not count:
        return ()
    first = rows.min()
    return range(first, first + count) if has_run(rows, first, first + count) else list(islice(rows, count))


def pop_slice(rows: RowSet, more: int = 0) -> RowSet:
    """Removes and returns the oldest rows of a set: as many as one slice of work takes, and so many more."""
    oldest = rows.copy() if len(rows) <= SLICE_ROWS + more else RowSet(in_order(rows, SLICE_ROWS + more))
    rows -= oldest
    return oldest


def runs(rows: Rows) -> list[tuple[int, int]]:
    """The start and stop of each stretch of consecutive ids."""
    if not rows:
        return []
    if type(rows) is range:
        return [(rows.start, rows.stop)]
    found, start, stop = [], rows[0], rows[0]
    for row in rows:
        if row != stop:
            found.append((start, stop))
            start = row
        stop = row + 1
    found.append((start, stop))
    return found


class RunMap(Generic[T]):
    """A value for each row, or None. Neighbours with equal values share one entry."""

    __slots__ = ("_pages", "_shared")

    def __init__(self) -> None:
        # Each value holds from its start until the next start. Pages keep the lists short enough to insert into.
        self._pages: dict[int, tuple[list[int], list[T | None]]] = {}
        self._shared: AbstractSet[int] = _NO_PAGES  # that a copy has too, and that are copied before they change

    def __bool__(self) -> bool:
        return bool(self._pages)

    def get(self, row: int) -> T | None:
        starts, values = self._pages.get(row >> _PAGE_BITS, _EMPTY_PAGE)
        return values[bisect_right(starts, row) - 1]

    def runs(self, rows: Rows) -> list[tuple[int, int, T | None]]:
        """The start, stop and value of each stretch of these rows that has one value."""
        found, page_of = [], self._pages.get
        for start, stop in ((rows.start, rows.stop),) if type(rows) is range else runs(rows):
            while start < stop:
                starts, values = page_of(start >> _PAGE_BITS, _EMPTY_PAGE)
                at = bisect_right(starts, start)
                end = starts[at] if at < len(starts) else (start | _PAGE_END) + 1
                if end >= stop:
                    found.append((start, stop, values[at - 1]))
                    break
                end = min(stop, (start | _PAGE_END) + 1)
                edges = starts[at : bisect_left(starts, end, at)]
                found += zip([start, *edges], [*edges, end], values[at - 1 : at + len(edges)])
                start = end
        return found

    def values(self, rows: Rows) -> list[T | None]:
        if not self._pages:
            return [None] * len(rows)
        found: list[T | None] = []
        for start, stop, value in self.runs(rows):
            found += [value] * (stop - start)
        return found

    def distinct(self, rows: Rows) -> list[T]:
        return list({value: None for _, _, value in self.runs(rows) if value is not None}) if self._pages else []

    def set(self, rows: Rows, value: T | None) -> None:
        if value is not None or self._pages:
            for start, stop in runs(rows):
                self.set_run(start, stop, value)

    def copy_from(self, other: RunMap[T], rows: Rows) -> None:
        """For those of the rows that have a value there."""
        for start, stop, value in other.runs(rows) if other._pages else ():
            if value is not None:
                self.set_run(start, stop, value)

    def set_run(self, start: int, stop: int, value: T | None) -> None:
        number = start >> _PAGE_BITS
        while (stop - 1) >> _PAGE_BITS > number:
            self.set_run(start, start := (start | _PAGE_END) + 1, value)
            number += 1
        page = self._pages.get(number)
        if page is None:
            if value is not None:
                self._pages[number] = ([NO_ROW - 1, start, stop], [None, value, None])
            return
        if number in self._shared:
            page = self._pages[number] = (page[0][:], page[1][:])
            self._shared -= {number}
        starts, values = page
        if start == starts[-1] and value is not None:  # as most writes are: right after the last
            if values[-2] == value:
                starts[-1] = stop
            else:
                starts.append(stop)
                values.insert(-1, value)
            return
        low = bisect_left(starts, start)
        high = bisect_right(starts, stop, low)
        after = values[high - 1]
        edges: tuple[tuple[int, ...], tuple[T | None, ...]]
        if values[low - 1] != value:
            edges = ((start, stop), (value, after)) if after != value else ((start,), (value,))
        else:
            edges = ((stop,), (after,)) if after != value else ((), ())
        starts[low:high], values[low:high] = edges
        if len(starts) == 1:
            del self._pages[number]

    def __iter__(self) -> Iterator[tuple[int, int, T]]:
        """Every stretch that has a value. Pages come in the order in which they were made."""
        for starts, values in self._pages.values():
            for start, stop, value in zip(starts, islice(starts, 1, None), values):
                if value is not None:
                    yield start, stop, value

    def drain(self) -> Iterator[T]:
        """Empties the map as it goes, so that a large one is not freed all at once."""
        while self._pages:
            yield from filter(None, self._pages.popitem()[1][1])

    def copy(self) -> RunMap[T]:
        """It costs only a step for each page."""
        twin = RunMap[T]()
        twin._pages = {number: self._pages[number] for number in sorted(self._pages)}
        self._shared, twin._shared = set(self._pages), set(self._pages)
        return twin


class RowCounts:
    """A count for each row, kept as one set for each binary digit."""

    def __init__(self) -> None:
        self._digits: list[RowSet] = []

    def increment(self, rows: RowSet) -> None:
        for digit in self._digits:
            if not digit.intersect(rows):
                digit |= rows
                return
            carry = digit & rows
            digit ^= rows
            rows = carry
        self._digits.append(rows.copy())

    def decrement(self, rows: RowSet) -> None:
        for digit in self._digits:
            if rows <= digit:
                digit -= rows
                return
            borrow = rows - digit
            digit ^= rows
            rows = borrow

    def zero_among(self, rows: RowSet) -> RowSet:
        for digit in self._digits:
            if digit.intersect(rows):
                rows = rows - digit
        return rows

    def get(self, row: int) -> int:
        return sum(1 << place for place, digit in enumerate(self._digits) if row in digit)
