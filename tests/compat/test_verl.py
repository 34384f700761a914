"""The replay buffer's rules, without verl. test_verl_real.py compares it with verl's own."""

import multiprocessing.pool
import runpy
from pathlib import Path

import pytest
import torch

import headrace
from headrace.compat import transfer_queue as tq
from headrace.compat.verl import ReplayBuffer
from headrace.compat.verl._groups import Groups


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "verl_buffer.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "b_0_0 b_1_0 b_2_0 d_0_0 d_1_0 d_2_0 e_0_0 e_1_0 e_2_0",
        "training/off_policy/evicted_samples 1",
        "training/off_policy/evicted_samples_staleness/mean 4.0",
        "training/off_policy/evicted_samples_staleness/max 4.0",
        "training/off_policy/evicted_samples_staleness/min 4.0",
        "training/filter_groups/evicted_samples 1",
        "_dapo_filtered_reward_counts {1.0: 1}",
    ]


@pytest.fixture(scope="module")
def service():
    tq.init()
    yield
    tq.close()


@pytest.fixture
def empty(service):
    tq.init()
    for partition in tq.get_client().get_partition_list():
        tq.get_client().clear_partition(partition)


def add(uid, step=10, status="finished", rewards=(0, 1), partition="train"):
    for session, reward in enumerate(rewards):
        fields = {"rm_scores": torch.tensor([float(reward)]), "extra_fields": {"reward_extra_info": {"acc": 1}}}
        tq.kv_put(f"{uid}_{session}_0", partition, fields, {"session": session})
    tq.kv_put(uid, partition, tag={"is_prompt": True, "status": status, "global_steps": step})


def make(mode="separate_async", strategy="drop", refill=None, timeout=0, **settings):
    return ReplayBuffer(mode, {}, 3, strategy, {"timeout": timeout, **settings}, refill)


def uids(batch):
    return sorted({key.split("_")[0] for key in batch.keys})


def test_the_earliest_groups_go_and_only_their_markers_are_deleted(empty):
    for uid, step in (("a", 10), ("b", 9), ("c", 10), ("d", 8)):
        add(uid, step, rewards=[1])
    batch, metrics = make().sample(10, "train", 3)
    assert (batch.keys, batch.tags, metrics) == (["a_0_0", "b_0_0", "d_0_0"], [{"session": 0}] * 3, {})
    assert sorted(tq.kv_list()["train"]) == ["a_0_0", "b_0_0", "c", "c_0_0", "d_0_0"]


def test_wait_holds_the_batch_for_a_group_at_the_threshold_and_drops_nothing(empty):
    add("ancient", 1)
    add("young", 9, "running")
    add("edge", 8, "running")
    buffer = make(strategy="wait")
    with pytest.raises(headrace.Timeout, match="0 pending, 2 running, 1 finished"):
        buffer.sample(10, "train", 1)
    tq.kv_put("edge", "train", tag={"status": "finished"})
    assert buffer.wait_for_sampleable(10, "train", 1) == ({"ancient", "edge"}, {})


@pytest.mark.parametrize(("metric", "kept"), [("reward", {"mixed", "single"}), ("acc", {"single"})])
def test_a_group_with_several_reasons_is_replaced_once_and_counting_evicts_nothing(empty, metric, kept):
    add("both", 7, rewards=(1, 1, 1))
    add("mixed", 8, rewards=(1, 0, 1))
    add("single", rewards=[1])
    add("failed", status="failure")
    refills = []
    buffer = make(refill=refills.append, filter_groups_metric=metric)
    assert (buffer.get_sampleable_count(10, "train"), len(tq.kv_list()["train"])) == (len(kept), 13)
    usable, metrics = buffer.wait_for_sampleable(10, "train", 1)
    assert (usable, refills, metrics["training/rollout_failure/evicted_samples"]) == (kept, [4 - len(kept)], 1)
    assert {key.split("_")[0] for key in tq.kv_list()["train"]} == kept


