"""The loop over takes, and where it ends."""

import pickle

import numpy as np
import pytest

import headrace
from tests.client.helpers import await_waiters, blocked, drain, numbered, numbers, plain, take
from tests.support import eventually


def counts(part, task="work"):
    status = part.status().tasks[task]
    return {"finished": status.finished, "leased": status.leased, "ready": status.ready}


def test_only_the_last_batch_of_a_sealed_partition_is_short(part):
    part.put(numbered(5))
    assert numbers([take(part, "work", ["n"], 2) for _ in range(2)]) == [[0, 1], [2, 3]]
    assert "not sealed" in blocked(part, "work", ["n"], 2)
    part.seal()
    assert plain(take(part, "work", ["n"], 2)["n"]) == [4]
    assert take(part, "work", ["n"], 2) is None  # only the caller's own leases are left


def test_no_short_batch_while_a_row_can_still_become_ready(part):
    part.put(numbered(3))
    part.seal()
    upstream = take(part, "rollout", ["n"], 3)
    upstream.select([0, 1]).commit({"out": [0, 1]})
    assert "1 lacks `out`" in blocked(part, "reward", ["out"], 4)
    upstream.drop("failed")
    assert [batch["out"] for batch in drain(part, "reward", ["out"], 4)] == [[0, 1]]


def test_seal_ends_a_waiting_take(part, background):
    waiting = background(take, part, "work", ["n"], 2, timeout=30)
    await_waiters(part, "work")
    part.seal()
    assert waiting.result() is None


@pytest.mark.parametrize(("ending", "expected"), [("commit", []), ("release", [[0, 1]])])
def test_a_stream_outlasts_another_workers_lease(part, another_client, background, ending, expected):
    part.put(numbered(2))
    part.seal()
    theirs = take(another_client().partition(part.name), "work", ["n"], 2)
    waiting = background(drain, part, "work", ["n"], 2, timeout=30)
    await_waiters(part, "work")
    getattr(theirs, ending)()
    assert numbers(waiting.result()) == expected


def test_the_next_batch_commits_the_last_and_closing_releases_it(part):
    part.put(numbered(6))
    with part.stream("work", ["n"], 2, numpy=True) as stream:
        next(stream)
        next(stream)
        assert counts(part) == {"finished": 2, "leased": 2, "ready": 2}
    assert counts(part) == {"finished": 2, "leased": 0, "ready": 4}
    assert list(stream) == []


def test_break_releases_the_batch(part):
    part.put(numbered(4))
    for _ in part.stream("work", ["n"], 2, numpy=True):
        break
    assert counts(part) == {"finished": 0, "leased": 0, "ready": 4}


def test_an_exception_releases_what_was_not_finished(part):
    part.put(numbered(4))
    with pytest.raises(ZeroDivisionError), part.stream("work", ["n"], 2, numpy=True) as stream:
        next(stream).select([0]).commit()
        raise ZeroDivisionError
    assert plain(take(part, "work", ["n"])["n"]) == [1, 2, 3]


def test_a_stray_continue_cannot_starve_the_next_stage(part):
    part.put(numbered(2))
    stream = part.stream("work", ["n"], 1, writes=["reward"], numpy=True)
    with pytest.raises(headrace.InvalidArgument, match="`reward`"), stream:
        for _ in stream:
            continue
    assert counts(part) == {"finished": 0, "leased": 0, "ready": 2}


@pytest.mark.parametrize("give_away", [lambda batch: batch.select([0, 1]), lambda b: pickle.loads(pickle.dumps(b))])
def test_rows_given_away_are_left_to_whoever_has_them(part, give_away):
    part.put(numbered(2))
    part.seal()
    [given] = [give_away(batch) for batch in part.stream("work", ["n"], 2, numpy=True)]
    assert counts(part)["leased"] == 2
    given.commit({"x": [1, 2]})
    assert counts(part) == {"finished": 2, "leased": 0, "ready": 0}


def test_a_stream_goes_on_after_a_timeout(part):
    stream = part.stream("work", ["n"], 1, timeout=0, numpy=True)
    with pytest.raises(headrace.Timeout):
        next(stream)
    part.put(numbered(1))
    part.seal()
    assert numbers(stream) == [[0]]


def test_clear_ends_a_waiting_stream(part, background):
    waiting = background(drain, part, "work", ["n"], 2, timeout=30)
    await_waiters(part, "work")
    part.clear()
    assert waiting.result() == []


def test_a_stream_does_not_run_on_into_the_next_partition_of_that_name(part):
    part.put(numbered(2))
    stream = part.stream("work", ["n"], 1, timeout=0, numpy=True)
    next(stream)
    part.clear()
    part.put(numbered(2, 10))
    assert list(stream) == []
    assert plain(take(part, "work", ["n"])["n"]) == [10, 11]


