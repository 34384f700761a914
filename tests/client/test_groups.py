"""Groups: how they form, close, fail and are filtered."""

import random

import numpy as np
import pytest

import headrace
from headrace.ledger.commands.manage import MAX_IDLE_GROUPS
from tests.client.helpers import blocked, drain, numbered, numbers, plain, take
from tests.support import eventually


def test_unnamed_rows_form_groups_in_order_of_arrival_whatever_their_ids(client, name):
    part, noise = client.partition(name, group_size=3), client.partition(f"{name}-noise")
    for start in (0, 2, 4):
        part.put(numbered(2, start))
        noise.put(numbered(5))
    assert numbers([take(part, "work", ["n"], groups=1) for _ in range(2)]) == [[0, 1, 2], [3, 4, 5]]


def test_rows_from_many_producers_in_any_order_never_mix_prompts(client, another_client, name, background):
    part = client.partition(name, group_size=4)
    prompts = [f"p{prompt}" for prompt in range(12)] * 4
    random.Random(0).shuffle(prompts)

    def produce(mine, share):
        for prompt in share:
            mine.put({"prompt": [prompt]}, groups=[prompt])

    consumer = background(drain, part, "update", ["prompt"], 4, whole_groups=True, timeout=30)
    for producer in [background(produce, another_client().partition(name), prompts[i::3]) for i in range(3)]:
        producer.result()
    part.seal()
    assert sorted(batch["prompt"] for batch in consumer.result()) == [[p] * 4 for p in sorted(set(prompts))]


def test_a_group_is_ready_only_when_all_its_rows_are(client, name):
    part = client.partition(name, group_size=2)
    ids = part.put(numbered(4))
    part.update(ids[1:3], {"x": [1, 2]})
    blocked(part, "work", ["x"], 2, whole_groups=True)
    part.update(ids[3], {"x": [3]})
    assert take(part, "work", ["x"], 2, whole_groups=True)["x"] == [2, 3]


def test_a_group_without_a_size_is_open_until_closed(part):
    part.put(numbered(3), groups=["a", "b", "a"])
    assert "'a' is open" in blocked(part, "work", ["n"], groups=1)
    part.put(numbered(1, 3), groups="a")
    part.close_groups("a")
    assert plain(take(part, "work", ["n"], groups=1)["n"]) == [0, 2, 3]
    with pytest.raises(headrace.InvalidArgument, match="'a' is closed"):
        part.put(numbered(1), groups="a")


def test_open_groups_whose_rows_have_gone_are_kept_only_up_to_a_limit(client, name):
    part, count = client.partition(name, tasks=["work"]), MAX_IDLE_GROUPS // 2
    part.put(numbered(1), groups="alive", tags={"turn": -1})
    for turn in range(5):
        part.put(numbered(count), groups=[f"{turn}-{n}" for n in range(count)], tags={"turn": turn})
        take(part, "work", ["n"], count, where={"turn": turn}).commit()
        assert part.status().groups <= MAX_IDLE_GROUPS + 1
    part.close_groups("0-0")  # its owner cannot know that it has been forgotten
    part.put(numbered(1, 1), groups="alive")
    part.close_groups("alive")
    assert plain(take(part, "work", ["n"], groups=1)["n"]) == [0, 1]


def test_an_incomplete_group_is_handed_out_as_it_is_after_seal(client, name):
    part = client.partition(name, group_size=4)
    part.put(numbered(6))
    part.seal()
    assert numbers(drain(part, "work", ["n"], 4, whole_groups=True)) == [[0, 1, 2, 3], [4, 5]]


def test_a_failed_group_takes_its_late_rows_with_it(client, name):
    part = client.partition(name, group_size=2)
    part.put(numbered(3), groups=["stuck", "ok", "ok"])
    part.fail_groups("stuck", "crashed")
    part.put(numbered(1, 3), groups="stuck")
    part.seal()
    assert numbers(drain(part, "work", ["n"], groups=1)) == [[1, 2]]
    assert part.status().dropped == {"crashed": 2}


def test_a_group_can_be_failed_by_the_number_that_a_batch_gives_it(client, name):
    part = client.partition(name, group_size=2)
    ids = part.put(numbered(4))
    part.fail_groups(take(part, "rollout", ["n"], 1).groups)
    assert list(part.list()) == ids[2:]


def test_a_deadline_spares_complete_groups(client, name):
    part = client.partition(name, group_size=2)
    part.put(numbered(3), groups=["stuck", "ok", "ok"])
    part.fail_groups(["stuck", "ok"], "late", after=0.01)
    eventually(lambda: part.status().dropped == {"late": 1})
    assert part.count() == 2


def test_one_stuck_rollout_never_stalls_a_step(client, name):
    part = client.partition(name, group_size=2, generator="rollout", group_timeout=0.05)
    ids = part.put(numbered(1), repeat=2)
    part.seal()
    rollout = take(part, "rollout", ["n"], 2)
    rollout.select([0]).commit({"out": [0]})
    assert take(part, "update", ["out"], groups=1, timeout=30) is None
    assert part.status().dropped_groups == {"deadline": 1}
    assert rollout.select([1]).commit({"out": [1]}).skipped == ids[1:]


