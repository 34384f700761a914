"""The demo is killed whole at a random moment, and resumed. `RESUME_SEED` replays a run's choices."""

import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest

from tests.recipes.test_demo import ROWS_PER_STEP, demo  # noqa: F401
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EVERY = 4
# The demo, with a log of what its workers do. They are forked, so they inherit the patches.
WITNESS = """
import json, os, signal, sys, zlib
import torch
from headrace import Batch, Client, cli
from headrace.recipes.grpo import stages

log, halt_at = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.argv.pop(1)
backward, extend = stages._backward, Batch.extend

def note(**event):
    os.write(log, json.dumps(event).encode() + b"\\n")

def train(policy, batch, job):
    tokens = [zlib.crc32(each.numpy().tobytes()) for each in batch["response_ids"]]
    rows = [[row, crc] for row, crc, real in zip(batch.rows, tokens, batch.mask) if real]
    size = sum(float(each.detach().double().abs().sum()) for each in policy.parameters())
    note(step=batch.version + 1, rank=job.rank, rows=rows, weights=size)
    backward(policy, batch, job)

def generate(batch, *arguments, done, **options):
    rows = list(batch.rows)
    note(began=rows)
    extend(batch, *arguments, done=done, **options)
    note(finished=[row for row, ended in zip(rows, done) if ended])

def halting(method):
    def call(client, name):
        if halt_at == f"{method.__name__} {name}":
            note(halted=True)
            signal.pause()
        method(client, name)
    return call

stages._backward, Batch.extend = train, generate
Client.mark, Client.unmark = halting(Client.mark), halting(Client.unmark)
cli.main()
"""


class Life:
    """One run of the demo, and its log."""

    def __init__(self, demo, folder, steps, *flags, halt_at=""):  # noqa: F811
        self._demo, self._log = demo, folder / f"log{len(list(folder.glob('log*')))}"
        self._log.touch()
        flags = ["--checkpoint-dir", folder / "run", "--checkpoint-every", EVERY, "--resume", "--json", *flags]
        self.process = demo.start("--steps", steps, *flags, program=["-c", WITNESS, self._log, halt_at])

    def events(self, kind):
        return [event for event in map(json.loads, self._log.read_text().split("\n")[:-1]) if kind in event]

    def rows(self, kind):
        return [row for event in self.events(kind) for row in event[kind]]

    def steps(self):
        """Those of which every rank has its share: by step, the shares in the order of the ranks, and the weights."""
        shares = defaultdict(list)
        for event in sorted(self.events("step"), key=lambda event: (event["step"], event["rank"])):
            shares[event["step"]].append(event)
        found = {step: ([each["rows"] for each in ranks], ranks[0]["weights"]) for step, ranks in shares.items()}
        return {step: each for step, each in found.items() if sum(map(len, each[0])) == ROWS_PER_STEP}

    def wait_until(self, condition):
        eventually(lambda: condition() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.process.stderr.read()

    def kill(self):
        while pids := self._demo.pids():
            for how in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, how)
        self.process.communicate()

    def finish(self):
        out, err = self.process.communicate()
        assert (self.process.returncode, err) == (0, "")
        return json.loads(out.splitlines()[-1])


