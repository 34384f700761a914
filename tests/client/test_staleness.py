"""Versions, the admission gate, and the bound at the take."""

import random
from contextlib import suppress

import numpy as np
import pytest

import headrace
from headrace import Gate
from tests.client.helpers import blocked, drain, numbered, numbers, plain, take


def test_advance_can_be_repeated_safely(part):
    assert [part.advance(), part.advance(to=5), part.advance(to=5), part.advance(to=2)] == [1, 5, 5, 5]


def test_partitions_can_share_a_version_counter(client, name, background):
    train, val = (client.partition(f"{name}-{each}", versions=name) for each in ("train", "val"))
    with pytest.raises(headrace.Timeout, match="version 0, not yet 2"):
        val.wait_version(2, timeout=0)
    waiting = background(val.wait_version, 2, timeout=30)
    train.advance(to=2)
    assert waiting.result() == 2
    train.clear()
    assert client.partition(f"{name}-next", versions=name).status().version == 2


def test_prompts_never_age(part):
    part.put(numbered(1))
    part.advance(to=100)
    assert take(part, "rollout", ["n"], 1, max_staleness=0).staleness == [0]


def test_a_commit_is_stamped_with_the_version_at_which_its_lease_began(part):
    part.put(numbered(3))
    part.advance(to=2)
    batch = take(part, "rollout", ["n"], 3)
    part.advance(to=5)
    batch.select([0]).commit({"out": [0]})
    batch.select([1]).commit({"out": [1]}, version=4)
    batch.select([2]).commit(tags={"wrote": "nothing"})
    assert (batch.version, take(part, "update", ["n"], 3).staleness) == (2, [3, 1, 0])


def test_a_later_write_does_not_make_a_row_young_again(part):
    part.put(numbered(1), version=0)
    part.advance(to=3)
    take(part, "reward", ["n"], 1).commit({"reward": [1]})
    assert take(part, "update", ["reward"], 1).staleness == [3]


def test_the_gates_capacity_follows_areals_table(client, name):
    gate = Gate(groups_per_version=4, max_staleness=1, max_running=6)
    part = client.partition(name, tasks=["rollout", "update"], gate=gate)
    part.put(numbered(100))

    def row():
        status = part.status()
        return status.version, status.gate.running, status.gate.accepted, status.gate.capacity

    assert row() == (0, 0, 0, 6)
    first = take(part, "rollout", ["n"], 50)
    assert len(first) == 6
    assert "max_running" in blocked(part, "rollout", ["n"], 1)
    first.select(range(4)).commit({"out": [0] * 4})
    assert row() == (0, 2, 4, 2)
    assert len(take(part, "rollout", ["n"], 50)) == 2
    assert row() == (0, 4, 4, 0)
    assert "until the version advances" in blocked(part, "rollout", ["n"], 1)
    first.select([4]).drop("rejected")
    assert row() == (0, 3, 4, 1)
    take(part, "update", ["out"], 4).commit()
    part.advance()
    assert row() == (1, 3, 4, 3)


def test_a_run_that_restarts_at_a_late_version_gets_no_flood_of_credit(client, name):
    part = client.partition(name, generator="rollout", gate=Gate(4, max_staleness=1))
    part.advance(to=10)
    part.put(numbered(100))
    assert len(take(part, "rollout", ["n"], 100)) == 8


def test_a_trainer_that_wants_more_than_the_gate_admits_is_told_so(client, name):
    part = client.partition(name, tasks=["rollout", "update"], gate=Gate(2))
    part.put(numbered(8))
    take(part, "rollout", ["n"]).commit({"out": [0, 0]})
    assert "gate is closed" in blocked(part, "update", ["out"], 4)


