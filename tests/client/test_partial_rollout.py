"""Open cells, per-token versions, and the quota of groups per step."""

import numpy as np
import pytest
import torch

import headrace
from tests.client.helpers import blocked, drain, numbered, numbers, plain, take, tokens


def pieces(*rows):
    return {"response": [torch.tensor(row, dtype=torch.int64) for row in rows]}


def test_unfinished_rows_return_oldest_first_and_stay_invisible_downstream(part):
    ids = part.put(numbered(3))
    batch = take(part, "rollout", ["n"], 2, partial=["response"])
    assert plain(batch["response"]) == plain(batch.token_versions("response")) == [[], []]
    batch.extend(pieces([1, 2], [3]), done=[False, True])
    assert take(part, "reward", ["response"]).rows == [ids[1]]
    assert "1 partly written" in blocked(part, "reward", ["response"])
    with pytest.raises(headrace.NotFound, match="response"):
        part.get(ids[0], ["response"])
    assert plain(part.get(ids, [], partial=["response"], numpy=True)["response"]) == [[1, 2], [3], []]

    batch = take(part, "rollout", ["n"], 2, partial=["response"])
    assert (batch.rows, plain(batch["response"])) == ([ids[0], ids[2]], [[1, 2], []])
    batch.extend(pieces([], [5]), done=True)
    assert plain(take(part, "reward", ["response"])["response"]) == [[1, 2], [5]]


def test_an_absent_cell_can_be_joined_to_its_prompt(part):
    part.put({"prompt": [torch.tensor([1, 2]), torch.tensor([3])]})
    batch = part.take("rollout", ["prompt"], 2, partial=["response"])
    joined = [torch.cat(pair) for pair in zip(batch["prompt"].unbind(), batch["response"].unbind())]
    assert [(row.tolist(), row.dtype) for row in joined] == [([1, 2], torch.int64), ([3], torch.int64)]


def test_every_token_has_its_version(part):
    part.put(numbered(2))
    take(part, "rollout", ["n"], 2).extend(pieces([1, 2], [3]), done=[False, True])
    part.advance(to=3)
    take(part, "rollout", ["n"], 1).extend(pieces([4]), done=False)
    take(part, "rollout", ["n"], 1).extend(pieces([5, 6]), done=True, version=2)
    jagged = part.take("a", ["response"], 2)
    assert (plain(jagged.token_versions("response")), jagged.staleness) == ([[0, 0, 3, 2, 2], [0]], [3, 3])
    assert plain(jagged.token_versions("response") * jagged["response"]) == [[0, 0, 12, 10, 12], [0]]
    padded = take(part, "b", ["response"], 2, pad=True)
    assert plain(padded.token_versions("response")) == [[0, 0, 3, 2, 2], [0, -1, -1, -1, -1]]


def test_a_worker_that_gives_up_loses_only_its_own_piece(part):
    part.put(numbered(1))
    take(part, "rollout", ["n"], 1).extend(pieces([1]), done=False)
    take(part, "rollout", ["n"], 1).release()
    assert plain(take(part, "rollout", [], 1, partial=["response"])["response"]) == [[1]]


def test_extending_one_copy_of_a_repeated_prompt_leaves_the_others(part):
    ids = part.put({"response": tokens([2])}, repeat=2)
    take(part, "rollout", ["response"], 1).extend({"response": tokens([1])}, done=True)
    assert plain(part.get(ids, numpy=True)["response"]) == [[2, 2, 1], [2, 2]]


def test_a_stream_runs_until_every_row_is_done(part):
    ids = part.put(numbered(3, 1))
    part.seal()
    for batch in part.stream("rollout", ["n"], 2, partial=["response"], writes=["response"], numpy=True, timeout=0):
        lengths = np.array([len(row) + 1 for row in batch["response"]])
        batch.extend(pieces(*lengths[:, None]), done=lengths == batch["n"])
    assert plain(part.get(ids, numpy=True)["response"]) == [[1], [1, 2], [1, 2, 3]]


def test_the_quota_is_chosen_once_so_that_all_stages_work_on_the_same_groups(client, name):
    part = client.partition(name, tasks=["rollout", "reward", "update"], quota=2)
    part.put(numbered(4))
    rollout = take(part, "rollout", ["n"], 4)
    rollout.select([2, 3]).commit({"out": [0, 0]})
    assert numbers(drain(part, "reward", ["n", "out"], 1, until="step")) == [[2], [3]]
    rollout.select([0, 1]).commit({"out": [0, 0]})  # older, but too late for this step
    assert numbers(drain(part, "update", ["n", "out"], 3, until="step")) == [[2, 3]]
    assert "quota" in blocked(part, "update", ["n", "out"], 1)
    part.advance()
    assert numbers(drain(part, "update", ["n", "out"], 3, until="step")) == [[0, 1]]


