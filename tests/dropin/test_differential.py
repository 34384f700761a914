"""The same random calls on the original and on the drop-in. TRANSFER_QUEUE_PYTHON names an interpreter that has the
original; without it, one is built under .envs/."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.ray_support import ROOT, quiet_variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SEEDS, CALLS = 5, 120


def original_python():
    if named := os.environ.get("TRANSFER_QUEUE_PYTHON"):
        return named
    folder = ROOT / ".envs" / "transfer-queue"
    python, stamp = folder / "bin" / "python", folder / ".installed"
    if not stamp.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "-q"]
        subprocess.run([*install, f"torch=={version('torch').partition('+')[0]}"], check=True)
        same = [f"{name}=={version(name)}" for name in ("tensordict", "ray")]
        subprocess.run([*install, "TransferQueue==0.1.11", *same], check=True)
        stamp.touch()
    return python


def play(python, output):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        env = {**os.environ, **quiet_variables(home), "TQ_NUM_THREADS": "1", "RAY_ADDRESS": "local"}
        command = [python, Path(__file__).with_name("differential_player.py"), output, str(SEEDS), str(CALLS)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(output.read_text())


def agree(theirs, ours):
    """An error of ours may be of more built-in types than theirs, and never of fewer."""
    if not (isinstance(theirs, list) and isinstance(ours, list)):
        return theirs == ours
    if theirs[:1] == ours[:1] == ["'raised'"]:
        return bool(theirs[1]) and set(theirs[1].split()) <= set(ours[1].split())
    return len(theirs) == len(ours) and all(map(agree, theirs, ours))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    theirs, ours = play(original_python(), folder / "theirs.json"), play(sys.executable, folder / "ours.json")
    assert (theirs["version"], ours["version"]) == ("0.1.11", "0.1.11+headrace")
    return theirs, ours


def test_every_answer_is_the_same(reports):
    theirs, ours = (report["logs"] for report in reports)
    assert sum(map(len, theirs.values())) == sum(map(len, ours.values())) == 3 * SEEDS * 2 * CALLS
    for game, log in theirs.items():
        for number, (expected, got) in enumerate(zip(log, ours[game])):
            assert agree(expected, got), f"{game}, call {number}:\noriginal: {expected}\ndrop-in:  {got}"


def test_the_listed_differences_are_real(reports):
    theirs, ours = (report["differences"] for report in reports)
    assert theirs == dict.fromkeys(ours, False)
    assert ours == dict.fromkeys(theirs, True)
