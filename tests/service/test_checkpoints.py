import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace
from headrace.client import checkpoint
from headrace.settings import KIB, MIB
from tests.faults.support import checked, contents, flip, kill, memory_in_use, rows
from tests.support import eventually


@pytest.fixture(scope="module")
def own_service():
    with headrace.serve() as service:
        yield service


@pytest.fixture
def client(own_service):
    """A load replaces every partition, so these tests share no service with others."""
    with headrace.connect(own_service.address) as client:
        for name in client.partitions():
            client.partition(name).clear()
        yield client


def test_a_save_is_one_moment_of_running_traffic(client, serve, tmp_path):
    """Each commit frees a row and emits the next, so at any moment there are 8 rows with consecutive numbers."""
    train, stop = client.partition("train", tasks=["step"]), threading.Event()
    train.put(rows(range(8), 64 * KIB))

    def traffic():
        while not stop.is_set():
            batch = train.take("step", ["n"], 1, numpy=True)
            batch.commit(emit=headrace.Rows(rows([int(batch["n"][0]) + 8], 64 * KIB), again=True))

    with ThreadPoolExecutor() as pool, headrace.connect(serve().address) as other:
        running, newest = pool.submit(traffic), -1
        try:
            for _ in range(5):
                eventually(lambda past=newest: train.status().tasks["step"].finished > past)
                client.save(tmp_path / "saved")
                other.load(tmp_path / "saved")
                newest = other.partition("train").status().tasks["step"].finished
                assert contents(other.partition("train")) == list(range(newest, newest + 8))
        finally:
            stop.set()
        running.result()


def test_rows_removed_during_a_save_are_in_it_and_then_freed(client, tmp_path, monkeypatch):
    train, write = client.partition("train"), checkpoint._write
    train.put(rows([0, 1], MIB))

    def interfere(*arguments):
        train.clear()
        train.put(rows([8, 9], MIB))
        with pytest.raises(headrace.InvalidArgument, match="another save"):
            client.save(tmp_path / "saved")
        return write(*arguments)

    monkeypatch.setattr(checkpoint, "_write", interfere)
    client.save(tmp_path / "saved")
    eventually(lambda: memory_in_use(client) < 3 * MIB)
    client.load(tmp_path / "saved")
    assert contents(train) == [0, 1]


def test_leased_rows_are_due_again_and_old_leases_void(client, tmp_path):
    train = client.partition("train")
    train.put(rows(range(4)))
    train.take("reward", ["n"], 2, numpy=True).commit()
    held = train.take("reward", ["n"], 2, numpy=True)
    client.save(tmp_path / "saved")
    [later] = train.put(rows([4]))
    client.load(tmp_path / "saved")
    with pytest.raises(headrace.LeaseLost):
        held.commit()
    assert checked(train.take("reward", ["n", "x"], 2, numpy=True, timeout=30)) == [2, 3]
    assert train.put(rows([5]))[0] > later


@pytest.mark.parametrize(
    ("function", "calls", "expected"), [("fsync", 2, [0]), ("rename", 1, [0]), ("rename", 2, [0, 1])]
)
def test_a_saver_that_dies_leaves_one_whole_checkpoint(client, tmp_path, processes, function, calls, expected):
    source = """
        import os, pathlib, sys
        import headrace
        owner, name, left = os if sys.argv[3] == "fsync" else pathlib.Path, sys.argv[3], [None] * int(sys.argv[4])
        def then_die(*arguments, real=getattr(owner, name)):
            real(*arguments)
            left.pop()
            left or os.kill(os.getpid(), 9)
        setattr(owner, name, then_die)
        headrace.connect(sys.argv[1]).save(sys.argv[2])
    """
    train = client.partition("train")
    train.put(rows([0]))
    client.save(tmp_path / "saved")
    train.put(rows([1]))
    assert processes.start(source, client.address, tmp_path / "saved", function, calls).wait() == -9
    client.load(tmp_path / "saved")
    assert contents(train) == expected
    client.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_checkpoint_is_about_the_size_of_its_live_data(client, tmp_path):
    train = client.partition("train")
    train.delete(train.put(rows(range(200), 8 * KIB))[::2])
    train.put({"x": np.ones((10, 8 * KIB), np.uint8)}, repeat=8)
    client.save(tmp_path / "saved")
    size = sum(path.stat().st_size for path in (tmp_path / "saved").iterdir())
    assert 110 * 8 * KIB < size < 1.02 * 110 * 8 * KIB


