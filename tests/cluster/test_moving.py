"""Every process is given the same state folder, and the next run has other hosts, and another number of them."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from tests.cluster.fleets import read_all, values
from tests.service.test_shared_disks import HOST
from tests.support import eventually

SILENCE = 0.5


class Job:
    """Processes on imitated hosts, whose locks do not reach each other."""

    def __init__(self, processes, folder):
        self._processes, self.folder, self.running = processes, folder, []

    def _start(self, host, **settings):
        settings = json.dumps({"state_dir": str(self.folder), **settings})
        self.running.append(self._processes.start(HOST, host, SILENCE, settings))
        return self.running[-1]

    def ledger(self, host, **settings):
        self.address = self._start(host, **{"store": False, "host_timeout": 1, **settings}).stdout.readline().strip()
        return headrace.connect(self.address)

    def stores(self, *hosts):
        """They start together. Returns their addresses."""
        started = [self._start(host, join=self.address) for host in hosts]
        return [process.stdout.readline().strip() for process in started]

    def put(self, store, numbers):
        with headrace.connect(self.address, store=store) as client:
            return client.partition("rows").put(values(numbers))

    def end(self, how=signal.SIGKILL):
        for process in self.running:
            process.send_signal(how)
            process.wait()
        self.running = []

    def folders(self):
        return set(self.folder.glob("store-*"))


@pytest.fixture
def job(processes, tmp_path):
    return Job(processes, tmp_path)


def first_run(job, stores, how=signal.SIGKILL, **settings):
    with job.ledger("old", **settings):
        for number, store in enumerate(job.stores(*(f"old{index}" for index in range(stores)))):
            job.put(store, [number])
    job.end(how)
    assert len(job.folders()) == stores


def retired(client):
    return sorted(store.retired for store in client.status().stores if store.up)


@pytest.mark.parametrize(
    ("before", "after", "how"),
    [
        (1, 1, signal.SIGKILL),
        pytest.param(2, 1, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(3, 1, signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(3, 3, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(2, 4, signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_every_row_survives_a_move_and_spare_folders_go_once_empty(job, before, after, how):
    first_run(job, before, how)
    with job.ledger("new", host_timeout=1 if after < before else 60) as client:
        rows, stores = client.partition("rows"), job.stores(*(f"new{index}" for index in range(after)))
        assert read_all(rows) == list(range(before))
        if after >= before:  # each old folder has gone to one new store
            assert (retired(client), len(job.folders())) == ([False] * after, after)
        for number, store in enumerate(stores, 10):
            job.put(store, [number])
        rows.delete(list(rows.list())[:before])
        eventually(lambda: len(job.folders()) == len(client.status().stores) == after)
        assert (read_all(rows), rows.status().dropped.get("lost")) == (list(range(10, 10 + after)), None)


@pytest.mark.slow
def test_a_mark_survives_a_move_to_fewer_stores_and_keeps_their_folders(job):
    with job.ledger("old") as client:
        put = [row for number, store in enumerate(job.stores("a", "b", "c")) for row in job.put(store, [number])]
        client.mark("saved")
        client.partition("rows").delete(put)
    job.end()
    with job.ledger("new") as client:
        job.stores("d")
        eventually(lambda: retired(client) == [False, True, True])
        with pytest.raises(headrace.Timeout):
            client.partition("other").take("idle", [], 1, timeout=1)  # time enough to find a folder empty
        client.rewind("saved")
        rows = client.partition("rows")
        assert read_all(rows) == [0, 1, 2]
        rows.clear()
        client.unmark("saved")
        eventually(lambda: len(job.folders()) == len(client.status().stores) == 1)


def test_retired_stores_are_read_and_saved_but_never_written(job, tmp_path_factory):
    first_run(job, 1)
    checkpoint = tmp_path_factory.mktemp("saved") / "checkpoint"
    with job.ledger("new", replicas=2) as client:
        rows = client.partition("rows")
        assert (read_all(rows), retired(client)) == ([0], [True])
        [old] = client.status().stores
        [late] = job.stores("late")  # too late for the old folder, so it makes its own
        rows.put(values([1]))
        client.save(checkpoint)
        held = lambda: {store.address: store.stored_bytes for store in client.status().stores}  # noqa: E731
        eventually(lambda: held() == {old.address: old.stored_bytes, late: 2 * old.stored_bytes})
        client.load(checkpoint)
        eventually(lambda: list(held()) == [late] and len(job.folders()) == 1)
        assert read_all(rows) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_retired_folder_survives_its_ledger_and_can_go_back_to_a_store(job, how):
    first_run(job, 1)
    with job.ledger("second") as client:
        assert read_all(client.partition("rows")) == [0]
    job.end(how)
    assert bool(list(job.folder.rglob("owner-*"))) == (how == signal.SIGKILL)
    with job.ledger("third", host_timeout=60) as client:
        job.stores("fourth")
        assert (read_all(client.partition("rows")), retired(client)) == ([0], [False])


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_rows_of_a_host_that_dies_or_freezes_are_read_from_its_folder(job, how):
    with job.ledger("ledger") as client:
        job.put(job.stores("lost")[0], [0])
        (store := job.running[-1]).send_signal(how)
        eventually(lambda: retired(client) == [True])
        store.send_signal(signal.SIGCONT)
        assert store.wait(30) != 0  # the folder has one owner
        assert read_all(client.partition("rows")) == [0]


@pytest.mark.slow
def test_a_store_that_has_its_folder_is_waited_for_however_long_it_takes_to_join(job, processes):
    first_run(job, 1, signal.SIGTERM)
    slow = """
        import pathlib, sys
        from headrace.service import layout, owner
        owner.TOUCH_SECONDS = 0.05
        with layout.folder_for_store(pathlib.Path(sys.argv[1])):
            print()
            input()
    """
    holder = processes.start(slow, job.folder)
    holder.stdout.readline()
    with job.ledger("new", host_timeout=0.2) as client, ThreadPoolExecutor() as pool:
        rows = client.partition("rows")
        reading = pool.submit(read_all, rows)
        with pytest.raises(headrace.Timeout):
            client.partition("other").take("idle", [], 1, timeout=2)  # ten times its time
        assert (reading.done(), rows.count(), retired(client)) == (False, 1, [])
        holder.communicate("\n")
        assert reading.result() == [0]


def test_a_ledger_that_no_longer_has_a_store_still_serves_what_it_had(serve, tmp_path):
    with serve(state_dir=tmp_path) as service, headrace.connect(service.address) as client:
        client.partition("rows").put(values([0]))
    address = serve(state_dir=tmp_path, store=False).address
    serve(state_dir=tmp_path, join=address)
    with headrace.connect(address) as client:
        client.partition("rows").put(values([1]))
        assert (read_all(client.partition("rows")), retired(client)) == ([0, 1], [False, True])
        assert len({store.stored_bytes for store in client.status().stores}) == 1


def test_a_store_that_restarts_takes_its_own_folder_and_address_back(serve, tmp_path):
    address = serve(state_dir=tmp_path, store=False).address
    store = serve(state_dir=tmp_path, join=address)
    with headrace.connect(address) as client:
        client.partition("rows").put(values([0]))
        os.kill(store.pid, signal.SIGKILL)
        assert serve(state_dir=tmp_path, join=address).address == store.address
        assert (read_all(client.partition("rows")), len(list(tmp_path.glob("store-*")))) == ([0], 1)


@pytest.mark.slow
def test_a_stores_own_folder_inside_the_ledgers_is_left_to_that_store(job, serve):
    """As a launcher may have laid them out for the first release."""
    with job.ledger("ledger", host_timeout=0.4) as client:
        store = serve(join=job.address, state_dir=job.folder / "store-1")
        client.partition("rows").put(values([0]))
        store.close()
        eventually(lambda: not client.status().stores)
        serve(join=job.address, state_dir=job.folder / "store-1")
        assert retired(client) == [False]


@pytest.mark.slow
def test_a_damaged_identity_is_named_and_costs_no_rows(job):
    first_run(job, 1)
    [file] = job.folder.glob("store-*/identity.json")
    sound = file.read_bytes()
    file.write_bytes(sound[:-9])
    with job.ledger("new", host_timeout=0.2) as client:
        assert job.stores("other") == [f"CorruptData: {file} is damaged"]
        file.write_bytes(sound)
        assert read_all(client.partition("rows")) == [0]
