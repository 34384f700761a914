"""Puts off the release of bytes that somebody else still needs."""

from __future__ import annotations

from bisect import bisect_right

_RELEASED, _HOLD = 1, 2  # a state is the sum of these


class Holds:
    """False while nothing is held. `unhold` and `release` return the (start, size) pairs that can be freed now."""

    __slots__ = ("_starts", "_states", "kept")

    def __init__(self) -> None:
        self.kept = 0  # bytes that are released, but held
        self._starts, self._states = [0], [0]  # each state lasts until the next start

    def __bool__(self) -> bool:
        return len(self._starts) > 1

    def hold(self, start: int, size: int) -> None:
        """The bytes must not have been freed."""
        first, last = self._split(start), self._split(start + size)
        self._states[first:last] = [state + _HOLD for state in self._states[first:last]]
        self._join(last, last)
        self._join(first, first)

    def unhold(self, start: int, size: int) -> list[int]:
        """Ends one earlier `hold` of the same range."""
        free: list[int] = []
        starts, states = self._starts, self._states
        first, last = self._split(start), self._split(start + size)
        for at in range(first, last):
            states[at] -= _HOLD
            if states[at] == _RELEASED:
                states[at] = 0
                free += (starts[at], starts[at + 1] - starts[at])
                self.kept -= free[-1]
        self._join(first, last)
        return free

    def release(self, start: int, size: int) -> list[int]:
        """The owner has no more use for these bytes."""
        free: list[int] = []
        starts, states = self._starts, self._states
        first, last = self._split(start), self._split(start + size)
        for at in range(first, last):
            if not states[at]:
                free += (starts[at], starts[at + 1] - starts[at])
            elif not states[at] & _RELEASED:
                states[at] += _RELEASED
                self.kept += starts[at + 1] - starts[at]
        self._join(first, last)
        return free

    def unreleased(self, start: int, size: int) -> list[int]:
        starts, found = self._starts, list[int]()
        first, last = self._split(start), self._split(start + size)
        for at in range(first, last):
            if not self._states[at] & _RELEASED:
                found += (starts[at], starts[at + 1] - starts[at])
        self._join(first, last)
        return found

    def _split(self, start: int) -> int:
        at = bisect_right(self._starts, start)
        if self._starts[at - 1] == start:
            return at - 1
        self._starts.insert(at, start)
        self._states.insert(at, self._states[at - 1])
        return at

    def _join(self, first: int, last: int) -> None:
        for at in range(last, max(first, 1) - 1, -1):
            if self._states[at] == self._states[at - 1]:
                del self._starts[at], self._states[at]