def check(lives, steps):
    """Returns how many steps were replayed."""
    result, finished, trained, replayed = lives[-1].finish(), set(), {}, 0
    for life in lives:
        assert not finished.intersection(life.rows("began")), "a finished rollout was generated again"
        finished.update(life.rows("finished"))
        for step, (shares, weights) in life.steps().items():
            if step in trained:
                before, weights_before = trained[step]
                assert sorted(chain(*shares)) == sorted(chain(*before)), f"step {step} has other rows"
                assert len(shares) != len(before) or shares == before, f"step {step} has another order"
                assert weights == pytest.approx(weights_before, rel=1e-5), f"step {step} has other weights"
                replayed += 1
            trained[step] = shares, weights
    assert sorted(trained) == list(range(1, steps + 1))
    assert set(Counter(row for shares, _ in trained.values() for share in shares for row, _ in share).values()) == {1}
    assert (result["rows_trained"], len(result["rewards"])) == (steps * ROWS_PER_STEP, steps - result["resumed_after"])
    assert "lost" not in result["rows_dropped"]
    return replayed


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        ([1, 1, 1], []),
        ([2, 2, 3], ["--max-staleness", 2]),
        ([2, 1, 2], ["--partial-rollout", "--filter-groups", "--rollout-workers", 2]),
    ],
    ids=["plain", "off-policy", "partial"],
)
def test_after_kills_at_random_moments_it_trains_on_the_same_rows(demo, tmp_path, ranks, flags):  # noqa: F811
    seed = int(os.environ.get("RESUME_SEED", random.randrange(10**6)))
    print(f"RESUME_SEED={seed}")
    draw, lives, reached = random.Random(seed), [], EVERY
    for dp in ranks[:-1]:
        lives.append(life := Life(demo, tmp_path, 1000, "--dp", dp, *flags))
        # A later life may die while it is still replaying.
        target, pause = reached + draw.randint(-2, 2 * EVERY), draw.uniform(0, 0.3)
        life.wait_until(lambda life=life, target=target: max(life.steps(), default=0) >= target)
        time.sleep(pause)
        life.kill()
        reached = max(reached, *life.steps())
        print(f"killed {pause:.3f} s after step {target} began, with steps {sorted(life.steps())}")
    lives.append(Life(demo, tmp_path, reached + EVERY, "--dp", ranks[-1], *flags))
    print(check(lives, reached + EVERY), "steps were replayed")


@pytest.mark.parametrize(
    ("halt_at", "resumed_after", "dp"),
    [("mark step-0", 0, 1), ("mark step-4", 0, 1), ("mark step-8", 4, 2), ("unmark step-4", 8, 1)],
)
def test_a_kill_in_the_middle_of_a_checkpoint_leaves_model_and_mark_agreed(demo, tmp_path, halt_at, resumed_after, dp):  # noqa: F811
    first = Life(demo, tmp_path, 1000, halt_at=halt_at)
    first.wait_until(lambda: first.events("halted"))
    first.kill()
    second = Life(demo, tmp_path, 10, "--dp", dp)
    assert check([first, second], 10) == max(first.steps(), default=0) - resumed_after
    assert min(second.steps()) == resumed_after + 1
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"rows", "run.json", "step-10.pt"}


def test_a_finished_run_can_be_extended_and_moved_to_ray(demo, tmp_path):  # noqa: F811
    def run(steps, *flags):
        out, err = demo.start("--steps", steps, "--checkpoint-dir", tmp_path, "--json", *flags).communicate()
        assert demo.process.returncode == 0, err
        result = json.loads(out.splitlines()[-1])
        return result["resumed_after"], len(result["rewards"]), result["rows_trained"] // ROWS_PER_STEP

    assert [run(2), run(2, "--resume"), run(4, "--resume", "--ray"), run(5, "--resume")] == [
        (0, 2, 2),
        (2, 0, 2),
        (2, 2, 4),
        (4, 1, 5),
    ]


def test_a_run_that_cannot_resume_says_why(demo, tmp_path):  # noqa: F811
    demo.run("--steps", 2, "--checkpoint-dir", tmp_path)
    for flags, words in [
        ([], "holds a run already"),
        (["--resume", "--seed", 1], "has seed=0, not 1"),
        (["--resume", "--max-staleness", 1], "has max_staleness=0, not 1"),
    ]:
        demo.start("--checkpoint-dir", tmp_path, *flags)
        assert words in demo.error()
    model = tmp_path / "step-2.pt"
    for harm, words in [(lambda path: os.truncate(path, 1000), f"cannot load {model}"), (Path.unlink, "is missing")]:
        harm(model)
        demo.start("--checkpoint-dir", tmp_path, "--resume")
        assert words in demo.error()
