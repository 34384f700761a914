import inspect
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.cli.serve import parse_size, serve
from headrace.settings import Settings


def test_every_setting_has_a_flag():
    spelt = {"secret": "secret_file", "store": "no_store"}
    settings = {spelt.get(name, name) for name in Settings.__struct_fields__} - {"node"}  # which only Ray sets
    assert settings <= set(inspect.signature(serve).parameters)


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 * 2**30), ("8g", 8 * 2**30), ("1.5 MiB", 3 * 2**19), ("500MB", 5 * 10**8), ("4096", 4096), ("7B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--capacity", "lots"], 2, "not a size"),
        (["--capacity", "-1GiB"], 2, "not a size"),
        (["--capacity", "2GiB", "--ceiling", "1GiB"], 1, "below capacity_bytes"),
        (["--listen", "7000"], 1, "expected HOST:PORT"),
        (["--fsync"], 1, "state_dir"),
        (["--history-bytes", "1GiB"], 1, "needs a spill_dir or a state_dir"),
        (["--history", "1GiB", "--join", "127.0.0.1:1"], 1, "the service that a store joins"),
        (["--sampler", "nameless"], 1, "NAME=MODULE:CLASS"),
        (["--secret", "hunter2"], 2, "No such option"),
    ],
)
def test_bad_flags(cli, arguments, code, message):
    err = cli("serve", *arguments, code=code).err
    assert message in err and "hunter2" not in err


@pytest.mark.parametrize("disk", ["--spill-dir", "--state-dir"])
def test_the_ledgers_history_holds_for_a_store_that_joins(start, tmp_path, disk):
    address = start("serve", "--no-store", "--history-bytes", "1MiB").stdout.readline().strip()
    start("serve", "--join", address, disk, tmp_path).stdout.readline()
    with headrace.connect(address) as client:
        train = client.partition("train")
        train.delete(rows := train.put({"x": np.arange(3)}))
        assert (train.count(), train.get(rows, numpy=True, history=True)["x"].tolist()) == (0, [0, 1, 2])


def test_a_ledger_and_a_store_that_joins(start, tmp_path):
    secret = "correct-horse"
    (tmp_path / "secret").write_text(secret + "\n")
    ledger = start("serve", "--no-store", "--metrics-port", 0, "--secret-file", tmp_path / "secret")
    address = ledger.stdout.readline().strip()
    store = start("serve", "--join", address, "--capacity", "8MiB", env={**os.environ, "HEADRACE_SECRET": secret})
    joined = store.stdout.readline().strip()
    with headrace.connect(address, secret=secret, transport="tcp") as client:
        assert [(each.address, each.capacity_bytes) for each in client.status().stores] == [(joined, 8 * 2**20)]
        train = client.partition("train")
        assert train.get(train.put({"x": np.arange(3)}), numpy=True)["x"].tolist() == [0, 1, 2]
    logs = []
    for process, number in ((store, signal.SIGINT), (ledger, signal.SIGTERM)):
        process.send_signal(number)
        logs += process.communicate()
        assert process.returncode == 0
    assert "/metrics" in logs[-1] and secret not in "".join(logs) and "Traceback" not in "".join(logs)


def test_a_port_in_use_is_one_line(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = start("serve", "--metrics-port", taken.getsockname()[1])
        out, err = process.communicate()
    [line] = err.splitlines()
    assert (process.returncode, out) == (1, "") and "cannot serve metrics" in line


@pytest.mark.slow
def test_a_sampler_is_imported_only_by_its_own_process(start, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\n"
        "pathlib.Path(f'imported-by-{os.getpid()}').touch()\n"
        "class Newest:\n"
        "    def sample(self, candidates, batch_size):\n"
        "        return candidates.rows[-batch_size:]\n"
    )
    service = start("serve", "--sampler", "newest=mine:Newest", cwd=tmp_path)
    missing = start("serve", "--sampler", "newest=absent:Newest", cwd=tmp_path)
    with headrace.connect(service.stdout.readline().strip()) as client:
        train = client.partition("train")
        rows = train.put({"x": np.arange(3)})
        assert list(train.take("update", "x", 1, sampler="newest", numpy=True).rows) == rows[-1:]
    [importer] = tmp_path.glob("imported-by-*")
    assert importer != Path(tmp_path, f"imported-by-{service.pid}")
    out, err = missing.communicate()
    assert (missing.returncode, out) == (1, "") and "No module named 'absent'" in err
