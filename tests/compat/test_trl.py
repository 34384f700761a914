"""examples/trl_off_policy, with TRL's own GRPOTrainer."""

import re
import subprocess

import pytest

from tests.environments import ROOT, python_of, variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_trl_learns_one_step_off_policy_and_ends_cleanly():
    command = [python_of("trl"), "-m", "examples.trl_off_policy.train", "--steps", "20"]
    result = subprocess.run(command, cwd=ROOT, env=variables(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    steps = re.findall(r"step +(\d+): reward ([\d.]+), staleness (\d+)", result.stdout)
    numbers, rewards, staleness = ([float(value) for value in column] for column in zip(*steps))
    assert numbers == list(range(1, 21))
    assert max(rewards[:3]) < 0.2 and min(rewards[-3:]) > 0.6
    assert staleness[0] == 0 and max(staleness) == 1
    assert "Rows: 640 trained on, 0 left, 0 leased." in result.stdout
    assert "The generator exited with status 0." in result.stdout
