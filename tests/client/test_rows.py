"""Putting rows, and reaching them by id, key or tag."""

import numpy as np
import pytest

import headrace
from tests.client.helpers import await_waiters, blocked, drain, numbered, numbers, plain, take


def test_rows_are_read_by_id_or_key_in_the_order_asked(part):
    ids = part.put(numbered(3), keys=["a", "b", "c"])
    assert plain(part.get([ids[2], "a", "b", "a"], numpy=True)["n"]) == [2, 0, 1, 0]
    assert plain(part.get("c", "n", numpy=True)["n"]) == [2]
    assert plain(part.get(np.array(ids), numpy=True)["n"]) == [0, 1, 2]


def test_get_consumes_nothing_and_gives_only_the_fields_asked_for(part):
    ids = part.put({"n": np.arange(2), "text": ["x", "y"]})
    assert part.get(ids, ["text"], numpy=True) == {"text": ["x", "y"]}
    assert set(part.get(ids, numpy=True)) == {"n", "text"}
    assert take(part, "work", ["n"], 2).rows == ids


def test_list_maps_key_or_else_id_to_tags(part):
    part.put(numbered(1), keys=["a"], tags=[{"step": 1}])
    ids = part.put(numbered(2), tags={"step": 2})
    assert part.list() == {"a": {"step": 1}, ids[0]: {"step": 2}, ids[1]: {"step": 2}}


def test_update_writes_fields_and_merges_tags(part):
    part.put(numbered(2), keys=["a", "b"], tags={"kept": 1, "state": "new"})
    part.update(["b"], {"n": np.array([7]), "note": ["hi"]}, tags={"state": "done"})
    assert plain(part.get(["a", "b"], ["n"], numpy=True)["n"]) == [0, 7]
    assert part.get("b", "note", numpy=True) == {"note": ["hi"]}
    assert part.list() == {"a": {"kept": 1, "state": "new"}, "b": {"kept": 1, "state": "done"}}


def test_update_wakes_a_take_that_lacked_the_field(part, background):
    ids = part.put(numbered(2))
    waiting = background(take, part, "work", ["late"], 2, timeout=30)
    await_waiters(part, "work")
    part.update(ids, {"late": ["x", "y"]})
    assert waiting.result()["late"] == ["x", "y"]


def test_the_copies_of_a_repeated_row_are_independent(client, name):
    part = client.partition(name, group_size=4)
    ids = part.put({"x": np.arange(2000, dtype=np.int64).reshape(2, 1000)}, keys=["p", "q"], repeat=4)
    assert list(part.list()) == [f"{key}_{copy}" for key in "pq" for copy in range(4)]
    part.update(ids[1], {"x": np.full((1, 1000), -1)})
    part.delete(ids[0])
    assert plain(part.get(ids[1:], numpy=True)["x"][:, 0]) == [-1, 0, 0, 1000, 1000, 1000, 1000]


def test_repeated_rows_cost_the_store_one_copy(serve):
    with headrace.connect(serve().address) as client:
        client.partition("train").put({"x": np.zeros((2, 2**16), np.uint8)}, repeat=8)
        assert 2 * 2**16 <= client.status().stores[0].stored_bytes < 3 * 2**16


def test_a_deleted_id_fails_and_never_reaches_another_row(part):
    [old] = part.put(numbered(1), keys=["a"])
    assert part.delete("a") == 1
    [new] = part.put(numbered(1, 5), keys=["a"])
    assert new != old
    assert plain(part.get("a", numpy=True)["n"]) == [5]
    with pytest.raises(headrace.StaleHandle, match=f"row {old}"):
        part.get([old])
    assert part.delete([old, "nobody"], missing_ok=True) == 0


def test_a_handle_works_again_after_clear_but_ids_do_not(client, name):
    part = client.partition(name, group_size=2, tasks=["work"])
    old = part.put(numbered(2))
    part.seal()
    part.clear()
    assert name not in client.partitions()
    assert (part.count(), part.list(), part.status().rows) == (0, {}, 0)
    new = part.put(numbered(3, 10))
    assert not set(old) & set(new)
    with pytest.raises(headrace.StaleHandle):
        part.get(old)
    take(part, "work", ["n"], whole_groups=True).commit()
    assert list(part.list()) == new[2:]  # its group size and tasks came back with it


