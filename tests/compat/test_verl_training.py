"""Unedited verl trains a tiny model through Headrace, with the original TransferQueue installed beside it.

Starting verl takes most of a run's time, so each run covers several features.
"""

import os
import signal
from collections import Counter

import pytest

from headrace.compat import transfer_queue as tq
from tests.compat.verl_runs import processes_with, started, train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROWS_PER_STEP = 8 + 8 * 4  # prompts and responses
OUR_BUFFER = [
    "trainer.v1.sampler.custom_sampler.path=pkg://headrace.compat.verl",
    "trainer.v1.sampler.custom_sampler.name=ReplayBuffer",
]
# Three batches wait for a slow server, so some responses are half written whenever the trainer has its batch.
ASYNCHRONOUS = [
    "trainer.v1.trainer_mode=colocate_async",
    "trainer.v1.colocate_async.num_warmup_batches=2",
    "actor_rollout_ref.rollout.max_num_seqs=8",
    "actor_rollout_ref.rollout.engine_kwargs.cpu.seconds_per_token=0.1",
]
STEP, SPANS = "training/global_step", "training/off_policy/trajectory_spans/max"


def state_dir(run_folder):
    return f"+transfer_queue.backend.Headrace.state_dir={run_folder / 'state'}"


def kill_the_ledger(run, after_steps):
    def ledgers():
        return processes_with("fd/*", run.folder / "state" / "ledger")

    run.wait_until(lambda: len(run.steps) >= after_steps)
    [old] = ledgers()
    os.kill(old, signal.SIGKILL)
    steps_so_far = len(run.steps)
    run.wait_until(lambda: ledgers() - {old})
    run.wait_until(lambda: len(run.steps) > steps_so_far + 1)  # one whole step on the new ledger


def assert_no_response_was_lost(run):
    """verl goes on when a rollout fails: it evicts the group, or pads the batch."""
    assert "Error in _run_prompt" not in run.log
    assert run.metric("training/rollout_failure/evicted_samples") == []
    for step in run.steps:
        tokens_per_row = step["prompt_length/mean"] + step["response_length/mean"]
        assert step["perf/total_num_tokens"] == pytest.approx(32 * tokens_per_row, abs=0.01)


def prompts_in(checkpoint):
    """How many prompts have each status."""
    tq.init()
    try:
        tq.load_checkpoint(checkpoint / "transfer_queue")
        return Counter(tag["status"] for tag in tq.kv_list("train")["train"].values() if tag.get("is_prompt"))
    finally:
        tq.close()


def test_synchronous_training_with_a_reference_model_learns(tmp_path):
    run = train(tmp_path, "--expect-rise=0.3", "actor_rollout_ref.actor.use_kl_loss=True", "trainer.test_freq=12")
    assert "The reward rose" in run.output
    assert run.witness == {"buffer": "verl.ReplayBuffer", "ranks": 1}
    assert run.metric(STEP) == list(range(1, 13))
    assert run.rows >= 11 * ROWS_PER_STEP
    assert set(run.metric(SPANS)) == {1}
    assert_no_response_was_lost(run)

    # The policy starts as the reference model, and then moves away from it.
    divergence = run.metric("actor/kl_loss")
    assert divergence[0] < 0.001 and divergence[-1] > 0.1
    [validation] = run.metric("val-core/sevens/acc/mean@1")
    assert validation > 0.5


def test_two_ranks_with_dapos_filter_on_our_buffer(tmp_path):
    # With two responses to a prompt, about half of the groups have equal rewards.
    dapo = ["++algorithm.filter_groups={enable:true,metric:reward}", "actor_rollout_ref.rollout.n=2"]
    two_ranks = ["trainer.n_gpus_per_node=2", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8"]
    two_ranks += ["actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8"]
    run = train(tmp_path, *OUR_BUFFER, *dapo, *two_ranks, "trainer.total_training_steps=4")
    assert run.witness == {"buffer": "headrace.ReplayBuffer", "ranks": 2}
    assert run.metric(STEP) == [1, 2, 3, 4]
    assert sum(run.metric("training/filter_groups/evicted_samples")) > 0
    for step in run.steps:
        assert step["global_seqlen/balanced_min"] + step["global_seqlen/balanced_max"] == step["perf/total_num_tokens"]
        assert step["actor/grad_norm"] > 0


@pytest.fixture(scope="module")
def asynchronous_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asynchronous")
    return train(folder, *ASYNCHRONOUS, "trainer.total_training_steps=6", "trainer.save_freq=1")


def test_asynchronous_training_continues_responses_under_new_weights(asynchronous_run):
    run = asynchronous_run
    assert run.witness["buffer"] == "verl.ReplayBufferAsync"
    assert run.metric(STEP) == [1, 2, 3, 4, 5, 6]
    assert max(run.metric(SPANS)) > 1
    assert max(run.metric("response_length/max")) == 8  # the parts of a response share one budget
    assert_no_response_was_lost(run)


def test_our_buffer_resumes_from_a_checkpoint_and_outlives_the_ledger(asynchronous_run, tmp_path):
    checkpoints = {step: asynchronous_run.folder / "checkpoints" / f"global_step_{step}" for step in range(1, 7)}
    statuses = {step: prompts_in(checkpoint) for step, checkpoint in checkpoints.items()}
    # A checkpoint that has both finished groups and prompts that verl must issue again.
    saved = max(step for step, prompts in statuses.items() if 0 < prompts["finished"] < prompts.total())
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoints[saved]}"]
    settings = [*ASYNCHRONOUS, *OUR_BUFFER, *resume, state_dir(tmp_path), f"trainer.total_training_steps={saved + 7}"]
    with started(tmp_path, *settings) as run:
        kill_the_ledger(run, after_steps=2)
        run.finish()

    prompts = statuses[saved]
    assert run.witness["buffer"] == "headrace.ReplayBuffer"
    assert run.metric(STEP) == list(range(saved + 1, saved + 8))
    assert f"Restored {prompts.total()} training prompt groups" in run.log
    assert f"Re-issued {prompts.total() - prompts['finished']} in-flight prompts" in run.log
    # This run never had older weights, so such a response can only have come from the checkpoint.
    assert run.steps[0]["training/off_policy/trajectory_staleness/max"] >= 1
    assert max(run.metric(SPANS)[1:]) > 1
    assert_no_response_was_lost(run)


def test_verls_buffer_outlives_the_ledger(tmp_path):
    # With a learning rate of 0, this run also shows that the example notices when a model does not learn.
    settings = ["trainer.total_training_steps=6", "actor_rollout_ref.actor.optim.lr=0", "--expect-rise=0.3"]
    with started(tmp_path, state_dir(tmp_path), *settings) as run:
        kill_the_ledger(run, after_steps=2)
        run.finish(status=1)
    assert "The reward did not rise" in run.output
    assert run.witness["buffer"] == "verl.ReplayBuffer"
    assert run.metric(STEP) == [1, 2, 3, 4, 5, 6]
    assert run.rows >= 5 * ROWS_PER_STEP
    assert_no_response_was_lost(run)


def test_ctrl_c_ends_all_that_the_example_started(tmp_path):
    with started(tmp_path) as run:
        run.wait_until(lambda: "serves TransferQueue" in run.output)
        assert len(processes_with("cwd", tmp_path)) > 5  # verl, Ray and the service
        run.process.send_signal(signal.SIGINT)
        run.finish(status=130)
    assert "Traceback" not in run.output
