"""A set of free byte ranges that merges neighbours, and finds a fit without a search."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Extents:
    def __init__(self) -> None:
        self.total = 0
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}  # by end
        self._bins: list[dict[int, None]] = [{} for _ in range(65)]  # starts, by the bit length of the size

    def add(self, start: int, size: int) -> None:
        if not size:
            return
        if (before := self._start_of.get(start)) is not None:
            start, size = before, size + self.remove(before)
        if start + size in self._size_at:
            size += self.remove(start + size)
        self._size_at[start] = size
        self._start_of[start + size] = start
        self._bins[size.bit_length()][start] = None
        self.total += size

    def remove(self, start: int) -> int:
        """Returns the extent's size."""
        size = self._size_at.pop(start)
        del self._start_of[start + size], self._bins[size.bit_length()][start]
        self.total -= size
        return size

    def take(self, size: int, alignment: int) -> int | None:
        """The start of one range of this size, cut from about the smallest extent that has it."""
        for starts in islice(self._bins, size.bit_length(), None):
            for start in islice(reversed(starts), 8) if starts else ():
                aligned = round_up(start, alignment)
                if aligned + size <= start + self._size_at[start]:
                    self.cut(start, aligned, size)
                    return aligned
        return None

    def cut(self, start: int, offset: int, size: int) -> None:
        """Removes a range that lies inside the extent at `start`."""
        end = start + self.remove(start)
        self.add(start, offset - start)
        self.add(offset + size, end - offset - size)

    def largest_first(self, at_least: int) -> Iterator[tuple[int, int]]:
        """The caller must remove each extent, or all but less than `at_least` of it, or stop."""
        for starts in reversed(self._bins[(at_least - 1).bit_length() + 1 :]):
            while starts:
                start = next(reversed(starts))
                yield start, self._size_at[start]
