import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from headrace.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, shared_service):
    """Runs a command in this process, on the shared service unless it says otherwise."""
    monkeypatch.setenv("HEADRACE_ADDRESS", shared_service.address)

    def run(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["headrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        result = Result(exit.value.code or 0, *capsys.readouterr())
        assert result.code == code, result
        return result

    return run


@pytest.fixture
def start():
    """Starts a command in a process of its own, which is killed when the test ends."""
    started = []

    def run(*arguments, python=(), **popen):
        command = [sys.executable, *python, "-m", "headrace", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        started.append(subprocess.Popen(command, text=True, **{**pipes, **popen}))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def background():
    """For calls that wait. A test ends them itself, or by closing their client."""
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)
