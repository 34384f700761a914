"""Runs with_verl.py beside verl itself. test_verl_training.py runs whole trainings."""

import subprocess
from pathlib import Path

import pytest

from tests.environments import python_of, variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("check", ["same_histories", "loaded_by_the_trainer", "verl_on_the_drop_in"])
def test_with_verl(check):
    python, script = python_of("verl"), Path(__file__).with_name("with_verl.py")
    command = [python, "-m", "headrace", "run", python, script, check]
    result = subprocess.run(command, env=variables(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{check} passed" in result.stdout
