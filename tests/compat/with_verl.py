"""Checks that need verl 0.9.1. test_verl_real.py runs each: `headrace run python with_verl.py CHECK`."""

import asyncio
import itertools
import random
import sys
import threading
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transfer_queue as tq
import verl
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.v1 import PPOTrainerSync, replay_buffer
from verl.utils import tensordict_utils, transferqueue_utils
from verl.utils.skip import SkipManager

from headrace.compat.verl import ReplayBuffer
from headrace.compat.verl._groups import Groups

HISTORIES, STEPS = 120, 8


def put_trajectories(uid, partition, sessions):
    """As verl's agent loop does. `sessions` has the rewards of each session's outputs."""
    for session, rewards in enumerate(sessions):
        rows = [
            {
                "responses": torch.arange(2 + session),
                "rm_scores": torch.tensor([0.0] * (1 + session) + [reward]),
                "extra_fields": {"reward_extra_info": {"acc": reward / 10}},
            }
            for reward in rewards
        ]
        keys = [f"{uid}_{session}_{index}" for index in range(len(rows))]
        tags = [{"status": "success", "seq_len": 2 + session} for _ in rows]
        tq.kv_batch_put(keys, partition, tensordict_utils.list_of_dict_to_tensordict(rows), tags)


def mark(uids, partition, step):
    tq.kv_batch_put(uids, partition, tags=[{"is_prompt": True, "status": "pending", "global_steps": step}] * len(uids))


class Rollout:
    """Moves on only when a buffer waits, so two buffers that act alike meet the same history."""

    def __init__(self, seed):
        self.rng, self.step, self.log = random.Random(seed), 0, []
        self.partition, self.in_flight, self.numbers = "train", {}, itertools.count()
        self.failure_rate = self.rng.choice([0, 0.1, 0.4])

    def submit(self, count):
        self.log.append(("submitted", count))
        uids = [f"u{next(self.numbers):05}" for _ in range(count)]
        mark(uids, self.partition, self.step)
        self.in_flight |= {uid: (self.partition, self.rng.choice([0.1, 0.6, 0.6])) for uid in uids}

    def move_on(self):
        rng = self.rng
        self.log.append(("waited",))
        if not self.in_flight:
            return self.submit(1)
        for uid, (partition, speed) in list(self.in_flight.items()):
            tq.kv_put(uid, partition, tag={"status": "running"})
            if rng.random() < speed:
                failed = rng.random() < self.failure_rate
                sessions = range(rng.choice([0, 0, 2] if failed else [1, 2, 3]))
                put_trajectories(uid, partition, [rng.choices([0, 1, 1], k=rng.choice([1, 1, 2])) for _ in sessions])
                tq.kv_put(uid, partition, tag={"status": "failure" if failed else "finished"})
                del self.in_flight[uid]
        return None


def theirs(rollout, common, options):
    class Stepped(replay_buffer.ReplayBuffer if common[0] == "sync" else replay_buffer.ReplayBufferAsync):
        def _wait_for_next_poll(self, partition_id, last_debug_time):
            rollout.move_on()

        def _select_prompt_uids(self, partition_id, sampleable_keys, batch_size):
            # verl breaks ties within a step by the order of a set. This is one such order.
            return super()._select_prompt_uids(partition_id, sorted(sampleable_keys), batch_size)

    return Stepped(*common, {}, refill_fn=rollout.submit, **options)


def ours(rollout, common, options):
    return ReplayBuffer(*common, options, rollout.submit)


def play(seed, build):
    rng, rollout = random.Random(f"settings {seed}"), Rollout(seed)
    mode, size = rng.choice(["sync", "separate_async"]), rng.randint(1, 5)
    refill_failed = rng.random() < 0.5
    options = {
        "filter_groups_metric": rng.choice([None, "reward", "acc"]),
        "sync_refill_failed_groups": refill_failed,
        "train_batch_size": size + 1,
        "gen_batch_size": 1 if refill_failed else rng.choice([1, 2]),
        "max_inflight_gen_batches": rng.choice([1, 2]),
    }
    buffer = build(rollout, (mode, {}, rng.choice([None, 1, 2, 3]), rng.choice(["drop", "wait"])), options)

    def note(what, result, metrics):
        rounded = {name: value if isinstance(value, dict) else round(value, 9) for name, value in metrics.items()}
        rollout.log.append((what, result, rounded))

    def sample(partition, count):
        rollout.partition = partition
        rollout.submit(count)
        if mode != "sync" and rng.random() < 0.5:
            note("count", buffer.get_sampleable_count(rollout.step, partition), {})
            note("usable", *buffer.wait_for_sampleable(rollout.step, partition, rng.randint(1, count)))
        batch, metrics = buffer.sample(rollout.step, partition, count)
        note(f"{partition} batch", (batch.partition_id, batch.keys, batch.tags), metrics)
        if batch.keys:
            tq.kv_clear(batch.keys, partition)

    with mock.patch.object(Groups, "wait_for_change", lambda *_: rollout.move_on()):
        try:
            if mode != "sync":
                rollout.submit(2 * size)
            for rollout.step in range(1, STEPS):
                sample("train", size)
                if rng.random() < 0.2:
                    sample("val", 2)
        except RuntimeError as error:
            assert "trajector" in str(error), error
            rollout.log.append(("no trajectories",))  # verl has discarded the surplus by now, and Headrace has not
        else:
            rollout.log.append(("left", {partition: rows for partition, rows in tq.kv_list().items() if rows}))
    for partition in tq.get_client().get_partition_list():
        tq.get_client().clear_partition(partition)
    return rollout.log


