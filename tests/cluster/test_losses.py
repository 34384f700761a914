"""A store or the ledger is killed, or stops answering."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading

import pytest

import headrace
from headrace.settings import split_address
from tests.cluster.fleets import alive, kill, numbers_in, read_all, repaired, stored, values
from tests.support import eventually


def test_with_one_copy_the_lost_rows_are_counted_and_named(make_fleet):
    fleet = make_fleet(2)
    rows = fleet.client.partition("rows", group_size=2)
    fleet.put(fleet.stores[0], [0, 1, 2], keys=["a", "b", "c"])
    fleet.put(fleet.stores[1], [3, 4, 5], keys=["d", "e", "f"])
    fleet.lose(fleet.stores[0])
    status = rows.status()
    assert status.dropped == {"lost": 4}  # `d` goes with its group
    assert {"a", "b", "c"} <= set(status.lost) <= {"a", "b", "c", "d"}
    rows.put(values([6, 7]))
    rows.seal()
    assert [numbers_in(batch) for batch in rows.stream("train", ["n", "x"], 2, numpy=True)] == [[4, 5], [6, 7]]


def test_lost_rows_return_their_credit_to_a_waiting_take(make_fleet, background):
    fleet = make_fleet(2)
    doomed, safe = fleet.stores
    gate = headrace.Gate(groups_per_version=2)
    rows = fleet.connect(doomed).partition("rows", group_size=1, tasks=["roll", "train"], generator="roll", gate=gate)
    fleet.put(safe, range(4))
    rows.take("roll", ["n"], 2, numpy=True).commit({"response": values([0, 1])["x"]})
    waiting = background(rows.take, "roll", ["n", "x"], 2, numpy=True)
    eventually(lambda: rows.status().tasks["roll"].waiters)
    kill(doomed.pid)
    batch = waiting.result(30)
    assert numbers_in(batch) == [2, 3]
    batch.commit({"response": batch["x"]})  # to the store that is left
    assert numbers_in(rows.take("train", ["n", "x", "response"], 2, numpy=True)) == [2, 3]
    assert rows.status().dropped == {"lost": 2}


def test_a_commit_skips_rows_lost_under_its_lease(make_fleet):
    fleet = make_fleet(2)
    lost = fleet.put(fleet.stores[0], [0])
    fleet.put(fleet.stores[1], [1])
    rows = fleet.connect(fleet.stores[0]).partition("rows")
    batch = rows.take("score", ["n"], 2, numpy=True)
    fleet.lose(fleet.stores[0])
    assert list(batch.commit({"score": batch["n"]}).skipped) == lost
    assert rows.get(list(rows.list()), ["score"], numpy=True)["score"].tolist() == [1]


@pytest.mark.parametrize(("replicas", "expected"), [(1, [2, 3]), (2, [0, 1])])
def test_a_take_carries_on_when_its_store_dies_in_mid_read(make_fleet, background, replicas, expected):
    fleet = make_fleet(2, replicas=replicas)
    fleet.put(fleet.stores[0], [0, 1])
    fleet.put(fleet.stores[1], [2, 3])
    rows = fleet.connect(fleet.stores[0]).partition("rows")
    os.kill(fleet.stores[0].pid, signal.SIGSTOP)
    taking = background(rows.take, "train", ["n", "x"], 2, numpy=True)
    eventually(lambda: (task := rows.status().tasks.get("train")) and task.leased)
    kill(fleet.stores[0].pid)
    assert numbers_in(taking.result(30)) == expected


def test_a_durable_store_comes_back_with_its_rows(make_fleet, background, tmp_path):
    fleet = make_fleet(2, tmp_path)
    fleet.put(fleet.stores[0], [0, 1], 40_000)
    fleet.put(fleet.stores[1], [2], 40_000)
    rows = fleet.client.partition("rows")
    fleet.lose(fleet.stores[0])
    reading = background(read_all, rows)
    assert fleet.join("store0").address == fleet.stores[0].address
    assert reading.result(30) == [0, 1, 2]
    assert rows.status().dropped == {}


def test_a_durable_store_moves_if_its_port_is_taken(make_fleet, tmp_path):
    fleet = make_fleet(1, tmp_path)
    rows = fleet.client.partition("rows")
    rows.put(values([0, 1]))
    fleet.lose(fleet.stores[0])
    with socket.create_server(split_address(fleet.stores[0].address)):
        assert fleet.join("store0").address != fleet.stores[0].address
        assert read_all(rows) == [0, 1]


@pytest.mark.slow
def test_a_durable_store_that_stays_away_is_given_up(make_fleet, tmp_path):
    fleet = make_fleet(2, tmp_path, host_timeout=2)
    fleet.put(fleet.stores[0], [0, 1])
    fleet.put(fleet.stores[1], [2])
    rows = fleet.client.partition("rows")
    kill(fleet.stores[0].pid)
    assert numbers_in(rows.take("train", ["n", "x"], 1, numpy=True)) == [2]
    assert rows.status().dropped == {"lost": 2}
    fleet.join("store0")
    eventually(lambda: not any((tmp_path / "store0" / "blobs").iterdir()))


def test_stores_and_leases_outlive_a_restart_of_the_ledger(make_fleet, background, tmp_path):
    fleet = make_fleet(0, tmp_path)
    stores = [fleet.join("store0"), fleet.join("store1", state_dir=None)]
    fleet.put(stores[0], [0, 1])
    fleet.put(stores[1], [2, 3])
    rows = fleet.client.partition("rows")
    batch = rows.take("train", ["n"], 1, numpy=True)
    kill(fleet.ledger.pid)
    putting = background(rows.put, values([4]))
    fleet.start_ledger()
    putting.result(30)
    batch.commit()
    assert numbers_in(rows.take("train", ["n", "x"], 4, numpy=True)) == [1, 2, 3, 4]
    assert all(alive(store.pid) for store in stores)


@pytest.mark.slow
def test_a_frozen_store_is_given_up_and_rejoins_empty(make_fleet):
    fleet = make_fleet(2, host_timeout=2)
    frozen = fleet.stores[0]
    fleet.put(frozen, [0])
    fleet.put(fleet.stores[1], [1])
    rows = fleet.connect(frozen).partition("rows")
    assert read_all(rows) == [0, 1]
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        rows.put(values([2]))
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    eventually(lambda: stored(fleet.client).get(frozen.address) == 0)
    assert read_all(rows) == [1, 2]
    assert rows.status().dropped == {"lost": 1}


def test_a_busy_pipeline_with_two_copies_loses_nothing_to_three_losses(make_fleet, background):
    fleet = make_fleet(3, replicas=2)
    rows, stop = fleet.client.partition("rows", tasks=["copy", "train"]), threading.Event()

    def produce(rows):
        count = 0
        while not stop.wait(0.002):
            rows.put({"n": values(range(count, count + 8))["n"]})
            count += 8
        rows.seal()
        return count

    def copy(rows):
        for batch in rows.stream("copy", ["n"], 5, numpy=True):
            batch.commit({"x": values(batch["n"], 2000)["x"]})

    def train(rows):
        return [number for batch in rows.stream("train", ["n", "x"], 7, numpy=True) for number in numbers_in(batch)]

    stages = [
        background(stage, fleet.connect(store).partition("rows"))
        for stage, store in zip((produce, copy, train), fleet.stores)
    ]
    try:
        for store in fleet.stores:
            fleet.join()
            target = rows.status().rows_put + 100
            eventually(lambda: rows.status().rows_put > target and repaired(fleet.client))  # noqa: B023
            fleet.lose(store)
    finally:
        stop.set()
    count, _, trained = (stage.result(120) for stage in stages)
    assert sorted(trained) == list(range(count))


def test_a_copy_of_a_client_fails_over_from_its_chosen_store(make_fleet):
    fleet = make_fleet(2, replicas=2)
    rows = fleet.connect(fleet.stores[0]).partition("rows")
    rows.put(values([0]))
    fleet.lose(fleet.stores[0])
    assert read_all(pickle.loads(pickle.dumps(rows))) == [0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_workers_go_on_past_rows_that_are_lost_before_they_read(make_fleet):
    fleet = make_fleet(2)
    for number in range(4):
        fleet.put(fleet.stores[number % 2], [number])
    rows = fleet.client.partition("rows")
    rows.seal()
    dataset = headrace.StreamingDataset(rows, "train", ["n", "x"], 1, numpy=True, timeout=30)
    go = multiprocessing.get_context("fork").Event()

    def lose_a_store_under_the_leases():
        eventually(lambda: getattr(rows.status().tasks.get("train"), "leased", 0) == 4)
        fleet.lose(fleet.stores[0])
        go.set()

    options = {"prefetch_factor": 4, "worker_init_fn": lambda _: go.wait(), "multiprocessing_context": "fork"}
    with headrace.StreamingDataLoader(dataset, 1, **options) as loader:
        batches = iter(loader)
        lose_a_store_under_the_leases()
        assert [numbers_in(batch) for batch in batches] == [[1], [3]]


def test_a_checkpoint_loads_onto_stores_of_unequal_size(make_fleet, tmp_path):
    fleet = make_fleet(1)
    for number in range(4):  # a file each
        fleet.put(fleet.stores[0], [number], 400_000, partition=str(number))
    fleet.client.save(tmp_path / "saved")
    fleet.join(capacity_bytes=2**20)
    fleet.connect().load(tmp_path / "saved")
    assert [read_all(fleet.client.partition(str(number))) for number in range(4)] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("lost", [[2], [2, 3], [0, 1, 2, 3]], ids=str)
def test_a_store_that_dies_between_two_ranks_takes_leaves_them_in_step(make_fleet, lost):
    fleet = make_fleet(2)
    doomed, safe = fleet.stores
    rows = fleet.connect(safe).partition("rows", tasks=["train"])
    for number in range(8):
        fleet.put(doomed if number in lost else safe, [number])
    rows.seal()
    early, late = (
        rows.stream("train", ["n", "x"], 4, ranks=headrace.Ranks(rank, 2), numpy=True, timeout=30) for rank in range(2)
    )
    next(early).commit()
    fleet.lose(doomed)
    first = next(late)
    assert (first.index, len(first)) == (0, 2)
    assert [n for n, real in zip(numbers_in(first), first.mask) if real] == [n for n in (2, 3) if n not in lost]
    assert [list(map(numbers_in, batches)) for batches in zip(early, late, strict=True)] == [[[4, 5], [6, 7]]]
    assert rows.count() == 0
