"""Cut each rank's rows into the same number of micro-batches, each within a token budget."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence

from headrace.errors import InvalidArgument
from headrace.scheduling.balance import balance, improve, karmarkar_karp

_Split = list[list[int]]


def micro_batches(
    shares: Sequence[Sequence[int]], max_tokens: int, multiple: int = 1, cost: Callable[[int], int] | None = None
) -> list[list[list[int]]]:
    """For each rank's row lengths, the positions in each of its micro-batches.

    Every rank gets the same count: the least found that is a multiple of `multiple`. Micro-batches are balanced on
    `cost` (by default the length), with the heaviest in the middle to shorten a pipeline's warm-up and drain. Some are
    empty only where a rank has fewer rows than micro-batches.
    """
    _check(shares, max_tokens, multiple)
    packings = [_best_fit(lengths, max_tokens) for lengths in shares]

    # Best fit gives a count that works. Look for a smaller one by bisection, in units of `multiple`.
    low = -(-max((_lower_bound(lengths, max_tokens) for lengths in shares), default=0) // multiple)
    high = -(-max(map(len, packings), default=0) // multiple)
    while low < high:
        middle = (low + high) // 2
        if _repack(shares, packings, middle * multiple, max_tokens):
            high = middle
        else:
            low = middle + 1
    if high == 0:
        return [[] for _ in shares]
    return [_arrange(lengths, packed, high * multiple, max_tokens, cost) for lengths, packed in zip(shares, packings)]


def _check(shares: Sequence[Sequence[int]], max_tokens: int, multiple: int) -> None:
    for name, value in (("max_tokens", max_tokens), ("multiple", multiple)):
        if value < 1:
            raise InvalidArgument(f"{name} must be at least 1, not {value}")
    for rank, lengths in enumerate(shares):
        for at, length in enumerate(lengths):
            if length > max_tokens:
                raise InvalidArgument(f"row {at} of rank {rank} has {length} tokens, over max_tokens={max_tokens}")
            if length < 0:
                raise InvalidArgument(f"row {at} of rank {rank} has a negative length, {length}")


def _lower_bound(lengths: Sequence[int], max_tokens: int) -> int:
    unpairable = sum(2 * length > max_tokens for length in lengths)
    return max(-(-sum(lengths) // max_tokens), unpairable, min(len(lengths), 1))


def _best_fit(lengths: Sequence[int], max_tokens: int) -> _Split:
    """Longest first, each row into the fullest part that has room for it."""
    split: _Split = []
    rooms: list[tuple[int, int]] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        found = bisect_left(rooms, (lengths[at],))
        if found < len(rooms):
            room, index = rooms.pop(found)
        else:
            room, index = max_tokens, len(split)
            split.append([])
        split[index].append(at)
        insort(rooms, (room - lengths[at], index))
    return split


def _repack(shares: Sequence[Sequence[int]], packings: list[_Split], count: int, max_tokens: int) -> bool:
    """Try to bring every rank's packing down to `count` parts, in place."""
    for rank, lengths in enumerate(shares):
        if len(packings[rank]) > count:
            split = improve(karmarkar_karp(lengths, count, False), lengths, goal=max_tokens)
            if not _fits(split, lengths, max_tokens):
                return False
            packings[rank] = split
    return True


def _fits(split: _Split, lengths: Sequence[int], max_tokens: int) -> bool:
    return all(sum([lengths[at] for at in part]) <= max_tokens for part in split)


def _arrange(
    lengths: Sequence[int], packed: _Split, count: int, max_tokens: int, cost: Callable[[int], int] | None
) -> _Split:
    """Balance one rank's rows over `count` parts. `packed` is known to fit, in that many or fewer."""
    costs = lengths if cost is None else [cost(length) for length in lengths]
    split = balance(costs, count, False)
    if not _fits(split, lengths, max_tokens):
        if cost is not None:
            split = balance(lengths, count, False)
        if not _fits(split, lengths, max_tokens):
            split = _widen(packed, count)
        split = improve(split, costs, budget=(lengths, max_tokens))
    split.sort(key=lambda part: sum([costs[at] for at in part]))
    return split[::2] + split[1::2][::-1]


def _widen(packed: _Split, count: int) -> _Split:
    """Reach `count` parts by giving rows parts of their own."""
    split = [sorted(part) for part in packed]
    for part in split[:]:
        while len(part) > 1 and len(split) < count:
            split.append([part.pop()])
    return split
