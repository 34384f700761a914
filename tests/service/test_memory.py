"""A full store, a full disk, and no descriptors left."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace
from headrace.settings import KIB, MIB, memory_limit
from tests.faults.support import checked, contents, descriptors, isolated, memory_in_use, rows, run_python
from tests.support import eventually

CELL = 100 * KIB  # ten fit a budget of 1 MiB


@pytest.fixture(params=["auto", "tcp"])
def small(serve, request):
    with headrace.connect(serve(capacity_bytes=MIB).address, transport=request.param) as client:
        yield client


def test_the_default_budget_is_a_quarter_of_what_is_allowed(client):
    [store] = client.status().stores
    assert (store.capacity_bytes, store.ceiling_bytes) == (memory_limit() // 4, memory_limit() // 4 * 2)


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": "8192\n", "memory/job/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, line, limits):
    for name, text in {**limits, "membership": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path, tmp_path / "membership") == 4096


def test_a_put_waits_for_room_and_nothing_is_evicted(small):
    train = small.partition("train", tasks=["update"])
    train.put(rows(range(10), CELL))
    with pytest.raises(headrace.Timeout, match="is full"):
        train.put(rows([10], CELL), timeout=0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(train.put, rows([11], CELL), timeout=60)
        eventually(lambda: small.status().waiting_puts)
        assert contents(train) == list(range(10))
        train.take("update", ["n"], 1, numpy=True).commit()
        waiting.result()
    assert contents(train) == [*range(1, 10), 11]


def test_a_large_put_that_waits_goes_in_before_later_small_ones(at_start, serve):
    at_start("import headrace.ledger.waiting.puts as puts; puts.PATIENCE_SECONDS = 600.0")
    with ThreadPoolExecutor() as pool, headrace.connect(serve(capacity_bytes=MIB).address) as client:
        train, puts = client.partition("train"), []
        old = train.put(rows(range(10), CELL))
        for numbers in ([10, 11, 12], [13], [14]):
            puts.append(pool.submit(train.put, rows(numbers, CELL)))
            eventually(lambda: client.status().waiting_puts == len(puts))
        train.delete(old[:2])
        with pytest.raises(headrace.Timeout, match="an earlier put, which goes first"):
            train.put(rows([15], CELL), timeout=0.05)
        assert (client.status().waiting_puts, train.count()) == (3, 8)
        for put, row in zip(puts, old[2:]):
            train.delete([row])
            put.result(30)
        assert contents(train) == list(range(5, 15))


def test_small_puts_pass_a_large_one_in_the_end_if_the_reader_needs_them_to_free_any_room(serve):
    with ThreadPoolExecutor() as pool, headrace.connect(serve(capacity_bytes=MIB).address) as client:
        train = client.partition("train", tasks=["update"])
        train.put(rows(range(9), CELL))
        large = pool.submit(train.put, rows([10, 11, 12], CELL))
        eventually(lambda: client.status().waiting_puts)
        train.put(rows([9], CELL), timeout=30)
        train.take("update", ["n"], 10, numpy=True, timeout=30).commit()
        large.result(30)
        assert contents(train) == [10, 11, 12]


def long_tags(count):
    return [{"note": str(number % 10) * CELL} for number in range(count)]


@pytest.mark.parametrize("call", ["put", "update"])
def test_tags_have_a_budget_too(small, call):
    train = small.partition("train")
    old = train.put(rows(range(10)), tags=long_tags(10) if call == "put" else None)
    if call == "update":
        train.update(old, tags=long_tags(10))
    with pytest.raises(headrace.Timeout, match=r"the ledger is full, with .* of tags"):
        train.put(rows([10]), tags=long_tags(1), timeout=0.05)
    with pytest.raises(headrace.OutOfSpace, match=r"a put with tags of .* is larger than the whole budget"):
        train.put(rows(range(11)), tags=long_tags(11))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(train.put, rows([11]), tags=long_tags(1), timeout=60)
        eventually(lambda: small.status().waiting_puts)
        train.delete(old[:1])
        waiting.result()
    assert contents(train) == [*range(1, 10), 11]


def test_a_put_larger_than_the_budget_fails_at_once(small):
    train = small.partition("train")
    train.put(rows([0]))
    with pytest.raises(headrace.OutOfSpace, match=r"larger than the whole budget of 1\.0 MiB"):
        train.put(rows(range(11), CELL))
    assert contents(train) == [0]


def test_a_commit_overdraws_to_the_ceiling_and_past_it_keeps_its_lease(small):
    train = small.partition("train")
    train.put(rows(range(10), CELL))
    first, second = (train.take("rollout", ["n"], 5, numpy=True) for _ in range(2))
    first.commit({"y": np.ones((5, CELL), np.uint8)})
    with pytest.raises(headrace.OutOfSpace, match="ceiling"):
        second.commit({"y": np.ones((5, 2 * CELL), np.uint8)})
    second.commit({"y": np.ones((5, CELL), np.uint8)})
    assert (train.status().fields["y"], contents(train)) == (10, list(range(10)))


def test_half_arrived_groups_can_complete_in_a_full_store(small):
    train = small.partition("train", group_size=2, tasks=["update"])
    train.put(rows(range(10), CELL), groups=list(range(10)))
    train.put(rows([10], CELL), groups=[4], timeout=0)
    assert checked(train.take("update", ["n", "x"], 2, whole_groups=True, numpy=True, timeout=30)) == [4, 10]


@pytest.mark.parametrize("durable", [False, True])
def test_many_writers_take_turns_to_spill(serve, tmp_path, durable):
    """Together they have several times the ceiling under way."""
    folders = {"spill_dir": tmp_path / "spill", **({"state_dir": tmp_path / "state"} if durable else {})}
    with headrace.connect(serve(capacity_bytes=MIB, **folders).address) as client, ThreadPoolExecutor(12) as pool:
        train = client.partition("train")
        list(pool.map(lambda number: train.put(rows([number], 700 * KIB)), range(24)))
        assert memory_in_use(client) <= 2 * MIB
        assert sorted(contents(train)) == list(range(24))
        train.clear()
        eventually(lambda: not [*tmp_path.glob("state/blobs/*"), *tmp_path.glob("spill/*/*-*")])


def test_a_put_keeps_its_timeout_while_readers_hold_all_memory(serve, tmp_path):
    with headrace.connect(serve(capacity_bytes=MIB, ceiling_bytes=MIB, spill_dir=tmp_path).address) as client:
        train = client.partition("train")
        # Too little for the store to spill unasked, which could move the rows out before they are pinned.
        views = [train.get(train.put(rows([n], 400 * KIB)), numpy=True, zero_copy=True) for n in range(2)]
        with pytest.raises(headrace.Timeout, match="being written or read"):
            train.put(rows([2], 800 * KIB), timeout=0.1)
        views.clear()
        train.put(rows([3], 800 * KIB))
        assert sorted(contents(train)) == [0, 1, 3]


def test_spill_files_go_with_their_service(serve, tmp_path):
    killed = serve(spill_dir=tmp_path)
    [orphan] = tmp_path.iterdir()
    os.kill(killed.pid, 9)
    killed.close()
    with serve(spill_dir=tmp_path), serve(spill_dir=tmp_path):
        assert (orphan.exists(), len(list(tmp_path.iterdir()))) == (False, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "scenario",
    [
        "spill",
        "state",
        "journal",
        "save",
        "history_spilled",
        "history_in_state",
        "history_elsewhere",
        "history_and_journal",
        "history_during_compaction",
        "history_during_save",
        "reads",
    ],
)
def test_a_full_disk(tmp_path, scenario):
    prefix = isolated(["--mount"], f"mount -t tmpfs -o size=4m small '{tmp_path}'")
    if prefix is None:
        pytest.skip("needs a private mount namespace")
    assert run_python("-m", "tests.service.full_disk", scenario, tmp_path, prefix=prefix) == "survived\n"


def test_a_service_out_of_descriptors_says_so_and_loses_nothing(serve, tmp_path):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        train.put(rows([0]))
        limits = resource.prlimit(service.pid, resource.RLIMIT_NOFILE)
        used = {int(fd) for fd in os.listdir(f"/proc/{service.pid}/fd")}
        resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (min({*range(len(used) + 1)} - used), limits[1]))
        for transport in ("auto", "tcp"):
            with pytest.raises(headrace.OutOfSpace, match="file descriptors"):
                headrace.connect(service.address, secret=service.secret, transport=transport)
        with pytest.raises(headrace.OutOfSpace, match="Too many open files"):
            train.put(rows([1]))
        assert contents(train) == [0]
        resource.prlimit(service.pid, resource.RLIMIT_NOFILE, limits)
        train.put(rows([2]))
        assert (contents(train), descriptors(service.pid)) == ([0, 2], len(used))


def test_a_client_out_of_descriptors_says_so(client, processes):
    source = """
        import os, resource, sys
        import headrace
        first = headrace.connect(sys.argv[1])
        first.partitions()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        spare = []
        try:
            while True:
                spare.append(os.dup(0))
        except OSError:
            pass
        for _ in range(3):  # it runs out at a later step each time
            try:
                headrace.connect(sys.argv[1]).close()
                print("connected")
            except headrace.OutOfSpace as error:
                print(error)
            first.partitions()
            os.close(spare.pop())
    """
    lines = processes.start(source, client.address).stdout.read().splitlines()
    assert lines == [*["this process has run out of file descriptors; raise `ulimit -n`"] * 2, "connected"]