def test_validation_groups_are_never_evicted(empty):
    add("a", 1, rewards=(1, 1), partition="val")
    add("b", 1, "failure", partition="val")
    assert uids(make(refill=pytest.fail, filter_groups_metric="reward").sample(10, "val", 2)[0]) == ["a", "b"]


def test_synchronous_filtering_is_read_from_the_trainer_and_discards_the_surplus(empty):
    class Trainer:
        config = {"algorithm": {"filter_groups": {"enable": True, "metric": "reward"}}, "data": {"train_batch_size": 2}}

        def refill(self, count):
            for number in range(count):
                add(f"new{number}")

    add("flat", rewards=(0, 0))
    add("good")
    batch, metrics = make("sync", refill=Trainer().refill).sample(10, "train", 2)
    assert (uids(batch), metrics["training/filter_groups/discarded_surplus_samples"]) == (["good", "new0"], 1)
    assert sorted(tq.kv_list()["train"]) == batch.keys


def test_a_wait_is_woken_and_sees_only_what_changed(empty, monkeypatch):
    keys = [f"old{number}_0_0" for number in range(500)]
    tq.kv_batch_put(keys, "train", tags=[{}] * len(keys))
    add("a", status="running")
    fetch, sizes = Groups._fetch, []

    def counted(groups):
        changes = fetch(groups)
        sizes.append(len(changes.rows))
        if len(sizes) == 1:
            tq.kv_put("a", "train", tag={"status": "finished"})
        return changes

    monkeypatch.setattr(Groups, "_fetch", counted)
    assert uids(make(timeout=30).sample(10, "train", 1)[0]) == ["a"]
    assert sizes == [503, 1]


def test_the_buffer_follows_a_clear_a_load_and_a_long_absence(empty, tmp_path):
    buffer = make()
    add("saved")
    tq.save_checkpoint(tmp_path / "checkpoint")
    assert buffer.wait_for_sampleable(10, "train", 1)[0] == {"saved"}
    tq.get_client().clear_partition("train")
    add("later")
    assert buffer.wait_for_sampleable(10, "train", 1)[0] == {"later"}
    tq.load_checkpoint(tmp_path / "checkpoint")
    assert buffer.wait_for_sampleable(10, "train", 1)[0] == {"saved"}

    tq.kv_clear("saved", "train")
    add("last")
    keys = [f"filler_{number}" for number in range(1000)]
    for _ in range(135):  # more changes than the service remembers
        tq.kv_batch_put(keys, "train", tags=[{"n": 1}] * len(keys))
    assert buffer.wait_for_sampleable(10, "train", 1)[0] == {"last"}


def test_several_readers_never_get_the_same_group(empty):
    def read(_):
        buffer = make(timeout=30)
        return [uid for _ in range(10) for uid in uids(buffer.sample(10, "train", 2)[0])]

    with multiprocessing.pool.ThreadPool(3) as pool:
        shares = pool.map_async(read, range(3), 1)
        for number in range(60):
            add(f"u{number:02}", rewards=[1])
        assert sorted(uid for share in shares.get(60) for uid in share) == [f"u{number:02}" for number in range(60)]


def test_bad_groups_raise_and_are_kept(empty):
    add("bare", status="failure", rewards=())
    with pytest.raises(RuntimeError, match="sync_refill_failed_groups"):
        make("sync").sample(10, "train", 1)
    add("a")
    with pytest.raises(RuntimeError, match=r"lack the metric 'typo', such as \['a'\]"):
        make(refill=pytest.fail, filter_groups_metric="typo").sample(10, "train", 1)
    add("odd", status="paused", rewards=())
    with pytest.raises(ValueError, match="paused"):
        make().sample(10, "train", 1)
    assert len(tq.kv_list()["train"]) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "hope"}, "max_off_policy_strategy"),
        ({"filter_metric": "acc"}, "unknown field"),
        ({"filter_groups_metric": "acc"}, "need a refill_fn"),
        ({"mode": "sync", "refill": print, "filter_groups_metric": "acc"}, "train_batch_size"),
        ({"mode": "sync", "refill": print, "sync_refill_failed_groups": True, "gen_batch_size": 2}, "must be 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(headrace.InvalidArgument, match=message):
        make(**settings)
