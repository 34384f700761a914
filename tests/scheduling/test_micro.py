import random

import pytest

from headrace.errors import InvalidArgument
from headrace.scheduling.micro import micro_batches


def square(length):
    return length * length


def totals(lengths, split, cost=int):
    return [sum(cost(lengths[at]) for at in part) for part in split]


@pytest.mark.parametrize(
    ("lengths", "budget", "expected"),
    [
        ([8, 7, 6, 5, 4], 15, [15, 15]),  # plain differencing needs three
        ([3, 3, 2, 2, 2, 2], 7, [7, 7]),  # best fit needs three
        ([7, 7, 7], 11, [7, 7, 7]),  # the total suggests two
        ([0, 0], 5, [0]),
        ([], 5, []),
    ],
)
def test_uses_the_fewest_micro_batches(lengths, budget, expected):
    (split,) = micro_batches([lengths], budget)
    assert totals(lengths, split) == expected


def test_ranks_share_a_count_rounded_up_to_the_multiple():
    splits = micro_batches([[7, 7, 7], [1] * 8, []], 11, multiple=2)
    assert [sorted(map(len, split)) for split in splits] == [[0, 1, 1, 1], [2, 2, 2, 2], [0, 0, 0, 0]]


def test_balances_on_cost_as_far_as_the_budget_allows():
    lengths = [8] + [1] * 10
    assert sorted(totals(lengths, micro_batches([lengths], 12)[0])) == [9, 9]
    assert sorted(totals(lengths, micro_batches([lengths], 12, cost=square)[0], square)) == [10, 64]
    assert sorted(totals(lengths, micro_batches([lengths], 9, cost=square)[0], square)) == [9, 65]


def test_the_heaviest_are_in_the_middle():
    lengths = [10, 6, 9, 7, 8]
    assert totals(lengths, micro_batches([lengths], 10)[0]) == [6, 8, 10, 9, 7]


@pytest.mark.parametrize("cost", [None, square, lambda length: length % 7])
def test_random_shares_fit_and_lose_nothing(cost):
    rng = random.Random(0)
    for _ in range(300):
        budget, multiple, shrink = rng.choice([1, 10, 1000]), rng.randint(1, 3), rng.randint(1, 3)
        shares = [[rng.randint(0, budget) // shrink for _ in range(rng.randrange(40))] for _ in range(3)]
        splits = micro_batches(shares, budget, multiple, cost)
        (count,) = {len(split) for split in splits}
        assert count % multiple == 0
        for lengths, split in zip(shares, splits, strict=True):
            assert sorted(at for part in split for at in part) == list(range(len(lengths)))
            assert max(totals(lengths, split)) <= budget
            assert split.count([]) == max(0, count - len(lengths))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [2, 12]], 11), "row 1 of rank 1 has 12 tokens"),
        (([[-1]], 11), "negative"),
        (([[0]], 0), "max_tokens"),
        (([[1]], 5, 0), "multiple"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        micro_batches(*arguments)