def test_a_prompt_that_yields_no_rows_returns_its_credit(client, name):
    part = client.partition(name, tasks=["agent", "update"], gate=Gate(2))
    part.put(numbered(9))
    batch = take(part, "agent", ["n"], 2)
    batch.commit(emit=headrace.Rows({"turn": ["a"]}, groups=batch.groups[:1]))
    take(part, "agent", ["n"], 2).commit(emit={"turn": []})
    take(part, "agent", ["n"], 2).commit(emit={"turn": ["b"]})
    assert take(part, "update", ["turn"], groups=2)["turn"] == ["a", "b"]
    assert part.status().dropped == {"empty": 2}


def test_a_dropped_group_of_emitted_rows_returns_its_prompts_credit(client, name):
    part = client.partition(name, tasks=["agent", "update"], group_size=2, gate=Gate(2), drop_uniform="reward")
    part.put(numbered(4), repeat=2)
    take(part, "agent", ["n"], 4).commit(emit={"reward": [1.0, 1.0, 0.0, 1.0]})
    assert plain(take(part, "agent", ["n"], 4)["n"]) == [2, 2]


def test_a_checkpoint_loads_after_more_groups_were_dropped_than_prompts_admitted(serve, tmp_path):
    with headrace.connect(serve().address) as client:
        part = client.partition("train", tasks=["agent", "update"], gate=Gate(1))
        part.put(numbered(3))
        take(part, "agent", ["n"], 1).commit(emit=headrace.Rows({"turn": ["a", "b"]}, groups=["a", "b"]))
        part.fail_groups(["a", "b"])
        client.save(tmp_path / "saved")
        client.load(tmp_path / "saved")
        assert len(take(part, "agent", ["n"], 2)) == 1


@pytest.mark.parametrize("amount", [{"groups": 1}, {"batch_size": 2}], ids=str)
def test_a_prompt_is_kept_until_the_rows_emitted_for_it_are_trained_or_regenerated(client, name, amount):
    part = client.partition(name, tasks=["agent", "update"], generator="agent")
    part.put(numbered(1))
    part.seal()
    terms = {"max_staleness": 0, "on_stale": "regenerate", **amount}
    take(part, "agent", ["n"], 1).commit(emit={"turn": ["old", "old"]})
    part.advance()
    blocked(part, "update", ["turn"], **terms)
    take(part, "agent", ["n"], 1).commit(emit={"turn": ["new", "new"]})
    assert [batch["turn"] for batch in drain(part, "update", ["turn"], **terms)] == [["new", "new"]]
    assert part.count() == 0


def test_an_endless_rollout_regenerates_rows_after_the_seal(client, name, background):
    part = client.partition(name, tasks=["rollout", "update"])
    part.put(numbered(1))
    part.seal()
    rollout = iter(headrace.StreamingDataset(part, "rollout", ["n"], 1, endless=True, numpy=True, timeout=30))
    next(rollout).commit({"out": ["old"]})
    part.advance()
    training = background(take, part, "update", ["out"], 1, max_staleness=0, on_stale="regenerate", timeout=30)
    next(rollout).commit({"out": ["new"]})
    assert training.result()["out"] == ["new"]


def test_a_released_group_is_not_charged_twice(client, name):
    part = client.partition(name, group_size=2, generator="rollout", gate=Gate(1))
    part.put(numbered(3), repeat=2)
    take(part, "rollout", ["n"], 6).release()
    assert plain(take(part, "rollout", ["n"], 6)["n"]) == [0, 0]


# verl's threshold T counts the step of submission too, so T = 3 is max_staleness=2.


def test_drop_at_t_3_evicts_step_7_and_keeps_step_8(client, name):
    part = client.partition(name, group_size=2)
    part.advance(to=10)
    for step in (7, 8):
        part.put(numbered(1, step), repeat=2, version=step)
    assert plain(take(part, "update", ["n"], groups=1, max_staleness=2)["n"]) == [8, 8]
    assert (part.count(), part.status().dropped_groups) == (2, {"stale": 1})