@pytest.mark.parametrize("given_as", ["field", "token rewards", "tag"])
def test_dapo_drops_groups_of_several_rows_with_equal_rewards(client, name, given_as):
    part = client.partition(name, drop_uniform="reward")
    part.put(numbered(7), groups=list("aaabbbc"))
    part.close_groups(list("abc"))
    part.seal()
    for batch, reward in zip(part.stream("reward", ["n"], 1, numpy=True), [1, 1, 1, 1, 0, 1, 1]):
        if given_as == "tag":
            batch.commit({"reward_known": [True]}, tags={"reward": reward})
        else:
            value = np.array([reward], float) if given_as == "field" else [np.append(np.zeros(batch["n"][0]), reward)]
            batch.commit({"reward_known": [True], "reward": value})
    assert numbers(drain(part, "update", ["n", "reward_known"], groups=1)) == [[3, 4, 5], [6]]
    assert (part.status().dropped, part.status().dropped_groups) == ({"uniform": 3}, {"uniform": 1})


def test_dapo_judges_what_is_left_when_one_row_is_dropped_alone(client, name):
    part = client.partition(name, group_size=3, drop_uniform="reward")
    part.put(numbered(3))
    take(part, "reward", ["n"], 2).commit({"reward": [1.0, 1.0]})
    take(part, "reward", ["n"], 1).drop("overlong", whole_group=False)
    assert part.status().dropped == {"overlong": 1, "uniform": 2}


def test_a_row_that_comes_late_for_a_group_that_is_set_aside_is_set_aside_too(client, name):
    part = client.partition(name, group_size=2, max_tries=1)
    ids = part.put(numbered(1), groups="a")
    take(part, "rollout", ["n"], 1).release(failed=True)
    ids += part.put(numbered(1, 1), groups="a")
    assert part.status().set_aside == ids
    part.reset()
    assert take(part, "rollout", ["n"], groups=1).rows == ids


def test_dapo_is_not_fooled_by_rounding(client, name):
    part = client.partition(name, group_size=3, drop_uniform="reward")
    ids = part.put({"reward": np.array([0.1, 0.1, 0.1, 0.1, 0.1, np.nextafter(0.1, 1)])})
    assert list(part.list()) == ids[3:]


def test_dapo_refuses_a_reward_that_it_cannot_judge(client, name):
    part = client.partition(name, group_size=2, drop_uniform="reward")
    part.put(numbered(2))
    batch = take(part, "rollout", ["n"], 2)
    with pytest.raises(headrace.InvalidArgument, match="`reward`"):
        batch.extend({"reward": [np.ones(1), np.ones(1)]}, done=True)
    with pytest.raises(headrace.InvalidType, match="`reward`"):
        batch.commit({"reward": ["good", "bad"]})
    batch.extend({"out": [np.ones(1), np.ones(1)]}, done=True, tags={"reward": 1})
    assert part.status().dropped == {"uniform": 2}


def test_dapo_warns_once_of_a_name_that_is_nearly_the_one_it_judges(client, name, caplog):
    part = client.partition(name, group_size=2, drop_uniform="outcomes")
    part.put(numbered(4))
    for batch in (take(part, "score", ["n"], 2) for _ in range(2)):
        batch.commit({"outcome": [1.0, 1.0]})
    assert caplog.messages == ["drop_uniform judges `outcomes`, and will not see `outcome`, which was just written"]


def test_a_filtered_group_is_refilled_through_the_gate(client, name):
    part = client.partition(name, group_size=2, tasks=["rollout", "update"], gate=headrace.Gate(2), drop_uniform="r")
    part.put(numbered(4), repeat=2)
    take(part, "rollout", ["n"], 4).commit({"r": np.array([1.0, 1.0, 0.0, 1.0])})
    take(part, "rollout", ["n"], 4).commit({"r": np.array([1.0, 0.0])})
    assert "gate is closed" in blocked(part, "rollout", ["n"], 1)
    assert plain(take(part, "update", ["n", "r"], groups=2)["n"]) == [1, 1, 2, 2]


@pytest.mark.parametrize("how", ["put", "update", "commit", "emit"])
def test_dapo_judges_a_worker_that_came_before_the_settings(client, name, how):
    early, rewards = client.partition(name), {"reward": np.array([1.0, 1.0, 0.0, 1.0])}
    part = client.partition(name, group_size=2, drop_uniform="reward")
    ids = early.put(rewards if how == "put" else numbered(4), tags={"source": "early"})
    if how == "update":
        early.update(ids, rewards)
    elif how != "put":
        take(early, "score", ["n"], 4).commit(**{"columns" if how == "commit" else "emit": rewards})
    assert part.status().dropped == {"uniform": 2}
    assert [tags["reward"] for tags in part.list({"reward": {"exists": True}}).values()] == [0.0, 1.0]