def test_partitions_do_not_touch_each_other(client, name):
    train, val = client.partition(f"{name}-train"), client.partition(f"{name}-val")
    train_ids = train.put(numbered(2), keys=["a", "b"])
    val.put({"n": np.array([0.5, 1.5])}, keys=["a", "b"])
    with pytest.raises(headrace.NotFound):
        val.get(train_ids)
    train.advance()
    train.seal()
    assert numbers(drain(train, "work", ["n"], 2)) == [[0, 1]]
    train.clear()
    assert (val.status().version, val.status().sealed) == (0, False)
    assert plain(take(val, "work", ["n"], 2)["n"]) == [0.5, 1.5]


def test_opening_by_name_alone_adopts_the_settings(client, another_client, name):
    client.partition(name, group_size=2, tasks=["a", "b"]).put(numbered(3))
    assert len(take(another_client().partition(name), "a", ["n"], whole_groups=True)) == 2
    assert client.partition(name, tasks=["b", "a"]).count() == 3


def test_a_worker_may_wait_before_the_driver_declares_the_partition(client, another_client, name, background):
    early = another_client().partition(name)
    waiting = background(take, early, "work", ["n"], whole_groups=True, timeout=30)
    await_waiters(early, "work")
    part = client.partition(name, group_size=2, tasks=["work"])
    part.put(numbered(3))
    waiting.result().commit()
    assert part.count() == 1


def test_a_row_is_freed_once_every_declared_task_has_finished_it(client, name):
    part = client.partition(name, tasks=["a", "b"])
    ids = part.put(numbered(2))
    take(part, "a", ["n"], 2).commit()
    assert part.count() == 2
    take(part, "b", ["n"], 1).commit()
    assert list(part.list()) == ids[1:]


def test_without_declared_tasks_rows_stay(part):
    part.put(numbered(2))
    take(part, "a", ["n"], 2).commit()
    assert part.count() == 2


def test_status_counts_each_tasks_rows_and_says_what_blocks_it(client, name):
    part = client.partition(name, tasks=["reward", "update"])
    part.put(numbered(6))
    take(part, "reward", ["n"], 1).commit({"score": np.ones(1)})
    take(part, "reward", ["n"], 2)
    blocked(part, "update", ["score"], 4)
    status = part.status()
    assert isinstance(status, headrace.PartitionStatus)
    assert (status.rows, status.rows_put, status.fields) == (6, 6, {"n": 6, "score": 1})
    reward, update = status.tasks["reward"], status.tasks["update"]
    assert (reward.finished, reward.leased, reward.ready, reward.waiting) == (1, 2, 3, 0)
    assert (update.finished, update.leased, update.ready, update.waiting) == (0, 0, 1, 5)
    assert "5 lack `score`" in update.why
    assert "5 lack `score`" in part.why("update")


WHERES = [
    ({"source": "math"}, [0, 2]),
    ({"source": {"in": ["code", "chat"]}}, [1, 3]),
    ({"step": {"<": 2}}, [0, 1]),
    ({"step": {">=": 1, "<": 3}}, [1, 2]),
    ({"source": "math", "step": {">": 0}}, [2]),
    ({"unknown": 1}, []),
]


@pytest.mark.parametrize(("where", "expected"), WHERES)
def test_where_means_the_same_to_list_count_wait_and_take(part, where, expected):
    sources = ["math", "code", "math", "chat"]
    ids = part.put(numbered(4), tags=[{"source": source, "step": step} for step, source in enumerate(sources)])
    part.seal()
    assert list(part.list(where)) == [ids[n] for n in expected]
    assert part.count(where) == part.wait(4, where=where, timeout=0) == len(expected)
    assert numbers(drain(part, "work", ["n"], 1, where=where)) == [[n] for n in expected]


def test_a_change_of_tags_wakes_a_filtered_take(part, background):
    ids = part.put(numbered(2), tags={"status": "running"})
    waiting = background(take, part, "work", ["n"], 1, where={"status": "done"}, timeout=30)
    await_waiters(part, "work")
    part.update(ids[1], tags={"status": "done"})
    assert waiting.result().rows == [ids[1]]


@pytest.mark.parametrize("whole_groups", [False, True])
def test_a_filtered_stream_waits_for_a_tag_that_an_earlier_task_may_set(client, name, background, whole_groups):
    part = client.partition(name, tasks=["reward", "update"], group_size=1)
    part.put(numbered(4), tags=[{"source": source} for source in ("math", "math", "math", "chat")])
    part.seal()
    terms = {"where": {"source": "math", "score": {">": 0}}, "whole_groups": whole_groups}
    why = blocked(part, "update", ["n"], 4, **terms)
    assert "3 lack the tag `score`, which `reward` may still set; 1 does not match the filter" in why

    waiting = background(drain, part, "update", ["n"], 4, timeout=30, **terms)
    await_waiters(part, "update")
    take(part, "reward", ["n"], 2).commit(tags=[{"score": 0}, {"score": 1}])
    take(part, "reward", ["n"], 1).commit()  # it is too late for this one to get the tag
    assert numbers(waiting.result()) == [[1]]