@pytest.mark.parametrize(("started", "must_wait"), [(8, True), (9, False)])
def test_wait_at_t_3_blocks_on_a_running_group_from_step_8_but_not_9(client, name, started, must_wait):
    part = client.partition(name, group_size=2)
    part.put(numbered(2), repeat=2)
    part.advance(to=started)
    slow = take(part, "rollout", ["n"], groups=1)
    part.advance(to=10)
    take(part, "rollout", ["n"], groups=1).commit({"out": [0, 0]})
    terms = {"groups": 1, "max_staleness": 2, "on_stale": "wait"}
    if must_wait:
        assert "version 8" in blocked(part, "update", ["n", "out"], **terms)
        slow.commit({"out": [0, 0]})
    assert plain(take(part, "update", ["n", "out"], **terms)["n"]) == ([0, 0] if must_wait else [1, 1])
    assert part.status().dropped == {}


def test_one_old_row_makes_its_group_stale_and_the_drop_returns_the_credit(client, name):
    part = client.partition(name, group_size=2, tasks=["rollout", "update"], gate=Gate(1))
    part.put(numbered(5), repeat=2)
    take(part, "rollout", ["n"], 1).commit({"out": [0]})
    part.advance()
    take(part, "rollout", ["n"], 1).commit({"out": [0]})
    before = part.status().gate.capacity
    blocked(part, "update", ["out"], groups=1, max_staleness=0)
    assert (part.status().dropped, part.status().gate.capacity) == ({"stale": 2}, before + 1)


def test_regenerate_sends_a_stale_group_back_to_its_prompt(client, name):
    part = client.partition(name, group_size=2, tasks=["rollout", "reward", "update"])
    part.put(numbered(1), repeat=2)
    part.seal()
    terms = {"groups": 1, "max_staleness": 0, "on_stale": "regenerate"}

    def generate(text):
        take(part, "rollout", ["n"], 2).commit({"out": [text] * 2})
        take(part, "reward", ["out"], 2).commit({"reward": [len(text)] * 2})

    generate("old")
    part.advance()
    blocked(part, "update", ["out", "reward"], **terms)
    generate("newer")
    [batch] = drain(part, "update", ["out", "reward"], **terms)
    assert (batch["out"], batch["reward"], batch.staleness) == (["newer"] * 2, [5, 5], [0, 0])


def test_stale_rows_do_not_keep_a_stream_open(part):
    part.put(numbered(2), version=0)
    part.put(numbered(1, 2), version=1)
    part.advance()
    part.seal()
    assert numbers(drain(part, "update", ["n"], 2, max_staleness=0)) == [[2]]


@pytest.mark.parametrize("on_stale", ["drop", "regenerate", "wait"])
@pytest.mark.parametrize("bound", [0, 2])
def test_no_row_is_ever_too_old_and_the_run_never_stalls(client, name, on_stale, bound):
    part = client.partition(name, group_size=2, tasks=["rollout", "update"], gate=Gate(2, bound))
    part.put(numbered(30), repeat=2)
    part.seal()
    rng, running, trained = random.Random(1), [], 0
    while True:
        with suppress(headrace.Timeout):
            if (batch := take(part, "rollout", ["n"], 60, min_size=1)) is not None:
                running += [batch.select([i]) for i in range(len(batch))]
        progress = bool(running)
        if running:
            row = running.pop(-1 if rng.random() < 0.8 else 0)  # the newest mostly overtake
            row.commit({"made_at": np.array([row.version])})
        try:
            batch = take(part, "update", ["made_at"], groups=2, max_staleness=bound, on_stale=on_stale)
        except headrace.Timeout as timeout:
            assert progress, timeout
            continue
        if batch is None:
            break
        assert batch.version - batch["made_at"].min() <= bound
        trained += len(batch)
        batch.commit()
        part.advance()
    lost = 60 - trained
    assert lost == (part.status().dropped.get("stale", 0) if on_stale == "drop" else 0)
    assert (lost > 0) == (on_stale == "drop" and bound > 0)