def same_histories():
    seen = Counter()
    for seed in range(HISTORIES):
        expected = play(seed, theirs)
        for position, (wanted, got) in enumerate(itertools.zip_longest(expected, play(seed, ours))):
            assert got == wanted, f"seed {seed}, event {position}:\nverl: {wanted}\nours: {got}"
        seen.update(event[0] for event in expected)
        seen.update(name for event in expected if len(event) == 3 for name in event[2])
    print(dict(seen))
    reasons = [
        "off_policy/evicted",
        "filter_groups/evicted",
        "filter_groups/discarded_surplus",
        "rollout_failure/evicted",
    ]
    for needed in ["val batch", "usable", "no trajectories", *(f"training/{reason}_samples" for reason in reasons)]:
        assert seen[needed] >= 3, f"the histories hardly reach {needed}"


def loaded_by_the_trainer():
    config = OmegaConf.load(Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml")
    config.trainer.v1.sampler.custom_sampler = {"path": "pkg://headrace.compat.verl", "name": "ReplayBuffer"}
    config.algorithm.filter_groups = {"enable": True, "metric": "reward"}
    config.data.train_batch_size = 2

    class Trainer(PPOTrainerSync):
        def __init__(self):  # verl's would ask for models and GPUs
            self.config, self.trainer_mode = config, "sync"

        def _add_prompts_to_generate(self, count):
            for number in range(count):
                finish(f"new{number}", [[0], [1]])

    def finish(uid, sessions):
        mark([uid], "train", 1)
        put_trajectories(uid, "train", sessions)
        tq.kv_put(uid, "train", tag={"status": "finished"})

    buffer, saved = Trainer()._build_replay_buffer(), []
    assert type(buffer) is ReplayBuffer
    finish("flat", [[1], [1]])
    cache = SimpleNamespace(is_enabled=lambda: True, steps=[SkipManager.step], should_save=lambda *_: True)
    cache.prepare_data = lambda batch, **_: saved.append(batch.keys)
    with mock.patch.dict(SkipManager.skip_instances, rollout_tq=cache):
        batch, metrics = buffer.sample(global_steps=1, partition_id="train", batch_size=2)
    assert isinstance(batch, tq.KVBatchMeta)
    assert saved == [batch.keys] == [["new0_0_0", "new0_1_0", "new1_0_0", "new1_1_0"]]
    assert metrics[replay_buffer.DAPO_FILTERED_REWARD_COUNTS_KEY] == {1.0: 1}


def verl_on_the_drop_in():
    """verl's own buffer and bridge, with none of Headrace's buffer."""
    assert tq.kv_put.__module__.startswith("headrace.") and version("tensordict").startswith("0.10.")

    def generate():
        for uid, sessions in (("flat", [[1], [1]]), ("a", [[0], [1, 1]]), ("b", [[1], [0]])):
            put_trajectories(uid, "train", sessions)
            asyncio.run(tq.async_kv_put(key=uid, partition_id="train", tag={"status": "finished"}))

    refills, rollout = [], threading.Thread(target=generate)
    buffer = replay_buffer.ReplayBufferAsync("separate_async", {}, 8, "drop", {}, 0.01, refills.append, "reward")
    mark(["flat", "a", "b"], "train", 1)
    rollout.start()
    batch, metrics = buffer.sample(1, "train", 2)
    rollout.join()
    assert batch.keys == ["a_0_0", "a_1_0", "a_1_1", "b_0_0", "b_1_0"]
    assert (refills, metrics["training/filter_groups/evicted_samples"]) == ([1], 1)

    @transferqueue_utils.tqbridge()
    def log_probs(data):
        for extra, scores in zip(data["extra_fields"], data["rm_scores"].unbind(), strict=True):
            assert extra == {"reward_extra_info": {"acc": float(scores.sum()) / 10}}
        return TensorDict({"log_probs": data["responses"] * data["temperature"]}, batch_size=data.batch_size)

    @transferqueue_utils.tqbridge()
    async def advantages(data):
        assert set(data.keys()) >= {"rm_scores"} and "responses" not in data
        totals = torch.stack([scores.sum() for scores in data["rm_scores"].unbind()])
        return TensorDict({"advantages": totals[:, None]}, batch_size=data.batch_size)

    batch.extra_info["temperature"] = 0.5
    shares = [log_probs(share) for share in batch.chunk(2)]
    assert [key for share in shares for key in share.keys] == batch.keys
    assert all("log_probs" in share.fields for share in shares)
    batch.fields = ["rm_scores"]
    assert asyncio.run(advantages(batch)).tags == batch.tags

    data = tq.kv_batch_get(batch.keys, "train", ["log_probs", "advantages"])
    short, long = [0, 0.5], [0, 0.5, 1]
    assert [row.tolist() for row in data["log_probs"].unbind()] == [short, long, long, short, long]
    assert [float(row) for row in data["advantages"].unbind()] == [0, 1, 1, 1, 0]
    tq.kv_clear(batch.keys, "train")
    assert not tq.kv_list().get("train")


if __name__ == "__main__":
    tq.init()
    try:
        globals()[sys.argv[1]]()
    finally:
        tq.close()
    print(sys.argv[1], "passed")
