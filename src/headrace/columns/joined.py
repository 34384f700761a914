"""A field's bytes, where they lie in several arrays."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from headrace.columns.elements import Array


class Joined:
    """A slice that lies within one array is a view of it. `np.asarray` makes one array of any other, by a copy."""

    def __init__(self, pieces: list[Array]) -> None:
        self._pieces, self._starts = pieces, list(accumulate(map(len, pieces), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: slice) -> Array | Joined:
        start, stop, _ = index.indices(len(self))
        if start >= stop:
            return self._pieces[0][:0]
        numbers = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop))
        parts = [self._pieces[at][max(start - self._starts[at], 0) : stop - self._starts[at]] for at in numbers]
        return parts[0] if len(parts) == 1 else Joined(parts)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.concatenate(self._pieces)
