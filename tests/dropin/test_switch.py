"""`headrace run`. A stand-in plays the original here; test_switch_uv.py has the real one, with uv and Ray."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import headrace

WHICH = "import transfer_queue; print(transfer_queue.__version__.endswith('+headrace'))"


def switched(*command, **options):
    command = [sys.executable, "-m", "headrace", "run", *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def original(tmp_path, monkeypatch):
    package = tmp_path / "original" / "transfer_queue"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '0.1.11'")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    return package.parent


def test_without_the_switch_the_original_is_left_alone(original):
    assert subprocess.check_output([sys.executable, "-c", WHICH], text=True) == "False\n"


def test_the_drop_in_wins_over_the_front_of_the_path(original):
    source = f"import sys; sys.path.insert(0, {str(original)!r}); {WHICH}"
    assert switched(sys.executable, "-c", source).stdout == "True\n"


def test_a_script_may_replace_pythonpath(original):
    assert switched("sh", "-c", f'PYTHONPATH={original} "$0" -c "$1"', sys.executable, WHICH).stdout == "True\n"


def test_an_environment_without_headrace_gets_it_and_nothing_else(original, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    source = """from importlib.util import find_spec
for name in "headrace", "transfer_queue", "pytest":
    print(find_spec(name) and find_spec(name).origin)"""
    package = Path(headrace.__file__).parent
    ours, drop_in, other = switched(tmp_path / "bare" / "bin" / "python", "-c", source).stdout.splitlines()
    assert (Path(ours).parent, package in Path(drop_in).parents, other) == (package, True, "None")


def test_a_users_sitecustomize_still_runs(original):
    (original / "sitecustomize.py").write_text("print('mine')")
    done = switched(sys.executable, "-c", f"import sitecustomize; print(sitecustomize.__file__); {WHICH}")
    assert done.stdout.splitlines()[-3:] == ["mine", str(original / "sitecustomize.py"), "True"]
    assert done.stderr == ""


def test_the_command_keeps_its_arguments_status_and_signals():
    done = switched("sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "--", "a  b")
    assert (done.returncode, done.stdout) == (7, "--help -- a  b\n")
    assert switched("--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize("command", ["no-such-program", "", "/"])
def test_a_command_that_cannot_run_is_one_line(command):
    done = switched(command)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"cannot run `{command}`" in line


def test_the_start_is_logged_once_with_the_version_and_the_address():
    source = "import transfer_queue as tq; print(tq.init().controller.zmq_info.address); tq.init(); tq.close()"
    done = switched(sys.executable, "-c", source, env={**os.environ, "HEADRACE_TQ_VERSION": "0.1.8"})
    [line] = done.stderr.splitlines()
    assert line.endswith(f"Headrace {headrace.__version__} serves TransferQueue 0.1.8's API at {done.stdout.strip()}")