def test_emit_stays_open_after_seal_and_its_rows_stand_in_for_their_parents(client, name):
    part = client.partition(name, tasks=["agent", "update"])
    part.put({"prompt": ["p", "q"]}, groups=["p", "q"])
    part.seal()
    for batch in part.stream("agent", ["prompt"], 1, timeout=0, numpy=True):
        blocked(part, "update", ["turn"], 8)
        [prompt] = batch["prompt"]
        turns = [f"{prompt}{turn}" for turn in range(3 if prompt == "p" else 1)]
        assert len(batch.commit(emit={"turn": turns}).emitted) == len(turns)
    batches = drain(part, "update", ["turn"], groups=1)
    assert [(batch["turn"], batch.groups) for batch in batches] == [(["p0", "p1", "p2"], ["p"] * 3), (["q0"], ["q"])]
    assert part.count() == 0


def test_a_session_that_yields_no_rows_does_not_keep_the_next_stage_waiting(client, name):
    part = client.partition(name, tasks=["agent", "update"])
    part.put(numbered(2))
    part.seal()
    for turns in ([], ["only"]):
        take(part, "agent", ["n"], 1).commit(emit={"turn": turns})
    assert [batch["turn"] for batch in drain(part, "update", ["turn"], 4)] == [["only"]]
    assert part.count() == 0


@pytest.mark.parametrize("groups", [None, ["p", "q"]])
def test_rows_emitted_for_several_prompts_at_once_must_name_their_groups(client, name, groups):
    part = client.partition(name, group_size=2, tasks=["agent", "update"])
    part.put(numbered(2), repeat=2, groups=groups)
    part.seal()
    batch, turns = take(part, "agent", ["n"], 4), {"turn": ["p0", "p1", "q0"]}
    with pytest.raises(headrace.InvalidArgument, match="groups="):
        batch.commit(emit=turns)
    batch.commit(emit=headrace.Rows(turns, groups=batch.groups[:3]))
    assert [batch["turn"] for batch in drain(part, "update", ["turn"], groups=1)] == [["p0", "p1"], ["q0"]]


def test_emitted_rows_that_fill_whole_groups_form_them_in_order(client, name):
    part = client.partition(name, group_size=2)
    part.put(numbered(2), repeat=2)
    part.seal()
    take(part, "agent", ["n"], 4).commit(emit={"turn": list("ppqq")})
    assert [batch["turn"] for batch in drain(part, "update", ["turn"], groups=1)] == [["p", "p"], ["q", "q"]]
    part.wait_finished("update", timeout=0)


def test_an_emit_does_not_bring_a_dropped_group_back(part):
    part.put(numbered(2), groups=["p", "q"])
    part.close_groups(["p", "q"])
    part.seal()
    batch = take(part, "agent", ["n"], 2)
    part.fail_groups("p")
    batch.commit(emit=headrace.Rows({"turn": ["p0", "q0"]}, groups=batch.groups))
    assert [batch["turn"] for batch in drain(part, "update", ["turn"], groups=1)] == [["q0"]]


@pytest.mark.parametrize(("again", "expected"), [(False, [[0]]), (True, [[0], [1], [2]])])
def test_the_emitting_task_gets_its_own_rows_only_if_it_asks(part, again, expected):
    part.put(numbered(1))
    part.seal()
    seen = []
    for batch in part.stream("agent", ["n"], 1, timeout=0, numpy=True):
        seen.append(batch)
        if batch["n"][0] < 2:
            batch.commit(emit=headrace.Rows({"n": batch["n"] + 1}, again=again))
    assert numbers(seen) == expected


@pytest.mark.parametrize("tasks", [None, ["agent", "update"]])
def test_a_later_task_that_has_finished_a_parent_still_gets_its_children(client, name, tasks):
    part, trained = client.partition(name, tasks=tasks), []
    part.put({"seen": ["prompt"]})
    for turn in range(3):
        take(part, "agent", ["seen"], 1).commit(emit=headrace.Rows({"seen": ["tool"], "turn": [turn]}, again=turn < 2))
        batch = take(part, "update", ["turn"], 1)
        trained += batch["turn"]
        batch.commit()
    assert trained == [0, 1, 2]


@pytest.mark.parametrize("tasks", [None, ["filter", "agent", "update"]])
def test_an_earlier_task_that_has_finished_a_parent_does_not_wait_for_its_children(client, name, tasks):
    part = client.partition(name, tasks=tasks)
    part.put(numbered(1))
    part.seal()
    take(part, "filter", ["n"], 1).commit()
    take(part, "agent", ["n"], 1).commit(emit={"turn": ["a"]})
    assert take(part, "filter", ["n"], 1) is None


