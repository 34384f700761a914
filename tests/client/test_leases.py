"""Taking rows, and the ways to finish them."""

import numpy as np
import pytest

import headrace
from tests.client.helpers import await_waiters, blocked, drain, numbered, numbers, plain, take


def test_a_take_gives_the_oldest_rows_that_have_its_fields(part):
    ids = part.put(numbered(4), keys=list("abcd"), tags=[{"i": i} for i in range(4)])
    for row in (3, 0, 2):
        part.update(ids[row], {"x": [row]})
    batch = take(part, "work", ["x"], 2)
    assert (len(batch), batch.rows, batch.keys) == (2, [ids[0], ids[2]], ["a", "c"])
    assert (batch["x"], batch.tags) == ([0, 2], [{"i": 0}, {"i": 2}])
    assert "n" not in batch


def test_without_a_size_a_take_gives_all_that_is_ready(part):
    blocked(part, "work", ["n"])
    part.put(numbered(5))
    assert len(take(part, "work", ["n"])) == 5


def test_min_size_allows_a_short_batch(part):
    part.put(numbered(3))
    blocked(part, "work", ["n"], 8, min_size=4)
    assert len(take(part, "work", ["n"], 8, min_size=3)) == 3


def test_a_take_can_name_its_rows_before_they_exist(part):
    part.put(numbered(2), keys=["a", "b"])
    assert "'c' has not been put" in blocked(part, "work", ["n"], rows=["c", "a"])
    part.put(numbered(1, 2), keys=["c"])
    assert plain(take(part, "work", ["n"], rows=["c", "a"])["n"]) == [2, 0]


def test_tasks_see_every_row_and_their_workers_share_them(part):
    part.put(numbered(4))
    assert numbers([take(part, task, ["n"], 2) for task in "aba"]) == [[0, 1], [0, 1], [2, 3]]


def test_a_commit_wakes_the_next_stage_with_its_fields_and_tags(part, background):
    part.put(numbered(2))
    waiting = background(take, part, "update", ["n", "reward"], 2, timeout=30)
    await_waiters(part, "update")
    batch = take(part, "reward", ["n"], 2)
    batch.commit({"reward": batch["n"] / 2}, tags=[{"ok": True}, None])
    assert (plain(waiting.result()["reward"]), waiting.result().tags) == ([0, 0.5], [{"ok": True}, {}])


def test_a_timeout_says_what_was_missing_and_loses_nothing(part):
    part.put(numbered(3))
    with pytest.raises(TimeoutError, match=r"4 rows and 3 are ready") as caught:
        part.take("work", ["n"], 4, timeout=0.01)
    assert isinstance(caught.value, headrace.Timeout)
    assert len(take(part, "work", ["n"], 3)) == 3


def test_a_timeout_points_out_a_misspelt_field(part):
    part.put({"reward": np.ones(2)})
    assert "did you mean `reward`" in blocked(part, "work", ["rewards"], 2)


def test_one_callers_wait_delays_no_other(part, background):
    large = background(take, part, "work", ["n"], 100, timeout=30)
    await_waiters(part, "work")
    part.put(numbered(2))
    assert len(take(part, "work", ["n"], 2)) == 2
    part.seal()
    assert large.result() is None


def test_released_rows_are_the_oldest_again(part):
    part.put(numbered(4))
    batch = take(part, "work", ["n"], 2)
    batch.release()
    assert plain(take(part, "work", ["n"], 3)["n"]) == [0, 1, 2]
    with pytest.raises(headrace.LeaseLost):
        batch.commit({"late": [0, 0]})
    assert "late" not in part.status().fields


def test_a_row_is_finished_once(part):
    ids = part.put(numbered(1))
    batch = take(part, "work", ["n"], 1)
    batch.commit({"x": ["first"]})
    with pytest.raises(headrace.LeaseLost):
        batch.commit({"x": ["second"]})
    batch.release()
    blocked(part, "work", ["n"], 1)
    assert part.get(ids, "x", numpy=True) == {"x": ["first"]}


def test_reset_starts_another_pass_for_one_task(part):
    ids = part.put(numbered(3))
    for task in "ab":
        take(part, task, ["n"], 3).commit()
    part.reset("a", ids[1:])
    assert take(part, "a", ["n"]).rows == ids[1:]
    blocked(part, "b", ["n"])