def test_it_loads_on_more_stores_and_on_fewer(client, serve, tmp_path):
    for name in "ab":
        client.partition(name).put(rows([ord(name)], MIB))
    client.save(tmp_path / "one")
    ledger = serve()
    serve(join=ledger.address)
    with headrace.connect(ledger.address) as other:
        other.load(tmp_path / "one")
        assert [store.stored_bytes // MIB for store in other.status().stores] == [1, 1]
        other.partition("a").put(rows([1], MIB))
        other.save(tmp_path / "two")
    client.load(tmp_path / "two")
    assert [contents(client.partition(name)) for name in "ab"] == [[97, 1], [98]]


def test_a_spilling_service_loads_many_times_its_budget_and_keeps_it(serve, tmp_path):
    settings = {"capacity_bytes": MIB, "spill_dir": tmp_path / "spill", "state_dir": tmp_path / "state"}
    service = serve(**settings)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        for number in range(20):
            train.put(rows([number], 300 * KIB))
        client.save(tmp_path / "saved")
        train.clear()
        client.load(tmp_path / "saved")
        kill(service)
        serve(**settings)
        assert contents(train) == list(range(20))


def test_a_checkpoint_that_does_not_fit_changes_nothing(client, serve, tmp_path):
    client.partition("train").put(rows(range(3), MIB))
    client.save(tmp_path / "saved")
    with headrace.connect(serve(capacity_bytes=MIB).address) as other:
        other.partition("train").put(rows([7]))
        with pytest.raises(headrace.OutOfSpace, match="ceiling"):
            other.load(tmp_path / "saved")
        assert contents(other.partition("train")) == [7]


def test_a_load_is_held_to_max_rows(client, serve, tmp_path):
    client.partition("first").put(rows([0]))
    client.partition("train").put(rows([1, 2]))
    client.save(tmp_path / "three")
    client.partition("train").put(rows([3]))
    client.save(tmp_path / "four")
    service = serve(max_rows=3, state_dir=tmp_path / "state")
    with headrace.connect(service.address) as other:
        train = other.partition("train")
        train.put(rows([7]))
        before = memory_in_use(other)
        with pytest.raises(headrace.OutOfSpace, match="4 rows, and max_rows is 3"):
            other.load(tmp_path / "four")
        assert (contents(train), memory_in_use(other)) == ([7], before)
        other.load(tmp_path / "three")  # the row that it replaces does not count
        kill(service)
        serve(max_rows=1, state_dir=tmp_path / "state")  # what is in already stays
        assert contents(train) == [1, 2]


@pytest.mark.parametrize("name", ["manifest.json", "rows.msgpack", "data-00002.bin"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "missing"])
def test_damage_is_refused_by_name_with_live_state_untouched(client, tmp_path, name, harm):
    for partition in ("first", "train"):
        client.partition(partition).put(rows([0, 1]))
    client.save(tmp_path / "saved")
    train, path = client.partition("train"), tmp_path / "saved" / name
    train.put(rows([2]))
    held, before = train.take("reward", ["n"], 3, numpy=True), memory_in_use(client)
    if harm == "flipped":
        flip(path, -2)
    else:
        path.write_bytes(path.read_bytes()[:-1]) if harm == "cut" else path.unlink()
    with pytest.raises(headrace.CorruptData, match=name):
        client.load(tmp_path / "saved")
    eventually(lambda: memory_in_use(client) == before)
    assert (held.commit().skipped, contents(train)) == ([], [0, 1, 2])


def test_a_later_format_is_named(client, tmp_path):
    client.save(tmp_path / "saved")
    (tmp_path / "saved/manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(headrace.CorruptData, match="has format 3"):
        client.load(tmp_path / "saved")


def test_other_folders_are_neither_loaded_nor_replaced(client, tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    for path in (tmp_path, tmp_path / "model.pt", tmp_path / "model.pt" / "below"):
        with pytest.raises(headrace.NoCheckpoint):
            client.load(path)
        with pytest.raises(headrace.InvalidArgument):
            client.save(path)
    assert (tmp_path / "model.pt").read_text() == "weights"
