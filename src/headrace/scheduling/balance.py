"""Split items into parts so that the heaviest part is as light as can be found quickly."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heapify, heappop, heappush, heapreplace

from headrace.errors import InvalidArgument

# The search runs in the service's only thread, so it stops after this many probes.
_PROBES_BASE = 2048
_PROBES_PER_ITEM = 16
_CLOSE_ENOUGH = 20_000  # stop within one part in this many of the lower bound


def attention_cost(length: int, hidden_size: int) -> int:
    """The work of a dense transformer on one row, up to a constant factor."""
    return length * (6 * hidden_size + length)


def karmarkar_karp(costs: Sequence[int], parts: int, equal_counts: bool) -> list[list[int]]:
    """Split by largest differencing, and return each part's positions in ascending order.

    With `equal_counts`, counts differ by at most one. A part is empty only if there are fewer items than parts.
    """
    if parts < 1:
        raise InvalidArgument(f"parts must be at least 1, not {parts}")
    if min(costs, default=0) < 0:
        raise InvalidArgument(f"costs cannot be negative, but one is {min(costs)}")
    size = len(costs)
    if parts == 1:
        return [list(range(size))]
    if size <= parts:
        return [[at] if at < size else [] for at in range(parts)]

    # A bin is one int, load * size + the position that names it, since ints compare faster than tuples.
    # A candidate keeps a heap of only its occupied bins, so that a merge does not cost time for every part.
    singles = sorted([cost * size + at for at, cost in enumerate(costs)], reverse=True)
    members = [[at] for at in range(size)]
    run = parts if equal_counts else 1
    candidates = []
    for start in range(0, size, run):
        bins = singles[start : start + run][::-1]
        floor = bins[0] // size if len(bins) == parts else 0
        candidates.append((floor - bins[-1] // size, start, bins[-1], bins))
    heapify(candidates)

    while len(candidates) > 1:
        _, start, top, bins = heappop(candidates)
        _, _, other_top, others = candidates[0]
        if len(bins) < len(others):
            bins, others = others, bins
        if other_top > top:
            top = other_top
        # The heaviest bins of each side meet the other's empty ones. The rest pair up, light with heavy.
        overlap = len(bins) + len(others) - parts
        if overlap > 0:
            others.sort()
            for index in range(overlap - 1, -1, -1):
                mine, theirs = heappop(bins), others[index]
                kept, lost = mine % size, theirs % size
                if len(members[kept]) < len(members[lost]):
                    kept, lost = lost, kept
                members[kept] += members[lost]
                others[index] = joined = mine + theirs - lost
                if joined > top:
                    top = joined
        for entry in others:
            heappush(bins, entry)
        floor = bins[0] // size if overlap >= 0 else 0
        heapreplace(candidates, (floor - top // size, start, top, bins))
    return sorted(sorted(members[entry % size]) for entry in candidates[0][3])


def balance(costs: Sequence[int], parts: int, equal_counts: bool) -> list[list[int]]:
    """`karmarkar_karp`, then swaps and moves that lighten the heaviest part. Never worse than without them."""
    return improve(karmarkar_karp(costs, parts, equal_counts), costs, equal_counts)


def improve(
    split: list[list[int]],
    costs: Sequence[int],
    equal_counts: bool = False,
    *,
    goal: int | None = None,
    budget: tuple[Sequence[int], int] | None = None,
) -> list[list[int]]:
    """Lighten the heaviest part until it costs at most `goal`, no exchange helps, or the probes run out.

    `budget` is each item's length and the most that a part may hold. No exchange breaks it or empties a part.
    """
    loads = sorted((sum([costs[at] for at in part]), index) for index, part in enumerate(split))
    if goal is None:
        bound = max(-(-sum(costs) // len(split)), max(costs, default=0))
        goal = bound + bound // _CLOSE_ENOUGH
    if loads[-1][0] <= goal:
        return split

    search = _Search(split, costs, equal_counts, budget)
    giver, taker = len(loads) - 1, 0
    while giver > 0 and loads[giver][0] > goal and search.probes > 0:
        (high, heavy), (low, light) = loads[giver], loads[taker]
        if high - low < 2:
            # This part is stuck. Lightening the next heaviest may make room there for an exchange.
            giver, taker = giver - 1, 0
            search.probes -= 1
        elif shifted := search.exchange(heavy, light, high - low):
            del loads[giver], loads[taker]
            insort(loads, (high - shifted, heavy))
            insort(loads, (low + shifted, light))
            giver, taker = len(loads) - 1, 0
        else:
            taker += 1
    return [sorted([at for _, at in part]) for part in search.parts]


class _Search:
    """Parts as sorted lists of (cost, position), between which items are exchanged."""

    def __init__(
        self, split: list[list[int]], costs: Sequence[int], equal_counts: bool, budget: tuple[Sequence[int], int] | None
    ) -> None:
        self.parts = [sorted([(costs[at], at) for at in part]) for part in split]
        self.probes = _PROBES_BASE + _PROBES_PER_ITEM * len(costs)
        self._equal_counts = equal_counts
        self._lengths, limit = budget or ([0] * len(costs), 0)
        self._room = [limit - sum([self._lengths[at] for at in part]) for part in split]

    def exchange(self, heavy: int, light: int, gap: int) -> int:
        """Make the best swap or move found between two parts, and return the cost that it shifted, or 0."""
        source, target, lengths = self.parts[heavy], self.parts[light], self._lengths
        most, least = self._room[light], -self._room[heavy]  # the length that may be shifted
        may_move = not self._equal_counts or len(source) > len(target)
        best: tuple[int, int | None, int, int] | None = None
        best_gap = gap
        for give in range(len(source) - 1, -1, -1):
            self.probes -= 1
            cost, at = source[give]
            length = lengths[at]
            if may_move and abs(gap - 2 * cost) < best_gap and length <= most:
                best, best_gap = (give, None, cost, length), abs(gap - 2 * cost)
            ideal = bisect_left(target, (cost - gap // 2,))
            near = ideal
            if near < len(target) and length - lengths[target[near][1]] > most:
                near = bisect_left(target, length - most, ideal, key=lambda item: lengths[item[1]])
            for take in (near - 1, near):
                if 0 <= take < len(target):
                    shift = cost - target[take][0]
                    if (
                        abs(gap - 2 * shift) < best_gap
                        and least <= (grown := length - lengths[target[take][1]]) <= most
                    ):
                        best, best_gap = (give, take, shift, grown), abs(gap - 2 * shift)
            # If the target has nothing light enough, the items still to be tried can only shift less.
            if 8 * best_gap < gap or (ideal == 0 and (best is not None or not may_move)):
                break
        if best is None:
            return 0
        give, back, shift, grown = best
        given = source.pop(give)
        if back is not None:
            insort(source, target.pop(back))
        insort(target, given)
        self._room[heavy] += grown
        self._room[light] -= grown
        return shift