@pytest.mark.parametrize("tasks", [None, ["agent", "update"]])
def test_a_session_that_goes_on_from_its_own_rows_comes_once_and_whole(client, name, tasks):
    part = client.partition(name, tasks=tasks, emitters=["agent"])
    part.put({"seen": ["prompt"]}, groups="session")
    part.close_groups("session")
    take(part, "agent", ["seen"], 1).commit(emit=headrace.Rows({"seen": ["tool"], "turn": [0]}, again=True))
    assert "1 group may still grow" in blocked(part, "update", ["turn"], groups=1)
    take(part, "agent", ["seen"], 1).commit(emit={"turn": [1]})
    assert take(part, "update", ["turn"], groups=1)["turn"] == [0, 1]


def test_no_task_waits_for_the_declared_output_of_one_that_passed_a_parent_over(client, name):
    part = client.partition(name, tasks=["agent", "reward", "update"])
    part.put(numbered(1), groups="session")
    part.seal()
    take(part, "agent", ["n"], 1).commit({"turns": [2]}, emit={"turn": ["a", "b"]})
    take(part, "reward", ["turn"], 2, writes="reward").commit({"reward": [0, 1]})
    assert [batch["reward"] for batch in drain(part, "update", ["reward"], groups=1)] == [[0, 1]]
    assert part.count() == 0


def test_a_refused_emit_refuses_the_whole_commit(part):
    part.put(numbered(1), keys=["taken"])
    batch = take(part, "agent", ["n"], 1)
    with pytest.raises(headrace.DuplicateKey, match="taken"):
        batch.commit({"x": [1]}, tags={"t": 1}, emit=headrace.Rows({"turn": ["a"]}, keys=["taken"]))
    assert (part.list(), part.status().fields, counts(part, "agent")["leased"]) == ({"taken": {}}, {"n": 1}, 1)


def test_a_declared_emitter_keeps_other_streams_open(client, name):
    part = client.partition(name, emitters=["agent"])
    part.put(numbered(1))
    part.seal()
    take(part, "log", ["n"], 1).commit()
    assert "`agent` may still emit" in blocked(part, "log", ["n"], 1)
    take(part, "agent", ["n"], 1).commit(emit=headrace.Rows(numbered(1, 1), again=True))
    assert plain(take(part, "log", ["n"], 1)["n"]) == [1]


@pytest.mark.parametrize("told", [False, True])
def test_a_lost_lease_is_reported_once(part, told):
    ids = part.put(numbered(2))
    stream = part.stream("work", ["n"], 2, numpy=True, lease_timeout=0.01, timeout=30)
    late = next(stream)
    eventually(lambda: not counts(part)["leased"])
    with pytest.raises(headrace.LeaseLost):
        late.commit() if told else next(stream)
    assert next(stream).rows == ids


def test_clearing_a_partition_ends_a_wait_for_its_last_row(client, part, background):
    part.clear()
    waiting = background(part.wait_finished, "work")
    eventually(lambda: part.name in client.partitions())  # the wait has made it anew
    part.clear()
    with pytest.raises(headrace.NotFound, match="cleared before `work`"):
        waiting.result(30)


def test_a_wait_for_a_shared_version_outlives_its_partition(client, name, background):
    this_step, next_step = (client.partition(f"{name}-{step}", versions=name) for step in (1, 2))
    this_step.clear()
    waiting = background(this_step.wait_version, 1)
    eventually(lambda: this_step.name in client.partitions())  # the wait has made it anew
    this_step.clear()
    next_step.advance()
    assert waiting.result(30) == 1


def test_a_stream_that_goes_on_in_a_forked_child_leaves_the_parent_its_batch(shared_service, part, processes):
    part.put(numbered(4))
    source = """
        import os, sys, headrace
        stream = headrace.connect(sys.argv[1]).partition(sys.argv[2]).stream("work", ["n"], 2, numpy=True)
        batch = next(stream)
        if not os.fork():
            os._exit(len(next(stream)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        batch.commit({"twice": 2 * batch["n"]})
    """
    worker = processes.start(source, shared_service.address, part.name)
    assert (worker.stdout.read(), worker.wait()) == ("2\n", 0)
    assert plain(take(part, "next", ["twice"])["twice"]) == [0, 2]


@pytest.mark.parametrize("min_size", [None, 1])
def test_a_stream_of_named_rows_ends_once_it_has_had_them(part, min_size):
    ids = part.put(numbered(5))
    assert [batch.rows for batch in part.stream("work", ["n"], rows=ids[1:3], min_size=min_size)] == [ids[1:3]]


def test_a_batch_of_no_rows_can_be_committed(part):
    assert part.take("work", ["n"], rows=[]).commit().skipped == []


def test_a_plain_commit_closes_the_cells_that_its_task_left_open(part):
    part.put(numbered(1))
    take(part, "work", ["n"], 1).extend({"response": [np.arange(3)]}, done=False)
    take(part, "work", ["n"], 1).commit()
    assert take(part, "next", ["response"], 1)["response"][0].tolist() == [0, 1, 2]
