"""The rows that were assigned to each rank and wait for a micro-batch."""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping, Sequence

_Shard = tuple[int, int, list[int]]  # tokens, number of rows, rows


def rank_shards(lengths: Mapping[int, int], ranks: int, equal_counts: bool) -> list[list[int]]:
    """Splits rows by largest differencing, heaviest shard first.

    `scheduling.balance` finds other splits. This one breaks ties as Relax's fork does, so ranks get the same rows.
    """

    def ordered(split: list[_Shard]) -> tuple[int, list[_Shard]]:
        split = sorted(split + [(0, 0, [])] * (ranks - len(split)), reverse=True)
        return split[0][0] - split[-1][0], split

    singles = sorted((length, 1, [row]) for row, length in lengths.items())
    step = ranks if equal_counts else 1
    splits = sorted(ordered(singles[start : start + step]) for start in range(0, len(singles), step))
    while len(splits) > 1:
        pairs = zip(splits.pop()[1], reversed(splits.pop()[1]))
        insort(splits, ordered([(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]))
    return [sorted(rows) for _, _, rows in splits[0][1]]


class Buckets:
    """For one task in one partition."""

    def __init__(self, by_rank: dict[int, list[int]], lengths: dict[int, int], ranks: int) -> None:
        self.rows = [by_rank.setdefault(rank, []) for rank in range(ranks)]
        self.lengths = lengths

    def tokens(self, rank: int) -> int:
        return sum(self.lengths[row] for row in self.rows[rank])

    def assign(self, lengths: Mapping[int, int], waiting: Sequence[int]) -> None:
        """Gives each rank the same number of rows. If they do not divide, the emptiest `waiting` ranks get most."""
        ranks: Sequence[int] = range(len(self.rows))
        if len(lengths) % len(ranks):
            ranks = sorted(ranks, key=lambda rank: (rank not in waiting, self.tokens(rank)))
        self._add(dict(zip(ranks, rank_shards(lengths, len(ranks), equal_counts=True))), lengths)

    def assign_tail(self, lengths: Mapping[int, int]) -> None:
        """Evens out the tokens alone."""
        ranks = len(self.rows)
        split = [[row] for row in lengths] if len(lengths) < ranks else rank_shards(lengths, ranks, equal_counts=False)
        self._add(dict(enumerate(split)), lengths)

    def _add(self, by_rank: Mapping[int, list[int]], lengths: Mapping[int, int]) -> None:
        self.lengths.update(lengths)
        for rank, rows in by_rank.items():
            self.rows[rank] += rows

    def pop(self, rank: int, count: int) -> list[int]:
        rows = self.rows[rank][:count]
        del self.rows[rank][:count]
        return rows
