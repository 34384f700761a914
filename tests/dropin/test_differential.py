"""The same random calls on several releases of the original, and on the drop-in with that release installed beside it.

Each release goes into a small folder under .envs/, and borrows torch and Ray from the tests' environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ray_support import ROOT, quiet_variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
CALLS = 120
# For each release, how many samplers and seeds to play. The samplers are the same in all, so the older ones need few.
GAMES = {"0.1.6": (1, 3), "0.1.8": (1, 3), "0.1.11": (3, 5)}


def installed(release):
    folder = ROOT / ".envs" / f"transfer-queue-{release}"
    if not (stamp := folder / ".installed").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder]
        subprocess.run([*install, f"TransferQueue=={release}", "pyzmq", "psutil"], check=True)
        stamp.touch()
    return folder


def play(release, output, prefix=()):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        env = {**os.environ, **quiet_variables(home), "TQ_NUM_THREADS": "1", "RAY_ADDRESS": "local"}
        env["PYTHONPATH"] += os.pathsep + str(installed(release))
        player = [sys.executable, Path(__file__).with_name("differential_player.py"), output]
        player += map(str, (*GAMES[release], CALLS))
        done = subprocess.run([*prefix, *player], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(output.read_text())


def agree(theirs, ours):
    """An error of ours may be of more built-in types than theirs, and never of fewer."""
    if not (isinstance(theirs, list) and isinstance(ours, list)):
        return theirs == ours
    if theirs[:1] == ours[:1] == ["'raised'"]:
        return bool(theirs[1]) and set(theirs[1].split()) <= set(ours[1].split())
    return len(theirs) == len(ours) and all(map(agree, theirs, ours))


@pytest.fixture(scope="module", params=GAMES)
def reports(request, tmp_path_factory):
    release, folder = request.param, tmp_path_factory.mktemp("differential")
    theirs = play(release, folder / "theirs.json")
    ours = play(release, folder / "ours.json", [sys.executable, "-m", "headrace", "run"])
    assert (theirs["version"], ours["version"]) == (release, f"{release}+headrace")
    return theirs, ours


def test_every_answer_is_the_same(reports):
    theirs, ours = (report["logs"] for report in reports)
    samplers, seeds = GAMES[reports[0]["version"]]
    assert sum(map(len, theirs.values())) == sum(map(len, ours.values())) == samplers * seeds * 2 * CALLS
    for game, log in theirs.items():
        for number, (expected, got) in enumerate(zip(log, ours[game])):
            assert agree(expected, got), f"{game}, call {number}:\noriginal: {expected}\ndrop-in:  {got}"


def test_the_listed_differences_are_real(reports):
    theirs, ours = (report["differences"] for report in reports)
    assert theirs == dict.fromkeys(ours, False)
    assert ours == dict.fromkeys(theirs, True)
