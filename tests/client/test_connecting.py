"""Finding a service, proving who you are, and what a service leaves behind."""

import os
import signal
from pathlib import Path

import pytest

import headrace
from tests.client.helpers import await_waiters, numbered
from tests.support import eventually


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_the_address_given_beats_the_environment(shared_service, serve, monkeypatch):
    other = serve()
    monkeypatch.setenv("HEADRACE_ADDRESS", other.address)
    with headrace.connect() as ambient, headrace.connect(shared_service.address) as explicit:
        assert (ambient.address, explicit.address) == (other.address, shared_service.address)


def test_a_service_listens_on_loopback_and_shows_no_secret(shared_service, client, part):
    assert shared_service.address.startswith("127.0.0.1:")
    shown = [repr(shared_service), repr(client), repr(part), Path(f"/proc/{shared_service.pid}/cmdline").read_text()]
    assert not any(shared_service.secret in text for text in shown)


def test_the_service_never_imports_torch(shared_service, part):
    part.get(part.put({"n": [object()]}), numpy=True)
    assert "libtorch" not in Path(f"/proc/{shared_service.pid}/maps").read_text()


def test_a_wrong_secret_is_refused_and_the_right_one_accepted(shared_service, monkeypatch):
    monkeypatch.setenv("HEADRACE_SECRET", "wrong")
    with pytest.raises(headrace.AuthenticationError):
        headrace.connect(shared_service.address, transport="tcp")
    with headrace.connect(shared_service.address, transport="tcp", secret=shared_service.secret) as client:
        assert client.status().clients >= 1


@pytest.mark.parametrize("address", ["", "localhost", "127.0.0.1:port", 5000])
def test_a_malformed_address(address):
    with pytest.raises(headrace.InvalidArgument, match="HOST:PORT"):
        headrace.connect(address)


@pytest.mark.parametrize("settings", [{"capacity": 1}, {"capacity_bytes": -1}, {"listen": "nowhere"}], ids=str)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(headrace.InvalidArgument, match=r"capacity|nowhere"):
        headrace.serve(**settings)


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_waits_end_with_the_service(serve, background, ending):
    service = serve()
    with headrace.connect(service.address) as client:
        part = client.partition("train")
        waiting = background(part.take, "work", ["n"], 1)
        await_waiters(part, "work")
        service.close() if ending == "close" else os.kill(service.pid, signal.SIGKILL)
        for call in (waiting.result, lambda: part.put(numbered(1))):
            with pytest.raises(headrace.Unavailable, match=service.address):
                call()
    eventually(lambda: not running(service.pid))


@pytest.mark.parametrize("ending", ["client.close()", "del client, part", "sys.exit()", "os.kill(os.getpid(), 9)"])
def test_a_private_service_ends_with_its_owner_and_leaves_nothing(processes, tmp_path, ending):
    folders = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], str(tmp_path))
    owner = processes.start(
        f"""
        import os, sys, numpy as np, headrace
        client = headrace.connect()
        part = client.partition("train")
        part.put({{"x": np.ones((4, 2**16))}})
        print(open(f"/proc/self/task/{{os.getpid()}}/children").read())
        input()
        {ending}
        input()
        """,
        cwd=tmp_path,
        env={**os.environ, **folders},
    )
    [service] = owner.stdout.readline().split()
    shared = [line for line in Path(f"/proc/{service}/maps").read_text().splitlines() if line.split()[1] == "rw-s"]
    assert shared
    assert all(line.endswith("(deleted)") for line in shared)  # nameless, so the kernel frees it
    print(file=owner.stdin, flush=True)
    eventually(lambda: not running(service))
    assert list(tmp_path.rglob("*")) == []


def test_clients_leak_no_descriptors(shared_service, part):
    def visit():
        with headrace.connect(shared_service.address) as client:
            theirs = client.partition(part.name)
            theirs.get(theirs.put({"x": [bytes(2**20)]}), numpy=True, zero_copy=True)
            theirs.clear()

    visit()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        visit()
    assert len(os.listdir("/proc/self/fd")) <= before
