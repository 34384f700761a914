"""The table's containers, each against a plain dict."""

import operator
import random
from collections import Counter
from itertools import pairwise

import msgspec
import pytest

from headrace.ledger.table.rows import NO_ROW, RowCounts, RowSet, RunMap, compact, has_run, in_order, pop_slice, runs
from headrace.ledger.table.tags import BLOCK_ROWS, TagColumn

PAGE = 4096
EDGES = [0, PAGE, 2 * PAGE, 2**32]

seeds = pytest.mark.parametrize("seed", range(3))


def some_rows(rng, longest):
    """Distinct rows near the edge of a page: a range, or a list in or out of order."""
    start = max(0, rng.choice(EDGES) + rng.randint(-6, 6))
    rows = range(start, start + rng.choice([0, 1, 2, 3, 7, 12] * 3 + [longest]))
    some = rng.sample(rows, len(rows) * 2 // 3)
    return rng.choice([rows, rows, list(rows), sorted(some), some[:20]])


@seeds
def test_runs_and_ranges_stand_for_the_same_rows(seed):
    rng = random.Random(seed)
    for rows in [[0, 2, 1, 3], [NO_ROW, 0, 1], *(list(some_rows(rng, 50)) for _ in range(200))]:
        assert list(compact(rows)) == [row for run in runs(rows) for row in range(*run)] == rows
        assert all(before[1] != after[0] for before, after in pairwise(runs(rows)))
        real = sorted(row for row in rows if row >= 0)
        assert list(in_order(RowSet(real))) == real and list(in_order(RowSet(real), 3)) == real[:3]


@seeds
def test_a_row_set_is_a_set_at_the_edges_of_its_blocks(seed):
    """The library keeps a block for each 2**16 ids, and small tests never leave the first."""
    rng, ours, model = random.Random(seed), RowSet(), set()

    def span():
        start = rng.choice([1, 2, 3, 2**16]) * 2**16 + rng.randint(-3, 1)
        return range(start, start + rng.randint(0, 3))

    for _ in range(3000):
        some, asked = span(), span()
        match rng.randrange(7):
            case 0:
                ours.add_range(some.start, some.stop)
                model.update(some)
            case 1:
                ours.remove_range(some.start, some.stop)
                model.difference_update(some)
            case 2:
                method = rng.choice(["add", "discard"])
                for each in (ours, model):
                    getattr(each, method)(some.start)
            case _:
                change = rng.choice([operator.ior, operator.isub, operator.isub, operator.ixor, operator.iand])
                ours, model = change(ours, RowSet(some)), change(model, set(some))
        assert (list(ours), len(ours), bool(ours)) == (sorted(model), len(model), bool(model))
        assert [list(in_order(ours, limit)) for limit in (2, 4, None)] == [sorted(model)[:n] for n in (2, 4, None)]
        assert has_run(ours, asked.start, asked.stop) == (RowSet(asked) <= ours) == model.issuperset(asked)
        assert ours.intersect(RowSet(asked)) != model.isdisjoint(asked)
        assert ours.rank(asked.start) == sum(row <= asked.start for row in model)


def test_slices_use_a_set_up_oldest_first():
    rows, slices = RowSet(range(0, 9000, 3)), []
    while rows:
        slices.append(list(pop_slice(rows)))
    assert len(slices) > 1 and [row for each in slices for row in each] == list(range(0, 9000, 3))


@seeds
def test_a_run_map_is_a_dict(seed):
    rng, column, model = random.Random(seed), RunMap(), {}
    for step in range(300):
        rows, value = some_rows(rng, 2 * PAGE + 1), rng.choice([None, None, 0, 1, 2])
        column.set(rows, value)
        model.update(dict.fromkeys(rows, value))
        asked = some_rows(rng, PAGE + 1)
        expected = list(map(model.get, asked))
        assert column.values(asked) == expected and list(map(column.get, asked[:20])) == expected[:20]
        assert column.distinct(asked) == [each for each in dict.fromkeys(expected) if each is not None]
        assert column.values([NO_ROW]) == [None]
        if step == 150:
            copy, copied = column.copy(), dict(model)
    for each, expected in ((column, model), (copy, copied)):
        found = [(row, value) for start, stop, value in sorted(each) for row in range(start, stop)]
        assert found == sorted((row, value) for row, value in expected.items() if value is not None)
        assert all(a[1:] != (b[0], b[2]) or not b[0] % PAGE for a, b in pairwise(sorted(each))), "runs were not joined"
    column.set(sorted(model), None)
    assert not column


def test_draining_a_run_map_gives_each_value_and_empties_it():
    column = RunMap()
    column.set(range(PAGE - 1, PAGE + 1), "a")
    column.set([5, 3 * PAGE], "b")
    assert (set(column.drain()), bool(column)) == ({"a", "b"}, False)


@seeds
def test_row_counts_are_a_counter(seed):
    rng, counts, model, held = random.Random(seed), RowCounts(), Counter(), []
    for step in range(600):
        if held and rng.random() < (0.3 if step < 300 else 0.9):
            counts.decrement(rows := held.pop(rng.randrange(len(held))))
            model.subtract(rows)
        else:
            counts.increment(rows := RowSet(some_rows(rng, 30)))
            model.update(rows)
            held.append(rows)
        assert {row: counts.get(row) for row in model} == dict(model)
        assert list(counts.zero_among(RowSet(model))) == sorted(row for row in model if not model[row])


@seeds
def test_tag_columns_are_dicts_even_when_they_share_blocks(seed):
    rng, pairs = random.Random(seed), [(TagColumn(), {}), (TagColumn(), {})]
    choices = [{}, {"a": 1}, {"a": 1.0}, {"a": None, "long": "é" * 200}]
    for _ in range(300):
        (column, model), (other, others) = rng.sample(pairs, 2)
        rows, kind = some_rows(rng, 2 * BLOCK_ROWS + 1), rng.choice(["same", "each", "copy", "erase"])
        if kind == "copy":
            column.copy_from(other, rows)
            tags = [others.get(row, {}) for row in rows]
        elif kind == "erase":
            column.erase(rows)
            tags = [{}] * len(rows)
        else:
            tags = rng.choices(choices, k=len(rows)) if kind == "each" else [rng.choice(choices)] * len(rows)
            column.set(rows, tags)
        model.update(zip(rows, tags))
        for each, own in pairs:
            asked = some_rows(rng, 3 * BLOCK_ROWS)
            expected = [own.get(row, {}) for row in asked]
            assert repr(each.read(asked)) == repr(expected)  # since 1 == 1.0
            assert list(map(msgspec.msgpack.decode, each.encoded_each(asked))) == expected
        least = sum(len(msgspec.msgpack.encode(own)) for own in model.values() if own)
        assert least <= column.nbytes <= least + len(model)  # a row without tags may take a byte
    for column, model in pairs:
        column.erase(sorted(model))
        assert (column.nbytes, bool(column.blocks)) == (0, False)
