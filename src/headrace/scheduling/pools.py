"""Sets of ids that hear of each add and discard, so that a draw costs time for the batch and not the backlog."""

from __future__ import annotations

import math
import random
from array import array
from bisect import bisect_left, insort
from collections.abc import Generator
from typing import Any, Protocol

from headrace.errors import InvalidArgument
from headrace.scheduling.paged import PagedDict

_CHUNK = 512  # entries in one sorted run: few enough that shifting them costs less than a Python call
_SCALE = 2.0**-40  # exact, and keeps the sum of any finite weights finite


class Pool(Protocol):
    def add(self, item: int, key: Any) -> None:
        """Add an item that is absent."""

    def discard(self, item: int) -> None:
        """Remove the item if it is present."""

    def __len__(self) -> int: ...

    def draw(self, rng: random.Random) -> Generator[int, None, None]:
        """Yield distinct members in the pool's order and remove none. Close it before changing the pool."""

    def chance(self, item: int) -> float:
        """The probability that this member is drawn first."""


class Ordered:
    """Smallest key first, ties by item. Keys are tuples that compare with each other."""

    __slots__ = ("_bounds", "_chunks", "_entries")

    def __init__(self) -> None:
        self._chunks: list[list[tuple[Any, ...]]] = []  # one sorted sequence of (*key, item), cut into chunks
        self._bounds: list[Any] = []  # for each chunk: at least its last entry, and below the next chunk's first
        self._entries = PagedDict[tuple[Any, ...]]()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, item: int, key: Any) -> None:
        if any(part != part for part in key):
            raise InvalidArgument(f"cannot order by {key!r}: NaN has no place in an order")
        entry = self._entries[item] = (*key, item)
        chunks, bounds = self._chunks, self._bounds
        if bounds and entry <= bounds[-1]:
            at = bisect_left(bounds, entry)
            chunk = chunks[at]
            insort(chunk, entry)
            if len(chunk) > 2 * _CHUNK:
                chunks[at : at + 1] = chunk[:_CHUNK], chunk[_CHUNK:]
                bounds.insert(at, chunk[_CHUNK - 1])
        elif bounds and len(chunks[-1]) < _CHUNK:
            chunks[-1].append(entry)
            bounds[-1] = entry
        else:
            chunks.append([entry])
            bounds.append(entry)

    def discard(self, item: int) -> None:
        if item not in self._entries:
            return
        at = bisect_left(self._bounds, entry := self._entries.pop(item))
        chunk = self._chunks[at]
        del chunk[0 if chunk[0] is entry else bisect_left(chunk, entry)]
        if not chunk:
            del self._chunks[at], self._bounds[at]

    def draw(self, rng: random.Random) -> Generator[int, None, None]:
        for chunk in self._chunks:
            for entry in chunk:
                yield entry[-1]

    def chance(self, item: int) -> float:
        return 1.0


def shuffled(items: Any, rng: random.Random) -> Generator[int, None, None]:
    """A Fisher-Yates shuffle of anything that can be indexed. It notes its swaps aside, and changes nothing."""
    swapped: dict[int, int] = {}
    for last in range(len(items) - 1, -1, -1):
        slot = rng.randrange(last + 1)
        yield items[swapped.get(slot, slot)]
        swapped[slot] = swapped.get(last, last)


class Uniform:
    """Every member is as likely as any other. Keys are ignored."""

    __slots__ = ("_items", "_slots")

    def __init__(self) -> None:
        self._items = array("q")
        self._slots = PagedDict[int]()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: int, key: Any = None) -> None:
        self._slots[item] = len(self._items)
        self._items.append(item)

    def discard(self, item: int) -> None:
        if item not in self._slots:
            return
        slot, last = self._slots.pop(item), self._items.pop()
        if last != item:
            self._items[slot] = last
            self._slots[last] = slot

    def draw(self, rng: random.Random) -> Generator[int, None, None]:
        return shuffled(self._items, rng)

    def chance(self, item: int) -> float:
        return 1 / len(self._items) if item in self._slots else 0.0


class Weighted:
    """Members are drawn in proportion to their keys. Those of weight zero come last, uniformly."""

    __slots__ = ("_items", "_slots", "_tree", "_weightless")

    def __init__(self) -> None:
        self._items = array("q")
        self._slots = PagedDict[int]()
        # Node i is the sum of nodes 2i and 2i + 1, and the second half holds the weights by slot.
        # Sums are always recomputed from the children and never adjusted, so rounding cannot build up.
        self._tree = array("d", [0.0, 0.0])
        self._weightless = Uniform()

    def __len__(self) -> int:
        return len(self._items) + len(self._weightless)

    def add(self, item: int, key: Any) -> None:
        if not isinstance(key, (int, float)) or not 0 <= key < math.inf:
            raise InvalidArgument(f"a weight must be a finite number that is not negative, not {key!r}")
        weight = key * _SCALE
        if weight == 0:
            self._weightless.add(item)
            return
        slot = len(self._items)
        if 2 * slot == len(self._tree):
            self._resize(2 * slot)
        self._slots[item] = slot
        self._items.append(item)
        self._set(slot, weight)

    def discard(self, item: int) -> None:
        if item not in self._slots:
            self._weightless.discard(item)
            return
        slot, last = self._slots.pop(item), self._items.pop()
        size, leaves = len(self._items), len(self._tree) // 2
        if last != item:
            self._items[slot] = last
            self._slots[last] = slot
            self._set(slot, self._tree[leaves + size])
        self._set(size, 0.0)
        if 4 * size < leaves and leaves > 1:
            self._resize(leaves // 2)

    def draw(self, rng: random.Random) -> Generator[int, None, None]:
        tree, leaves = self._tree, len(self._tree) // 2
        rest: dict[int, float] = {}  # sums without what was drawn, kept aside so that there is nothing to undo
        total = tree[1]
        for _ in range(len(self._items)):
            point, node = rng.random() * total, 1
            passed = []
            while node < leaves:
                node *= 2
                left, right = rest.get(node, tree[node]), rest.get(node + 1, tree[node + 1])
                if point >= left and right > 0:  # rounding must not lead into an empty branch
                    point -= left
                    node += 1
                    passed.append(left)
                else:
                    passed.append(right)
            yield self._items[node - leaves]
            total = 0.0
            for sibling in reversed(passed):
                rest[node] = total
                total += sibling
                node //= 2
        yield from self._weightless.draw(rng)

    def chance(self, item: int) -> float:
        if not self._items:
            return self._weightless.chance(item)
        tree = self._tree
        return tree[len(tree) // 2 + self._slots[item]] / tree[1] if item in self._slots else 0.0

    def _set(self, slot: int, weight: float) -> None:
        tree = self._tree
        node = len(tree) // 2 + slot
        tree[node] = weight
        while node > 1:
            weight += tree[node ^ 1]
            node //= 2
            tree[node] = weight

    def _resize(self, leaves: int) -> None:
        """To twice or half as many. The smaller tree is the left half of the larger, so no sum changes."""
        old, tree = self._tree, array("d", [0.0]) * (2 * leaves)
        source, target = len(old) // 2, leaves  # where a level starts, which is also its width
        while width := min(source, target):
            tree[target : target + width] = old[source : source + width]
            source, target = source // 2, target // 2
        tree[1], self._tree = old[1], tree
