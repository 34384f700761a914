import math
import pickle
import random
import sys
from collections import Counter
from contextlib import closing
from itertools import islice, permutations

import pytest

from headrace.errors import InvalidArgument
from headrace.scheduling import pools
from headrace.scheduling.pools import Ordered, Uniform, Weighted

KINDS = {
    "by key": (Ordered, lambda rng: (rng.randrange(5), rng.choice("ab"))),
    "uniform": (Uniform, lambda rng: None),
    "weighted": (Weighted, lambda rng: rng.choice([0.0, 1e-30, 0.1, 3.0, 1e30])),
}
every_kind = pytest.mark.parametrize(("kind", "make_key"), KINDS.values(), ids=KINDS)


def drawn(pool, rng, count=None):
    with closing(pool.draw(rng)) as items:
        return list(islice(items, count))


def filled(kind, keys):
    pool = kind()
    for item, key in enumerate(keys):
        pool.add(item, key)
    return pool


@every_kind
def test_agrees_with_a_dict_through_any_history(kind, make_key, monkeypatch):
    monkeypatch.setattr(pools, "_CHUNK", 2)
    rng, pool, model = random.Random(0), kind(), {}
    for step in range(3000):
        item = rng.randrange(60)
        if item not in model and step % 600 < 300:
            model[item] = make_key(rng)
            pool.add(item, model[item])
        elif step % 600 >= 300 or rng.random() < 0.3:
            model.pop(item, None)
            pool.discard(item)
        drawn(pool, rng, rng.randrange(4))
        items = drawn(pool, rng)
        assert len(pool) == len(model)
        assert sorted(items) == sorted(model)
        if kind is Ordered:
            assert items == sorted(model, key=lambda item: (model[item], item))
            assert all(pool.chance(item) == 1 for item in items)
        elif model:
            assert sum(map(pool.chance, model)) == pytest.approx(1)
        if kind is Weighted:
            assert items == sorted(items, key=lambda item: model[item] == 0)


@every_kind
def test_discarded_items_leave_nothing_behind(kind, make_key):
    rng = random.Random(0)
    pool = filled(kind, [make_key(rng) for _ in range(5000)])
    for item in range(1, 5000):
        pool.discard(item)
    assert len(pickle.dumps(pool)) < 500


@pytest.mark.parametrize(("kind", "weights"), [(Uniform, [1, 1, 1]), (Weighted, [1.0, 3.0, 6.0])])
def test_draws_follow_the_weights_without_replacement(kind, weights):
    rng, pool, total = random.Random(0), filled(kind, weights), sum(weights)
    seen = Counter(tuple(drawn(pool, rng, 2)) for _ in range(10_000))
    for first, second in permutations(range(3), 2):
        assert pool.chance(first) == pytest.approx(weights[first] / total)
        expected = pool.chance(first) * weights[second] / (total - weights[first])
        assert seen[first, second] / 10_000 == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("kind", [Uniform, Weighted])
def test_a_seed_repeats_a_draw(kind):
    pool = filled(kind, [1.0] * 100)
    assert drawn(pool, random.Random(1)) == drawn(pool, random.Random(1)) != drawn(pool, random.Random(2))


def test_huge_weights_neither_overflow_nor_leave_a_trace():
    pool = filled(Weighted, [1.0, 3.0, sys.float_info.max, sys.float_info.max])
    assert pool.chance(2) == 0.5
    pool.discard(2)
    pool.discard(3)
    assert [pool.chance(0), pool.chance(1)] == [0.25, 0.75]


def test_chance_holds_during_a_draw():
    pool = filled(Weighted, [1.0, 3.0, 0.0])
    assert {item: pool.chance(item) for item in pool.draw(random.Random(0))} == {0: 0.25, 1: 0.75, 2: 0.0}


@pytest.mark.parametrize(
    ("kind", "key"),
    [(Weighted, -1.0), (Weighted, math.inf), (Weighted, math.nan), (Weighted, None), (Ordered, (math.nan,))],
)
def test_a_bad_key_changes_nothing(kind, key):
    pool = kind()
    with pytest.raises(InvalidArgument):
        pool.add(0, key)
    assert len(pool) == 0
