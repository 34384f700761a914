"""Workers that die, or are stuck."""

import numpy as np
import pytest

import headrace
from headrace.protocol import commands, storage
from headrace.protocol.replies import Done, Reserved
from headrace.settings import MIB
from tests.faults.support import ROOT, Raw, checked, contents, memory_in_use, rows
from tests.support import eventually

# Stops halfway through a copy to or from the store, over shared memory or the socket.
HALFWAY = """
    import socket, sys
    import headrace
    from headrace.client import memory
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
    socket.socket.sendmsg, socket.socket.recvmsg_into, memory.copy = send_half, receive_half, stop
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
