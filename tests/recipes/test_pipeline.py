"""The workers are forked, so they inherit what a test patches."""

import multiprocessing
import os
import signal

import pytest
import torch

import headrace
from headrace.client.timeline import spans
from headrace.recipes.grpo import driver, plot, stages
from headrace.recipes.grpo.counting import Counting
from headrace.recipes.grpo.plan import Partitions, Plan
from headrace.recipes.grpo.settings import Settings
from headrace.recipes.grpo.weights import Follower, publish
from tests.ray_support import ray_node, ray_nodes  # noqa: F401

SMALL = Settings(steps=3, prompts_per_step=2, group_size=2, max_response_tokens=2)


def failure(plan):
    before = set(multiprocessing.active_children())
    with pytest.raises(headrace.Error) as caught, driver.start(SMALL, plan) as run:
        list(run.steps)
    assert set(multiprocessing.active_children()) <= before
    return str(caught.value)


def test_a_stage_that_raises_ends_the_run(monkeypatch):
    monkeypatch.setattr(Counting, "rewards", lambda *_: 1 / 0)
    message = failure(Plan())
    assert message.startswith("reward worker 0 failed at test_pipeline.py:")
    assert message.endswith("ZeroDivisionError: division by zero")


def test_a_dead_rank_is_named_rather_than_the_rank_that_missed_it(monkeypatch):
    backward = stages._backward

    def die(policy, batch, job):
        return os.kill(os.getpid(), signal.SIGKILL) if job.rank else backward(policy, batch, job)

    monkeypatch.setattr(stages, "_backward", die)
    message = failure(Plan(dp=2))
    assert message.startswith("update worker 1 (pid ") and message.endswith("was killed by signal 9")


def test_a_filter_that_drops_everything_ends_the_run(monkeypatch):
    monkeypatch.setattr(Counting, "rewards", lambda _, prompts, responses: torch.ones(len(prompts)))
    monkeypatch.setattr(stages, "MAX_PUTS_PER_STEP", 10)
    assert "step 1 cannot be filled" in failure(Plan(filter_groups=True))


def test_a_run_of_one_step_can_be_plotted(tmp_path):
    with driver.start(Settings(steps=1), Plan()) as run:
        [step] = run.steps
        plot.save(tmp_path / "run.svg", [step.reward], plot.history(run.client))
    assert all(f"<!-- {task} -->" in (tmp_path / "run.svg").read_text() for task in step.busy)


def test_followers_get_the_newest_weights_and_old_ones_are_freed(serve):
    with headrace.connect(serve().address) as client:
        weights = Partitions.create(client, SMALL, Plan()).weights
        policy, follower, sizes = Counting(SMALL).policy(), Follower(weights, Counting(SMALL).policy()), set()
        for version in (1, 2, 3):
            for values in policy.parameters():
                values.data += 1
            publish(weights, policy, version)
            sizes.add(client.status().stores[0].stored_bytes)
        follower.catch_up(2)
    assert (follower.version, len(sizes)) == (3, 1)
    assert all(map(torch.equal, policy.parameters(), follower.policy.parameters()))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("ray_nodes")
def test_on_two_ray_nodes_it_trains_until_an_actor_dies():
    with driver.start(Settings(steps=100_000), Plan(), ray=True) as run:
        assert [next(run.steps).number for _ in range(3)] == [1, 2, 3]
        assert len(run.client.status().stores) == 2
        [worker] = {span.worker for span in spans(plot.history(run.client)) if span.task == "reward"}
        os.kill(int(worker.split()[-1]), signal.SIGKILL)
        with pytest.raises(headrace.Error, match="reward worker 0 died"):
            list(run.steps)
