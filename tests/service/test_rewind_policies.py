"""A run that is rewound must end as one that was not, under each way to schedule."""

import random
from collections import Counter

import numpy as np
import pytest

import headrace
from headrace import Gate, Order, Ratio

STEPS = 8
GROUPS = 2  # in a step


class Run:
    """One process plays the generator and the trainer. The generator does all that it is allowed between steps."""

    def __init__(self, client, settings, terms, seed):
        self.client, self.terms, self.rng = client, terms, random.Random(seed)
        self.table = client.partition("train", group_size=2, tasks=["rollout", "update"], **settings)
        self.table.put({"length": [self.rng.choice([1, 1, 2, 3]) for _ in range(8 * STEPS)]}, repeat=2)
        self.generated = Counter()

    def generate(self):
        """Long responses take several rounds. Some groups have one reward for all."""
        try:
            batch = self.table.take("rollout", ["length"], 8, min_size=1, partial=["response"], numpy=True, timeout=0)
        except headrace.Timeout:
            return False
        done = [len(so_far) + 1 == length for so_far, length in zip(batch["response"], batch["length"])]
        tags = [{"reward": row % 2 * (row // 2 % 5)} if ends else {} for row, ends in zip(batch.rows, done)]
        self.generated.update(row for row, ends in zip(batch.rows, done) if ends)
        batch.extend({"response": [np.array([row]) for row in batch.rows]}, done=done, tags=tags)
        return True

    def step(self):
        for _ in range(self.rng.randrange(3)):
            self.generate()
        while True:
            try:
                batch = self.table.take("update", ["response"], groups=GROUPS, numpy=True, timeout=0, **self.terms)
                break
            except headrace.Timeout as stuck:
                assert self.generate(), f"{stuck}; {self.table.why('rollout')}"
        seen = batch.rows, [each.tolist() for each in batch.token_versions("response")], batch.staleness
        batch.commit()
        self.table.advance()
        return seen


SCHEDULES = {
    "on-policy": ({"gate": Gate(GROUPS)}, {"max_staleness": 0}),
    "off-policy": ({"gate": Gate(GROUPS, 2)}, {"max_staleness": 2, "on_stale": "wait"}),
    "uniform groups dropped": ({"gate": Gate(GROUPS, 1), "drop_uniform": "reward"}, {}),
    "few running": ({"gate": Gate(GROUPS, 3, max_running=3)}, {"order": Order("random", seed=1)}),
    "quota": ({"quota": GROUPS}, {"until": "step"}),
    "quota and gate": ({"quota": GROUPS, "gate": Gate(GROUPS, 2)}, {"order": Order("highest", "reward")}),
    "free running": ({}, {"order": Order("random", seed=2)}),
}


@pytest.fixture
def client(serve):
    with headrace.connect(serve().address) as client:
        yield client


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_trainer_replays_its_steps_and_goes_on(client, schedule):
    settings, terms = SCHEDULES[schedule]
    run = Run(client, settings, terms, seed=len(schedule))
    earlier = [run.step() for _ in range(2)]
    client.mark("step2")
    seen = [run.step() for _ in range(4)]
    run.generate()
    for steps in (2, 4):  # the first replay crashes too
        client.rewind("step2", ["update"])
        assert run.table.status().version == 2
        assert [run.step() for _ in range(steps)] == seen[:steps]
    later = [run.step() for _ in range(STEPS - 2)]

    trained = Counter(row for rows, _, _ in earlier + seen + later for row in rows)
    assert set(trained.values()) == set(run.generated.values()) == {1}
    assert len(trained) == (STEPS + 4) * GROUPS * 2
    assert set(run.table.status().dropped) <= {"uniform"}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_after_a_full_rewind_the_same_calls_give_the_same_run(client, schedule):
    run = Run(client, *SCHEDULES[schedule], seed=len(schedule))
    for _ in range(2):
        run.step()
    run.generate()
    client.mark("step2")
    luck, seen = run.rng.getstate(), [run.step() for _ in range(4)]
    client.rewind("step2")
    run.rng.setstate(luck)
    assert [run.step() for _ in range(4)] == seen


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_both_tasks_can_go_back(client, schedule):
    run = Run(client, *SCHEDULES[schedule], seed=len(schedule))
    earlier = [run.step() for _ in range(2)]
    client.mark("step2")
    seen = [run.step()[0] for _ in range(3)]
    client.rewind("step2", ["rollout", "update"])
    later = [run.step() for _ in range(STEPS)]
    assert [rows for rows, _, _ in later[:3]] == seen
    assert set(Counter(row for rows, _, _ in earlier + later for row in rows).values()) == {1}


def test_why_says_that_the_generator_waits_for_the_replay(client):
    run = Run(client, *SCHEDULES["off-policy"], seed=0)
    client.mark("start")
    for _ in range(3):
        run.step()
    client.rewind("start", ["update"])
    assert not run.generate()
    assert "`update` has replayed its way from version 0 to 3" in run.table.why("rollout")


def test_a_ratio_does_not_count_replayed_samples_twice(client):
    def sample_all():
        found = []
        with pytest.raises(headrace.Timeout):
            while True:
                batch = buffer.take("update", ["n"], 2, order=Order("priority", "error"), timeout=0)
                found.append((batch["n"], batch.chances))
                batch.commit(tags={"error": 0.5})
        return found

    buffer = client.partition("buffer", uses={"update": None}, keep_rows=4, ratio=Ratio("update", 2, 2, slack=4))
    buffer.put({"n": [0, 1, 2, 3]}, tags=[{"error": error} for error in (1.0, 2.0, 3.0, 4.0)])
    client.mark("m")
    seen = sample_all()
    buffer.put({"n": [4, 5]}, tags={"error": 9.0})  # evicts two rows
    seen += sample_all()
    client.rewind("m", ["update"])
    assert sample_all() == seen and len(seen) > 3