def test_a_dropped_group_gives_its_place_in_the_quota_to_another(client, name):
    part = client.partition(name, tasks=["rollout", "update"], quota=2)
    part.put(numbered(4))
    take(part, "rollout", ["n"], 4).commit()
    take(part, "update", ["n"], 1).drop("bad")
    assert numbers(drain(part, "update", ["n"], 4, until="step")) == [[1, 2]]


def test_a_group_is_replaced_for_a_stage_that_has_left_the_step_only_if_it_comes_back(client, name):
    part = client.partition(name, tasks=["rollout", "ref", "update"], quota=2)
    part.put(numbered(4))
    take(part, "rollout", ["n"], 4).commit()
    for batch in part.stream("ref", ["n"], 1, until="step", numpy=True):
        batch.commit({"ref": [0]})
    take(part, "update", ["ref"], 1).drop("bad")
    assert numbers(drain(part, "update", ["n", "ref"], 4, until="step")) == [[1]]
    assert "`ref` has left this step" in blocked(part, "update", ["ref"], 1)
    assert numbers(drain(part, "ref", ["n"], 4, until="step")) == [[2]]


@pytest.mark.parametrize("how", ["restart", "load"])
def test_a_commit_closes_the_same_cells_after_a_restart_or_load(serve, tmp_path, how):
    service = serve(state_dir=tmp_path / "state")
    with headrace.connect(service.address) as client:
        part = client.partition("train")
        part.put(numbered(1))
        take(part, "rollout", ["n"], 1).extend({"response": tokens([2]), "log_probs": tokens([2])}, done=False)
        if how == "restart":
            service.close()
            serve(state_dir=tmp_path / "state")
        else:
            client.save(tmp_path / "saved")
            client.load(tmp_path / "saved")
        take(part, "rollout", ["n"], 1, partial=["response"], timeout=30).commit()
        assert plain(take(part, "update", ["response", "log_probs"], 1)["log_probs"]) == [[2, 2]]


FINAL = {"A": (2, 11), "B": (3, 4), "C": (1, 2), "D": (4, 3), "E": (9, 2), "F": (3, 1), "G": (5, 1), "H": (2, 12)}


def test_mindspeeds_three_steps(client, name):
    """Two groups of two are trained each step, and a round adds up to four tokens to every unfinished row."""
    part = client.partition(name, group_size=2, tasks=["rollout", "update"], quota=2)

    def add(prompts):
        for prompt in prompts:
            part.put({"final": np.array(FINAL[prompt])}, keys=[f"{prompt}0", f"{prompt}1"], groups=prompt)

    def step(prompts):
        add(prompts)
        rounds = []
        while part.status().complete_groups < 2:
            batch = take(part, "rollout", ["final"], partial=["response"])
            left = batch["final"] - [len(row) for row in batch["response"]]
            batch.extend({"response": tokens(np.minimum(left, 4))}, done=left <= 4)
            rounds.append(" ".join(batch.keys))
        trained = {}
        for batch in part.stream("update", ["response"], groups=1, until="step", numpy=True, timeout=0):
            trained.update(zip(batch.keys, plain(batch.token_versions("response"))))
        part.advance()
        keys = list(part.list())
        kept = dict(zip(keys, map(len, part.get(keys, [], partial=["response"], numpy=True)["response"])))
        return rounds, trained, kept

    add("AB")
    rounds, trained, kept = step("CD")
    assert rounds == ["A0 A1 B0 B1 C0 C1 D0 D1"]
    assert list(trained) == ["B0", "B1", "C0", "C1"]
    assert kept == {"A0": 2, "A1": 4, "D0": 4, "D1": 3}

    rounds, trained, kept = step("EF")
    assert rounds == ["A1 E0 E1 F0 F1"]
    assert list(trained) == ["D0", "D1", "F0", "F1"]
    assert kept == {"A0": 2, "A1": 8, "E0": 4, "E1": 2}

    rounds, trained, kept = step("GH")
    assert rounds == ["A1 E0 G0 G1 H0 H1", "E0 G0 H1"]
    assert trained == {"A0": [0] * 2, "A1": [0] * 4 + [1] * 4 + [2] * 3, "E0": [1] * 4 + [2] * 5, "E1": [1] * 2}
    assert kept == {"G0": 5, "G1": 1, "H0": 2, "H1": 8}
