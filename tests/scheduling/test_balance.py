import random

import pytest

from headrace.errors import InvalidArgument
from headrace.scheduling.balance import attention_cost, balance, karmarkar_karp


def loads(costs, split):
    return sorted(sum(costs[at] for at in part) for part in split)


def log_normal(seed, sigma, quadratic):
    rng = random.Random(seed)
    lengths = [1 + int(rng.lognormvariate(7, sigma)) for _ in range(1024)]
    return [attention_cost(length, 4096) for length in lengths] if quadratic else lengths


def textbook_loads(costs, parts, equal_counts):
    ordered, run = sorted(costs, reverse=True), parts if equal_counts else 1
    candidates = [sorted((ordered[at : at + run] + [0] * parts)[:parts]) for at in range(0, len(costs), run)]
    while len(candidates) > 1:
        candidates.sort(key=lambda bins: bins[-1] - bins[0])
        candidates.append(sorted(a + b for a, b in zip(candidates.pop(), reversed(candidates.pop()))))
    return candidates[0]


def test_differencing_with_equal_counts():
    assert karmarkar_karp([9, 7, 6, 5, 3, 2], 2, True) == [[0, 3, 5], [1, 2, 4]]


@pytest.mark.parametrize(
    ("costs", "equal_counts", "plain", "repaired"),
    [([8, 7, 6, 5, 4], False, [14, 16], [15, 15]), ([10, 4, 4, 4, 1, 1], True, [9, 15], [12, 12])],
)
def test_swaps_repair_what_differencing_misses(costs, equal_counts, plain, repaired):
    assert loads(costs, karmarkar_karp(costs, 2, equal_counts)) == plain
    assert loads(costs, balance(costs, 2, equal_counts)) == repaired


@pytest.mark.parametrize("equal_counts", [True, False])
def test_differencing_agrees_with_the_textbook(equal_counts):
    rng = random.Random(0)
    for _ in range(200):
        costs, parts = [rng.randrange(10**12) for _ in range(rng.randint(1, 40))], rng.randint(1, 9)
        assert loads(costs, karmarkar_karp(costs, parts, equal_counts)) == textbook_loads(costs, parts, equal_counts)


@pytest.mark.parametrize("equal_counts", [True, False])
def test_every_split_is_well_formed_and_swaps_never_hurt(equal_counts):
    rng = random.Random(1)
    for _ in range(1000):
        most, parts = rng.choice([0, 1, 9, 10**6]), rng.randint(1, 9)
        costs = [rng.randint(0, most) ** 2 for _ in range(rng.randrange(30))]
        plain, better = karmarkar_karp(costs, parts, equal_counts), balance(costs, parts, equal_counts)
        assert loads(costs, better)[-1] <= loads(costs, plain)[-1]
        assert better == balance(costs, parts, equal_counts)
        for split in (plain, better):
            counts = [len(part) for part in split]
            assert len(split) == parts
            assert sorted(at for part in split for at in part) == list(range(len(costs)))
            assert all(part == sorted(part) for part in split)
            assert counts.count(0) == max(0, parts - len(costs))
            assert not equal_counts or max(counts) - min(counts) <= 1


@pytest.mark.parametrize("equal_counts", [True, False])
@pytest.mark.parametrize("quadratic", [True, False])
@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_log_normal_lengths_come_within_a_thousandth_of_the_bound(sigma, quadratic, equal_counts):
    for seed in range(40):
        costs = log_normal(seed, sigma, quadratic)
        # With equal counts, the longest row must share its part with 127 others.
        company = sum(sorted(costs)[:127]) if equal_counts else 0
        bound = max(sum(costs) / 8, max(costs) + company)
        assert loads(costs, balance(costs, 8, equal_counts))[-1] <= 1.001 * bound, seed


def test_attention_makes_one_long_row_dearer_than_many_short_ones():
    assert attention_cost(1000, 4096) == 24576 * 1000 + 1000 * 1000
    assert round(attention_cost(32768, 4096) / (32 * attention_cost(1024, 4096)), 2) == 2.24


@pytest.mark.parametrize(("costs", "parts", "message"), [([1], 0, "parts"), ([1, -1], 2, "negative")])
def test_bad_input_is_refused(costs, parts, message):
    with pytest.raises(InvalidArgument, match=message):
        balance(costs, parts, False)
