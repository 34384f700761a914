"""Workers that die, or are stuck."""

import asyncio
import os
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import headrace
from headrace.protocol import commands, storage
from headrace.protocol.replies import Done, Reserved
from headrace.settings import KIB, MIB
from tests.faults.support import ROOT, Raw, checked, contents, memory_in_use, rows
from tests.support import eventually

# Stops halfway through a copy to or from the store, over shared memory or the socket.
HALFWAY = """
    import socket, sys
    import headrace
    from headrace.client import copying
    from tests.faults.support import rows

    def stop(*_):
        print("halfway")
        sys.stdin.read()

    def send_half(sock, buffers, *more):
        if sum(map(len, buffers)) > 2**20:
            sock.setblocking(True)
            sock.sendall(b"".join(buffers)[: 2**20])
            stop()
        return sendmsg(sock, buffers, *more)

    def receive_half(sock, views):
        return stop() if sum(map(len, views)) > 2**20 else recvmsg_into(sock, views)

    sendmsg, recvmsg_into = socket.socket.sendmsg, socket.socket.recvmsg_into
    socket.socket.sendmsg, socket.socket.recvmsg_into, copying.copy = send_half, receive_half, stop
    address, transport, action = sys.argv[1:]
    train = headrace.connect(address, transport=transport).partition("train")
    if action == "put":
        train.put(rows([0, 1], 2**21), keys=["a", "b"])
    else:
        stop(train.take("reward", ["x"], 2, numpy=True, zero_copy=action == "map"))
"""


@pytest.fixture
def own(serve):
    """A client of a service that holds nothing else."""
    with headrace.connect(serve().address) as client:
        yield client


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_producer_killed_in_mid_put_leaves_nothing(own, processes, transport):
    producer = processes.start(HALFWAY, own.address, transport, "put", cwd=ROOT)
    assert producer.stdout.readline() == "halfway\n"
    eventually(lambda: memory_in_use(own) >= 4 * MIB)
    producer.kill()
    eventually(lambda: memory_in_use(own) == 0)
    own.partition("train").put(rows([5, 6]), keys=["a", "b"])
    assert contents(own.partition("train")) == [5, 6]


@pytest.mark.parametrize(("transport", "action"), [("auto", "copy"), ("auto", "map"), ("tcp", "copy")])
def test_a_reader_killed_in_mid_read_pins_nothing(own, processes, transport, action):
    train = own.partition("train")
    train.put(rows([0, 1], 16 * MIB))  # more than a socket's buffers hold
    reader = processes.start(HALFWAY, own.address, transport, action, cwd=ROOT)
    assert reader.stdout.readline() == "halfway\n"
    train.clear()
    assert memory_in_use(own) >= 32 * MIB
    reader.kill()
    eventually(lambda: memory_in_use(own) == 0)


def test_a_writer_whose_session_ends_keeps_its_pages_until_it_hangs_up(serve):
    """Another thread may close the client in mid-copy, and the rest of the copy must not land in others' rows."""
    service = serve()
    with Raw(service, True) as anchor, Raw(service, True) as writer, headrace.connect(service.address) as client:
        anchor.hello("anchor", 7)
        writer.hello("caller", 7)
        assert isinstance(writer.ask(storage.Reserve(blob=1, nbytes=MIB)), Reserved)
        assert anchor.ask(commands.Goodbye()) == Done()
        assert memory_in_use(client) == MIB
        writer.send(commands.Partitions())
        writer.wait_until_closed()
        assert memory_in_use(client) == 0


def test_a_deadline_takes_rows_from_a_stuck_worker(client, name):
    train = client.partition(name)
    train.put(rows([0, 1]))
    stuck = train.take("reward", ["n"], 2, lease_timeout=0.05, numpy=True)
    with headrace.connect(client.address) as other:
        other.partition(name).take("reward", ["n"], 2, timeout=30, numpy=True).commit({"reward": np.array([1, 2])})
    with pytest.raises(headrace.LeaseLost):
        stuck.commit({"reward": np.array([8, 9])})
    assert train.get([*train.list()], ["reward"], numpy=True)["reward"].tolist() == [1, 2]


def test_a_row_that_kills_its_workers_is_set_aside(client, name, processes):
    source = """
        import os, signal, sys
        import headrace
        for batch in headrace.connect(sys.argv[1]).partition(sys.argv[2]).stream("reward", ["n"], 1, numpy=True):
            if batch["n"][0] == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    train = client.partition(name, tasks=["reward"], max_tries=2)
    ids = train.put(rows([0, 1, 2]))
    train.seal()
    assert [processes.start(source, client.address, name).wait() for _ in range(3)] == [-9, -9, 0]
    status = train.status()
    assert (status.set_aside, status.tasks["reward"].finished) == ([ids[1]], 2)
    assert checked(train.get(status.set_aside, numpy=True)) == [1]
    train.reset(rows=status.set_aside)
    assert train.take("reward", ["n"], 1, numpy=True, timeout=30).rows == [ids[1]]


@contextmanager
def paused(service):
    os.kill(service.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(service.pid, signal.SIGCONT)


def test_more_takes_than_a_socket_holds_can_be_cancelled_at_once(serve):
    service, count = serve(), 400

    async def cancel(train):
        async with headrace.connect_async(service.address) as other:
            waiting = await other.partition("train")
            takes = [asyncio.ensure_future(waiting.take("reward", ["n"], 1, numpy=True)) for _ in range(count)]
            while getattr(train.status().tasks.get("reward"), "waiters", 0) < count:
                await asyncio.sleep(0.01)
            train.put({"n": np.arange(count)})
            assert train.status().tasks["reward"].leased == count
            with paused(service):
                for take in takes:
                    take.cancel()
                await asyncio.wait(takes)
            eventually(lambda: not train.status().tasks["reward"].leased)

    with headrace.connect(service.address) as client:
        asyncio.run(cancel(client.partition("train")))


def test_more_views_than_a_socket_holds_can_be_freed_at_once(serve):
    service = serve()
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        ids = train.put(rows([0], 128 * KIB))
        views = [train.get(ids, numpy=True, zero_copy=True) for _ in range(1000)]
        train.clear()
        with paused(service):
            views.clear()
        eventually(lambda: not memory_in_use(client))


def test_a_forked_child_keeps_the_view_that_its_parent_lets_go(serve, processes):
    source = """
        import os, sys, numpy as np, headrace
        train = headrace.connect(sys.argv[1]).partition("train")
        ids = train.put({"x": np.ones((1, 2**17))})
        view = train.get(ids, numpy=True, zero_copy=True)["x"]
        reused, say_reused = os.pipe()
        if not (child := os.fork()):
            os.read(reused, 1)
            print(np.unique(view).tolist())
            os._exit(0)
        del view
        train.delete(ids)
        for _ in range(3):
            train.delete(train.put({"x": np.zeros((1, 2**17))}))
        os.write(say_reused, b"!")
        os.waitpid(child, 0)
        input()
    """
    service = serve()
    assert processes.start(source, service.address).stdout.readline() == "[1.0]\n"
    with headrace.connect(service.address) as client:
        eventually(lambda: not memory_in_use(client))