def test_a_filtered_stream_does_not_wait_for_rows_that_an_earlier_filter_has_left(client, name):
    part = client.partition(name, tasks=["judge", "update"])
    part.put(numbered(2), tags=[{"source": "math"}, {"source": "chat"}])
    part.seal()
    blocked(part, "update", ["n"], 2, where={"ok": True})
    for batch in part.stream("judge", ["n"], 2, where={"source": "math"}, numpy=True):
        batch.commit(tags={"ok": True})
    assert numbers(drain(part, "update", ["n"], 2, where={"ok": True})) == [[0]]


def test_a_filtered_stream_does_not_wait_for_later_tasks(client, name):
    part = client.partition(name, tasks=["reward", "update"])
    part.put(numbered(2), tags=[{"score": 1}, {}])
    part.seal()
    assert numbers(drain(part, "reward", ["n"], 2, where={"score": 1})) == [[0]]


def test_a_take_of_named_rows_says_that_the_filter_holds_it(part):
    rows = part.put(numbered(1), tags={"score": 0})
    assert "1 does not match the filter" in blocked(part, "work", ["n"], rows=rows, where={"score": 1})


def test_where_accepts_numpy_scalars(part):
    part.put(numbered(3), tags=[{"step": step} for step in np.arange(3)])
    assert part.count({"step": {"<": np.int64(2)}}) == 2
    assert part.count({"step": {"in": np.array([0, 2])}}) == 2


def test_wait_consumes_nothing(client, name, background):
    part = client.partition(name, group_size=2)
    part.put(numbered(3))
    assert part.wait(groups=1, fields=["n"], timeout=0) == 1
    with pytest.raises(headrace.Timeout, match="2 groups"):
        part.wait(groups=2, timeout=0)
    waiting = background(part.wait, groups=2, timeout=30)
    part.put(numbered(1, 3))
    assert waiting.result() == 2
    assert len(take(part, "work", ["n"], 4)) == 4
    with pytest.raises(headrace.Timeout):
        part.wait(1, task="work", timeout=0)


def test_wait_finished_needs_the_seal_and_every_commit(part):
    part.put(numbered(2))
    take(part, "work", ["n"], 1).commit()
    part.seal()
    with pytest.raises(headrace.Timeout, match="1 row to finish"):
        part.wait_finished("work", timeout=0)
    take(part, "work", ["n"], 1).commit()
    part.wait_finished("work", timeout=0)


def test_repeated_listings_of_a_large_partition_stay_exact_and_are_the_callers_own(part):
    expected = {f"k{i}": {"n": i} for i in range(3000)}
    part.put({}, keys=list(expected), tags=list(expected.values()))

    def check():
        listing = part.list()
        assert list(listing.items()) == list(expected.items())
        for tags in listing.values():
            tags["n"] = None
            tags.get("box", []).append(1)

    for step in range(3):
        check()
        part.delete([f"k{step}", "k100"])
        del expected[f"k{step}"], expected["k100"]
        part.put({}, keys=["k100"], tags={"again": step})
        [unkeyed] = part.put({}, tags=[{"n": step}])
        part.update(["k7"], tags={"seen": step})
        expected |= {"k100": {"again": step}, unkeyed: {"n": step}, "k7": {"n": 7, "seen": step}}
    check()
    part.clear()
    expected = {f"other{i}": {} for i in range(2500)}
    part.put({}, keys=list(expected))
    check()
    part.update(["other1"], tags={"box": []})
    expected["other1"] = {"box": []}
    for _ in range(2):
        check()
    part.clear()
    assert part.list() == {}


def test_an_old_row_is_not_confused_with_the_deleted_row_after_it():
    """The old row ends a block of 2**16 ids, and the whole next block has gone."""
    block = 2**16
    with headrace.connect() as client:
        part = client.partition("p")
        ids = list(part.put({"n": np.arange(2 * block + 1)}))
        old, new = block - 1, 2 * block
        part.delete([row for row in ids if row not in (old, new)])
        with pytest.raises(headrace.NotFound):
            part.get([old, old + 1])
        batch = take(part, "work", ["n"], 2)
        assert (list(batch.rows), batch["n"].tolist()) == ([old, new], [old - ids[0], new - ids[0]])
