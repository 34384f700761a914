"""Deadlines by key, in the caller's time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import Any

Key = tuple[Any, ...]


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Key]] = []
        self._live: dict[Key, tuple[float, int, Key]] = {}
        self._serial = itertools.count()

    def set(self, key: Key, when: float) -> None:
        self._live[key] = entry = (when, next(self._serial), key)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(self._live.values())

    def cancel(self, key: Key) -> None:
        self._live.pop(key, None)

    def earliest(self) -> float | None:
        heap = self._heap
        while heap and self._live.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def due(self, now: float) -> Iterator[Key]:
        while (when := self.earliest()) is not None and when <= now:
            key = heapq.heappop(self._heap)[2]
            del self._live[key]
            yield key