def test_a_selected_part_finishes_on_its_own(part):
    ids = part.put(numbered(4))
    batch = take(part, "rollout", ["n"], 4)
    quick = batch.select([3, 1])
    quick.commit({"out": quick["n"] * 10})
    assert plain(take(part, "reward", ["out"])["out"]) == [10, 30]
    batch.select(np.array([True, False, False, False])).release()
    batch.commit()  # what the parts have left
    assert take(part, "rollout", ["n"]).rows == ids[:1]


def test_a_row_cannot_be_finished_through_two_parts(part):
    ids = part.put(numbered(2))
    batch = take(part, "work", ["n"], 2)
    batch.select([0]).commit({"x": ["part"]})
    with pytest.raises(headrace.LeaseLost, match=f"row {ids[0]}"):
        batch.commit({"x": ["whole", "whole"]})
    assert part.status().fields["x"] == 1


def test_a_drop_removes_the_group_for_every_task_and_is_counted(client, name):
    part = client.partition(name, group_size=2)
    ids = part.put(numbered(6))
    batch = take(part, "filter", ["n"], 6)
    assert batch.select([0]).drop("toxic") == 2
    assert batch.select([2]).drop("long", whole_group=False) == 1
    assert take(part, "other", ["n"]).rows == ids[3:]
    assert (part.status().dropped, part.status().dropped_groups) == ({"toxic": 2, "long": 1}, {"toxic": 1})


def test_a_commit_skips_and_reports_rows_dropped_under_it(part):
    ids = part.put(numbered(3))
    slow = take(part, "ref", ["n"], 3)
    take(part, "filter", ["n"], 3).select([1]).drop("bad")
    assert slow.commit({"x": slow["n"] * 10}).skipped == [ids[1]]
    assert plain(part.get([ids[0], ids[2]], "x", numpy=True)["x"]) == [0, 20]


def test_a_commit_does_not_fail_when_all_its_rows_were_dropped(part):
    ids = part.put(numbered(2))
    slow = take(part, "ref", ["n"], 2)
    take(part, "filter", ["n"], 2).drop("bad")
    assert slow.commit({"x": [1, 2]}).skipped == ids


@pytest.mark.parametrize("remove", ["delete", "clear"])
def test_a_batch_of_removed_rows_cannot_reach_their_successors(part, remove):
    part.put(numbered(1), keys=["a"])
    batch = take(part, "work", ["n"], 1)
    part.delete("a") if remove == "delete" else part.clear()
    part.put(numbered(1, 5), keys=["a"])
    with pytest.raises(headrace.StaleHandle):
        batch.commit({"n": np.array([-1])})
    assert plain(take(part, "work", ["n"], 1)["n"]) == [5]


def test_a_commit_that_lacks_a_declared_output_is_refused_and_the_lease_stays(part):
    part.put(numbered(1))
    batch = take(part, "work", ["n"], 1, writes=["a", "b"])
    with pytest.raises(headrace.InvalidArgument, match="`b`"):
        batch.commit({"a": [1]})
    assert "a" not in part.status().fields
    batch.commit({"a": [1], "b": [2]})
    assert part.status().tasks["work"].finished == 1


def test_an_overdue_lease_goes_to_another_worker_and_its_late_commit_is_refused(part):
    ids = part.put(numbered(2))
    hung = take(part, "work", ["n"], 2, lease_timeout=0.01)
    second = take(part, "work", ["n"], 2, timeout=30)
    with pytest.raises(headrace.LeaseLost):
        hung.commit({"by": ["hung"] * 2})
    second.commit({"by": ["second"] * 2})
    assert part.get(ids, "by", numpy=True) == {"by": ["second"] * 2}


def test_a_row_that_keeps_failing_is_set_aside_alone(client, name):
    part = client.partition(name, max_tries=2)
    ids = part.put(numbered(3))
    part.seal()
    done = []
    while (batch := take(part, "work", ["n"], 3)) is not None:
        if 1 in batch["n"]:
            batch.release(failed=True)
        else:
            batch.commit()
            done += batch.rows
    assert (done, part.status().set_aside) == ([ids[0], ids[2]], [ids[1]])
    part.reset(rows=ids[1])
    assert numbers(drain(part, "work", ["n"], 3)) == [[1]]
