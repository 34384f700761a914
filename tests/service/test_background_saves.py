"""`save(wait=False)`."""

import asyncio
import errno
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import headrace
from headrace.client import checkpoint
from headrace.settings import MIB
from tests.faults.support import contents, kill, memory_in_use, rows
from tests.support import eventually


@pytest.fixture
def disk(monkeypatch):
    """An event. Until it is set, saves can write nothing."""
    ready, write = threading.Event(), checkpoint._write
    monkeypatch.setattr(checkpoint, "_write", lambda *arguments: ready.wait(30) and write(*arguments))
    yield ready
    ready.set()


@pytest.fixture
def client(serve):
    with headrace.connect(serve().address) as client:
        client.partition("train").put(rows([0, 1], MIB))
        yield client


def saved_in(path):
    with headrace.connect() as other:
        other.load(path)
        return contents(other.partition("train"))


def test_the_moment_is_that_of_the_call_and_its_bytes_are_then_freed(client, disk, tmp_path):
    train, future = client.partition("train"), client.save(tmp_path / "saved", wait=False)
    train.clear()
    train.put(rows([8], MIB))
    assert isinstance(future, Future) and not future.done() and not future.cancel()
    with pytest.raises(headrace.InvalidArgument, match="another save"):
        client.save(tmp_path / "saved", wait=False).result()
    disk.set()
    assert (future.result(), saved_in(tmp_path / "saved")) == (None, [0, 1])
    eventually(lambda: memory_in_use(client) < 2 * MIB)


def test_with_asyncio_the_future_is_awaited(client, disk, tmp_path):
    async def main():
        async with headrace.connect_async(client.address) as own:
            first, second = [await own.save(tmp_path / name, wait=False) for name in "ab"]
            await (await own.partition("train")).clear()
            assert isinstance(first, asyncio.Future) and not first.done() and second.cancel()
            disk.set()
            await first
            with pytest.raises(headrace.InvalidArgument, match="not a checkpoint"):
                await (await own.save(tmp_path, wait=False))

    asyncio.run(main())
    assert saved_in(tmp_path / "a") == saved_in(tmp_path / "b") == [0, 1]


def test_a_full_disk_is_typed_logged_and_leaves_the_old_checkpoint(client, tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    client.save(tmp_path / "saved")
    client.partition("train").put(rows([2]))
    monkeypatch.setattr(os, "fsync", full)
    assert isinstance(client.save(tmp_path / "saved", wait=False).exception(), headrace.OutOfSpace)
    assert "No space left" in caplog.text and saved_in(tmp_path / "saved") == [0, 1]


def test_a_restart_of_the_ledger_fails_the_save_rather_than_move_its_moment(serve, disk, tmp_path):
    service = serve(state_dir=tmp_path / "state")
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        first = train.put(rows([0]))
        future = client.save(tmp_path / "saved", wait=False)
        train.delete(first)
        train.put(rows([1]))
        kill(service)
        serve(state_dir=tmp_path / "state")
        disk.set()
        with pytest.raises(headrace.Unavailable, match="the moment to be saved"):
            future.result()
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_a_restart_of_a_store_is_waited_for_and_the_moment_stays(serve, disk, tmp_path):
    settings = {"join": serve(store=False).address, "state_dir": tmp_path / "store"}
    store = serve(**settings)
    with headrace.connect(settings["join"]) as client:
        train = client.partition("train")
        first = train.put(rows([0]))
        future = client.save(tmp_path / "saved", wait=False)
        train.delete(first)
        train.put(rows([1]))
        kill(store)
        disk.set()
        serve(**settings)
        future.result()
    assert saved_in(tmp_path / "saved") == [0]


def test_close_waits(client, disk, tmp_path):
    future = client.save(tmp_path / "saved", wait=False)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(client.close)
        assert client.partitions() == ["train"] and not closing.done()
        disk.set()
        closing.result()
    assert future.result(0) is None and saved_in(tmp_path / "saved") == [0, 1]


def test_the_interpreter_waits_with_its_private_service(processes, tmp_path):
    source = """
        import sys, threading
        import numpy as np
        import headrace
        from headrace.client import checkpoint
        write = checkpoint._write
        checkpoint._write = lambda *arguments: threading.main_thread().join() or write(*arguments)
        client = headrace.connect()
        client.partition("train").put({"x": np.arange(2**22)[None]})
        client.save(sys.argv[1], wait=False)
        del client
    """
    assert processes.start(source, tmp_path / "saved").wait() == 0
    with headrace.connect() as client:
        client.load(tmp_path / "saved")
        train = client.partition("train")
        assert train.get(list(train.list()), numpy=True)["x"][0, -1] == 2**22 - 1
