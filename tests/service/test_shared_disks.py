"""Folders on a file system whose locks are local to each host, or absent.

Here a host is a process with a host name of its own, whose `flock` always succeeds, as it would on NFS with `nolock`.
"""

import json
import os
import signal

import pytest

import headrace
from headrace.settings import KIB, MIB
from tests.faults.support import contents, kill, rows, tree

HOST = """
    import asyncio, errno, fcntl, json, socket, sys
    from headrace import Error
    from headrace.service import owner, process
    from headrace.settings import parse_settings

    def flock(*_):
        if sys.argv[1] == "no-locks":
            raise OSError(errno.ENOSYS, "Function not implemented")

    socket.gethostname, fcntl.flock = lambda: sys.argv[1], flock
    owner.TOUCH_SECONDS, owner.SURE_SECONDS, owner.SILENCE_SECONDS = 0.05, 0.1, float(sys.argv[2])
    try:
        asyncio.run(process.run(parse_settings(json.loads(sys.argv[3])), lambda started: print(started.address)))
    except Error as error:
        print(f"{type(error).__name__}: {error}")
"""
PATIENT, HASTY = 600, 0.3


@pytest.fixture
def serve_on(processes):
    """Returns the process, and its address or its error."""

    def start(host, silence=PATIENT, **settings):
        process = processes.start(HOST, host, silence, json.dumps(settings, default=str))
        return process, process.stdout.readline().strip()

    return start


def put(address, number):
    with headrace.connect(address) as client:
        client.partition("train").put(rows([number]))
        return contents(client.partition("train"))


def test_a_store_leaves_another_hosts_spill_files_alone(serve, serve_on, tmp_path):
    with headrace.connect(serve(capacity_bytes=MIB, spill_dir=tmp_path).address) as client:
        train = client.partition("train")
        for number in range(4):
            train.put(rows([number], 700 * KIB))
        assert put(serve_on("second", spill_dir=tmp_path)[1], 9) == [9]
        assert contents(train) == [0, 1, 2, 3]


def test_a_sweep_of_spill_folders_leaves_a_users_files(serve, tmp_path):
    kill(serve(spill_dir=tmp_path))
    [orphan] = tmp_path.iterdir()
    (tmp_path / "headrace-spill-notes").mkdir()
    kept = [orphan / "notes.txt", tmp_path / "headrace-spill-notes/lock"]
    for file in kept:
        file.write_text("mine")
    serve(spill_dir=tmp_path)
    assert [file.read_text() for file in kept] == ["mine", "mine"]


@pytest.mark.parametrize("role", ["ledger", "store"])
def test_a_state_folder_in_use_on_another_host_is_refused(serve, serve_on, tmp_path, role):
    settings = {"state_dir": tmp_path, **({"join": serve(store=False).address} if role == "store" else {})}
    address = serve_on("first", **settings)[1]
    assert put(settings.get("join", address), 0) == [0]
    names = set(tree(tmp_path))
    second, answer = serve_on("second", **settings, listen="127.0.0.2:0")
    assert answer == f"Unavailable: another service is using the state folder {tmp_path}, on first"
    assert (second.wait(), set(tree(tmp_path)), put(settings.get("join", address), 1)) == (0, names, [0, 1])


@pytest.mark.parametrize(
    ("how", "host", "silence"),
    [(signal.SIGKILL, "first", PATIENT), (signal.SIGTERM, "second", PATIENT), (signal.SIGKILL, "second", HASTY)],
    ids=["a restart does not wait", "nor does a move after a stop", "a move after a kill does"],
)
def test_a_folder_whose_owner_has_gone_can_be_used(serve_on, tmp_path, how, host, silence):
    first, address = serve_on("first", state_dir=tmp_path)
    put(address, 0)
    first.send_signal(how)
    first.wait()
    assert put(serve_on(host, silence, state_dir=tmp_path)[1], 1) == [0, 1]
    assert [path.name.split("-")[1] for path in tmp_path.glob("owner-*")] == [host]


@pytest.mark.slow
def test_stores_that_move_with_their_ledger_have_time_to_wait_too(serve, serve_on, tmp_path):
    """With the real waits, which are longer than this `host_timeout`."""
    settings = {"state_dir": tmp_path / "ledger", "store": False, "host_timeout": 5}
    ledger, address = serve_on("first", **settings)
    store = serve_on("second", join=address, state_dir=tmp_path / "store")[0]
    put(address, 0)
    for process in (ledger, store):
        process.kill()
        process.wait()
    address = serve(**settings).address
    serve(join=address, state_dir=tmp_path / "store")
    assert put(address, 1) == [0, 1]


def test_a_frozen_owner_that_was_replaced_stops_without_writing(serve_on, processes, tmp_path):
    first, address = serve_on("first", state_dir=tmp_path)
    worker = processes.start("import headrace, sys; c = headrace.connect(sys.argv[1]); print(); input()", address)
    worker.stdout.readline()
    put(address, 0)
    first.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, first.pid, os.WSTOPPED)
    worker.kill()  # which the frozen service will want to record as soon as it wakes
    second, address = serve_on("second", HASTY, state_dir=tmp_path, listen="127.0.0.2:0")
    assert put(address, 1) == [0, 1]
    second.kill()
    second.wait()
    journal = (tmp_path / "journal-0").read_bytes()
    first.send_signal(signal.SIGCONT)
    assert (first.wait(30), (tmp_path / "journal-0").read_bytes()) == (1, journal)


@pytest.mark.parametrize("setting", ["state_dir", "spill_dir"])
def test_a_file_system_without_locks_is_named(serve_on, tmp_path, setting):
    answer = serve_on("no-locks", **{setting: tmp_path})[1]
    assert answer.startswith(f"InvalidArgument: cannot use {tmp_path}: its file system has no `flock`")
