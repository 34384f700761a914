"""Reuse of rows, orders of drawing, and the ratio of samples to inserts."""

from collections import Counter

import pytest

import headrace
from headrace import Order, Ratio
from tests.client.helpers import blocked, drain, numbered, numbers, plain, take


def draws(part, count, batch_size=None, **terms):
    stream = part.stream("update", ["n"], batch_size, numpy=True, timeout=0, **terms)
    with stream:
        return [next(stream) for _ in range(count)]


def test_each_row_is_used_so_many_times_epoch_by_epoch_and_then_freed(client, name):
    part = client.partition(name, tasks=["update"], uses={"update": 3})
    part.put(numbered(4))
    part.seal()
    batches = drain(part, "update", ["n"], 2)
    assert numbers(batches) == [[0, 1], [2, 3]] * 3
    assert [batch.uses[0] for batch in batches] == [0, 0, 1, 1, 2, 2]
    assert part.count() == 0


@pytest.mark.parametrize(("by", "expected"), [("lowest", [1, 2, 0]), ("highest", [0, 2, 1])])
def test_rows_can_go_in_the_order_of_a_tag(part, by, expected):
    part.put(numbered(3), tags=[{"score": score} for score in (9, -1, 0.5)])
    assert plain(take(part, "update", ["n"], 3, order=Order(by, "score"))["n"]) == expected


def test_a_seed_repeats_the_draws(client, name):
    def run(label, seed):
        part = client.partition(f"{name}-{label}")
        part.put(numbered(40))
        part.seal()
        return [
            n for batch in numbers(drain(part, "update", ["n"], 10, order=Order("random", seed=seed))) for n in batch
        ]

    first = run("a", 1)
    assert first == run("b", 1) != run("c", 2)
    assert first != sorted(first) == list(range(40))


def test_a_draw_of_groups_keeps_them_whole_and_repeats_none_within_a_batch(client, name):
    part = client.partition(name, group_size=2, uses={"update": None})
    part.put(numbered(5), repeat=2)
    batches = numbers(draws(part, 20, groups=3, order=Order("random")))
    assert all(sorted(Counter(batch).values()) == [2, 2, 2] for batch in batches)
    assert {n for batch in batches for n in batch} == set(range(5))


def test_prioritised_draws_follow_their_weights_and_report_their_chances(client, name):
    part = client.partition(name, uses={"update": None})
    ids = part.put(numbered(2), tags=[{"priority": 1}, {"priority": 3}])
    order = Order("priority", "priority", exponent=2)
    batches = draws(part, 200, 1, order=order)
    assert {(batch.rows[0], round(batch.chances[0], 6)) for batch in batches} == {(ids[0], 0.1), (ids[1], 0.9)}
    assert 8 <= sum(batch.rows == ids[:1] for batch in batches) <= 35
    part.update(ids[1], tags={"priority": 0})
    assert numbers(draws(part, 10, 1, order=order)) == [[0]] * 10


def test_a_full_buffer_evicts_its_oldest_groups(client, name):
    part = client.partition(name, group_size=2, keep_rows=5)
    ids = part.put(numbered(4), repeat=2)
    assert list(part.list()) == ids[4:]
    with pytest.raises(headrace.InvalidArgument, match="keep_rows=5"):
        take(part, "update", ["n"], 6)


def test_min_ready_holds_draws_back_until_the_buffer_has_filled(part):
    part.put(numbered(3))
    assert "min_ready is 4" in blocked(part, "update", ["n"], 1, min_ready=4)
    part.put(numbered(1))
    assert len(take(part, "update", ["n"], 1, min_ready=4)) == 1


@pytest.fixture
def limited(client, name):
    """Reverb's example after five inserts: two samples an insert, from four rows on, give or take two."""
    part = client.partition(name, uses={"update": None}, ratio=Ratio("update", 2, min_rows=4, slack=2))
    for n in range(5):
        if n < 4:
            blocked(part, "update", ["n"], 1)
        part.put(numbered(1, n), timeout=0)
    return part


def test_the_sixth_insert_waits_for_two_samples(limited):
    for _ in range(2):
        with pytest.raises(headrace.Timeout, match="ratio"):
            limited.put(numbered(1), timeout=0)
        take(limited, "update", ["n"], 1).commit()
    limited.put(numbered(1), timeout=0)
    assert limited.count() == 6


def test_the_fifth_sample_waits_for_an_insert(limited):
    for _ in range(4):
        take(limited, "update", ["n"], 1).commit()
    assert "ratio" in blocked(limited, "update", ["n"], 1)
    limited.put(numbered(1), timeout=0)
    assert len(take(limited, "update", ["n"], 1)) == 1


def test_a_batch_larger_than_the_ratios_minimum_blocks_neither_side_for_good(limited, background):
    producer = background(lambda: [limited.put(numbered(1), timeout=10) for _ in range(3)])
    assert len(take(limited, "update", ["n"], 8, timeout=10)) == 8
    producer.result()


def test_a_dropped_row_returns_its_credit_to_the_producer(limited):
    take(limited, "filter", ["n"], 1).drop("bad")
    limited.put(numbered(1), timeout=0)
    assert limited.count() == 5


def test_a_commit_skips_a_batch_that_was_evicted_meanwhile(client, name):
    part = client.partition(name, uses={"update": None}, keep_rows=2)
    ids = part.put(numbered(2))
    batch = take(part, "update", ["n"], 2)
    part.put(numbered(2, 2))
    assert batch.commit(tags={"error": 0.5}).skipped == ids
