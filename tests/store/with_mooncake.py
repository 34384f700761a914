"""Tests against a real `mooncake_master`, which test_mooncake.py runs in a private network."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
import transfer_queue as tq

import headrace
from headrace.settings import KIB, MIB, MooncakeSettings
from headrace.store.mooncake import Mooncake, _listens, own_master
from tests.faults.support import checked, contents, kill, memory_in_use, rows
from tests.store.test_backends import Contract, lacks, read, write
from tests.support import eventually

SHARED, OWN = "127.0.0.1:20051", "127.0.0.1:20052"


@pytest.fixture(scope="module", autouse=True)
def master():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes and "lo" in dict(socket.if_nameindex()).values(), "run this through test_mooncake.py"
    with own_master(SHARED):
        yield


@pytest.fixture
def join():
    with ExitStack() as stack:

        def one_more(service=1):
            backend = Mooncake(MooncakeSettings(master=SHARED, buffer_bytes=16 * MIB), service, "127.0.0.1", 16 * MIB)
            stack.callback(backend.close)
            return backend

        yield one_more


@pytest.fixture(scope="class")
def backend():
    with closing(Mooncake(MooncakeSettings(master=SHARED), 3, "127.0.0.1", 128 * MIB)) as backend:
        yield backend


class TestMooncake(Contract):
    pass


def test_stores_of_one_service_share_blobs_and_others_do_not(join):
    write(join(), 1, b"bytes")
    assert (read(join(), 1, (1, 3)), lacks(join(service=2), 1)) == ([b"yte"], True)


def test_a_full_mooncake_refuses_and_evicts_nothing(join):
    backend = join()
    for blob in (1, 2, 3):
        write(backend, blob, bytes([blob]) * 4 * MIB)
    for _ in range(50):  # each refusal asks the master to evict
        with pytest.raises(headrace.OutOfSpace, match="segment_bytes"):
            write(backend, 4, bytes(8 * MIB))
    assert lacks(backend, 4)
    assert [read(backend, blob, (MIB, 1)) for blob in (1, 2, 3)] == [[b"\1"], [b"\2"], [b"\3"]]
    backend.delete(1)
    write(backend, 4, b"\4" * 8 * MIB)
    assert read(backend, 4, (7 * MIB, 1)) == [b"\4"]


def test_a_growing_store_adds_segments_until_the_spare_memory_is_lent():
    settings = MooncakeSettings(master=OWN, segment_bytes=16 * MIB, grow=True)
    with own_master(OWN), closing(Mooncake(settings, 1, "127.0.0.1", MIB, spare=50 * MIB)) as backend:
        for blob in range(1, 13):
            write(backend, blob, bytes([blob]) * 4 * MIB)
        with pytest.raises(headrace.OutOfSpace, match="no more memory"):
            write(backend, 13, bytes(4 * MIB))
        assert [read(backend, blob, (MIB, 1)) for blob in range(1, 13)] == [[bytes([blob])] for blob in range(1, 13)]


def test_the_drop_in_holds_what_the_segments_of_six_clients_would():
    """That is six times one segment, and also more than the store's own budget."""
    block = {"master_server_address": OWN, "global_segment_size": 16 * MIB, "local_buffer_size": 32 * MIB}
    backend = {"storage_backend": "MooncakeStore", "MooncakeStore": block, "Headrace": {"capacity_bytes": 16 * MIB}}
    tq.init({"backend": backend})

    def put(number):
        tq.kv_put(str(number), "train", {"x": torch.full((MIB,), float(number))})

    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(put, range(24)))
        for number in range(24):
            assert tq.kv_batch_get([str(number)], "train")["x"][0].unique().tolist() == [number]
    finally:
        tq.close()


def master_of(service):
    [child] = Path(f"/proc/{service.pid}/task/{service.pid}/children").read_text().split()
    return int(child)


@pytest.fixture
def hosts(serve):
    """A ledger that runs the master, and a client of each of two stores."""
    settings = {"mooncake": {"master": OWN, "start_master": True}, "capacity_bytes": 16 * MIB}
    ledger = serve(store=False, **settings)
    stores = [serve(join=ledger.address, **settings) for _ in range(2)]
    with ExitStack() as stack:
        yield ledger, *(stack.enter_context(headrace.connect(ledger.address, store=each.address)) for each in stores)


def test_a_reader_dials_only_its_own_store(hosts):
    _, writer, reader = hosts
    for turn in range(8):  # more than all the segments hold, so freed rows must leave Mooncake
        writer.partition("train", tasks=["update"]).put(rows([turn, 100], 5 * MIB))
        reader.partition("train").put(rows([200], 5 * MIB))
        batch = reader.partition("train").take("update", ["n", "x"], 3, numpy=True)
        assert checked(batch) == [turn, 100, 200]
        batch.commit()
    dialled = [link.address for link in reader._handle.session._links.values() if link._idle]
    assert dialled == [reader._handle.session.options.store]
    eventually(lambda: memory_in_use(reader) == 0)


def test_the_deleted_rows_of_a_put_leave_mooncake(hosts):
    _, writer, reader = hosts
    train, kept = writer.partition("train"), []
    for first in range(0, 1280, 64):  # in all, more than twice what the segments hold
        ids = train.put(rows(range(first, first + 64), 128 * KIB))
        train.delete([each for at, each in enumerate(ids) if at not in (5, 6, 40)])
        train.delete(ids[6:7])
        kept += (first + 5, first + 40)
    assert contents(reader.partition("train")) == kept


def test_without_its_master_writes_fail_clearly_and_rows_stay_readable(hosts):
    ledger, writer, reader = hosts
    writer.partition("train").put(rows([0, 1]))
    os.kill(master_of(ledger), signal.SIGKILL)
    assert contents(reader.partition("train")) == [0, 1]
    with pytest.raises(headrace.Unavailable, match="Mooncake"):
        writer.partition("train").put(rows([2]))
    assert contents(writer.partition("train")) == [0, 1]


@pytest.mark.parametrize("end", [kill, headrace.Service.close])
def test_our_master_ends_with_its_service(serve, end):
    service = serve(mooncake={"master": OWN, "start_master": True}, store=False)
    assert _listens(OWN)
    end(service)
    eventually(lambda: not _listens(OWN))


def test_another_master_is_never_stopped_or_replaced(serve):
    with pytest.raises(headrace.Unavailable, match="in use"):
        serve(mooncake={"master": SHARED, "start_master": True})
    serve(mooncake={"master": SHARED}, capacity_bytes=MIB).close()
    assert _listens(SHARED)


def test_our_master_stays_on_loopback(serve):
    with pytest.raises(headrace.InvalidArgument, match="loopback"):
        serve(mooncake={"master": "0.0.0.0:20053", "start_master": True})


def test_a_missing_master_is_named(serve):
    with pytest.raises(headrace.Unavailable, match=f"cannot reach a Mooncake master at {OWN}"):
        serve(mooncake={"master": OWN})
