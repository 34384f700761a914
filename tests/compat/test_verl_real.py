"""Runs with_verl.py beside verl itself, in the interpreter that VERL_PYTHON names or else in .envs/verl."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What verl's trainer imports. Its own list would also bring experiment trackers and Ray's dashboard.
PACKAGES = [
    "tensordict==0.10.0", "transformers>=5.5.3,<5.11", "accelerate", "aiohttp", "cachetools", "codetiming", "datasets",
    "dill", "fastapi", "hydra-core", "pandas", "peft", "pillow", "pyarrow", "ray", "torchdata", "uvicorn",
]  # fmt: skip

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def python():
    if given := os.environ.get("VERL_PYTHON"):
        return given
    folder = ROOT / ".envs" / "verl"
    [torch] = [line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch==")]
    steps = [[torch], ["-e", str(ROOT), "-e", str(ROOT / "dropin"), *PACKAGES], ["--no-deps", "verl==0.9.1"]]
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != str(steps):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for step in steps:
            subprocess.run([folder / "bin" / "pip", "install", "-q", *step], check=True)
        stamp.write_text(str(steps))
    return folder / "bin" / "python"


@pytest.mark.parametrize("check", ["same_histories", "loaded_by_the_trainer", "verl_on_the_drop_in"])
def test_with_verl(python, check):
    script = Path(__file__).with_name("with_verl.py")
    result = subprocess.run([python, script, check], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{check} passed" in result.stdout
