import multiprocessing
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import headrace
from headrace.loader import StreamingDataLoader, StreamingDataset
from tests.support import eventually

either_way = pytest.mark.parametrize("workers", [0, 2])


def fill(partition, count, seal=True, first=0, **options):
    numbers = range(first, first + count)
    columns = {"x": torch.tensor(numbers), "tokens": [torch.full((1 + n % 5,), n) for n in numbers]}
    partition.put(columns, tags=[{"n": n} for n in numbers], **options)
    if seal:
        partition.seal()
    return partition


def loader(partition, size=2, workers=0, collate=None, **options):
    dataset = StreamingDataset(partition, "t", ["x", "tokens"], size, **options)
    # These tests' lambdas cannot be pickled, and Python 3.14 no longer forks by default.
    return StreamingDataLoader(dataset, workers, collate_fn=collate, multiprocessing_context=collate and "fork")


def seen(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def task(partition):
    return partition.status().tasks["t"]


@pytest.fixture
def partition(client, name):
    return client.partition(name, tasks=None)


@either_way
def test_every_row_comes_once_in_order_and_can_be_written_back(partition, workers):
    order = []
    with loader(fill(partition, 23), 4, workers, micro_batch_size=3) as batches:
        for batch in batches:
            assert [tags["n"] for tags in batch.tags] == batch["x"].tolist() == [row[0] for row in batch["tokens"]]
            batch.commit({"y": 2 * batch["x"]})
            order.append(batch["x"].tolist())
    assert [len(part) for part in order] == [3, 1] * 5 + [3]
    assert [x for part in order for x in part] == list(range(23))
    assert partition.get(list(partition.list()), "y")["y"].tolist() == list(range(0, 46, 2))
    assert task(partition).finished == 23


@either_way
def test_micro_batches_keep_to_a_token_budget(partition, workers):
    parts = list(loader(fill(partition, 20), 10, workers, micro_tokens=8))
    assert sorted(seen(parts)) == list(range(20))
    assert max(sum(map(len, part["tokens"].unbind())) for part in parts) <= 8


@either_way
@pytest.mark.parametrize("leave", ["break", "raise", "close"])
def test_leaving_the_loop_gives_back_all_but_what_it_was_done_with(partition, workers, leave):
    batches = loader(fill(partition, 20), 2, workers)

    def loop():
        for batch in batches:
            if batch["x"][0] == 2:
                eventually(lambda: task(partition).leased == 2 + 4 * max(workers, 1))
                assert task(partition).finished == 2
                if leave == "raise":
                    raise ZeroDivisionError
                if leave == "break":
                    break
                batches.close()

    if leave == "raise":
        with pytest.raises(ZeroDivisionError):
            loop()
    else:
        loop()
    assert (task(partition).leased, task(partition).finished) == (0, 2)
    assert seen(batches) == list(range(2, 20))


def test_a_killed_loop_loses_no_rows_and_leaves_no_workers(partition):
    fill(partition, 20)
    ours, theirs = multiprocessing.Pipe()

    def loop():
        for _ in loader(partition, 2, workers=2):
            theirs.send("holding")
            theirs.recv()

    child = multiprocessing.get_context("fork").Process(target=loop)
    child.start()
    theirs.close()
    assert ours.recv() == "holding"
    child.kill()
    with pytest.raises(EOFError):  # its workers inherited the pipe, so they have gone too
        ours.recv()
    child.join()
    assert sorted(seen(loader(partition))) == list(range(20))


@either_way
def test_a_ready_batch_is_not_withheld_while_a_later_take_waits(partition, workers):
    fill(partition, 2, seal=False)
    got = []
    for batch in loader(partition, 2, workers):
        got += batch["x"].tolist()
        if len(got) < 8:
            fill(partition, 2, seal=len(got) == 6, first=len(got))
    assert got == list(range(8))


@either_way
def test_rows_that_the_loop_extends_come_back_to_it(partition, workers):
    dataset = StreamingDataset(fill(partition, 6), "t", "x", 2, partial="reply")
    for batch in StreamingDataLoader(dataset, workers):
        batch.extend({"reply": [torch.ones(1)] * len(batch)}, done=[len(row) == 2 for row in batch["reply"]])
    assert [len(row) for row in partition.get(list(partition.list()), "reply")["reply"]] == [3] * 6


def test_released_and_replayed_rows_come_back(client, name):
    partition, got = fill(client.partition(name, uses={"t": 2}), 2), []
    for batch in loader(partition):
        got += batch["x"].tolist()
        if len(got) == 2:
            batch.release()
    assert got == [0, 1] * 3


def test_the_staleness_bound_holds_for_a_prefetched_batch(partition):
    fill(partition, 6, seal=False, version=0)
    fill(partition, 2, first=6, version=2)
    got = []
    for batch in loader(partition, max_staleness=1):
        got += batch["x"].tolist()
        if len(got) == 2:
            eventually(lambda: task(partition).leased == 6)
            partition.advance(2)
    assert got == [0, 1, 6, 7]
    assert partition.status().dropped == {"stale": 4}


@either_way
def test_ranks_see_the_same_batches_in_order(partition, workers):
    fill(partition, 21)
    loops = [iter(loader(partition, 4, workers, ranks=headrace.Ranks(rank, 2, balance="tokens"))) for rank in (0, 1)]
    with ThreadPoolExecutor() as threads:
        shares = list(threads.map(list, loops))
    assert [[batch.index for batch in share] for share in shares] == [list(range(6))] * 2
    assert sorted(x for share in shares for b in share for x in b["x"][b.mask].tolist()) == list(range(21))
    assert task(partition).finished == 21


def test_workers_collate_with_their_own_seeds_and_the_loop_can_commit(partition):
    def collate(batch):
        return {"batch": batch, "y": batch["x"] + 1, "pid": os.getpid(), "draw": random.random()}

    items = []
    for item in loader(fill(partition, 16), 2, 2, collate, writes="y"):
        item["batch"].commit({"y": item["y"]})
        items.append(item)
    assert os.getpid() not in {item["pid"] for item in items}
    assert len({item["draw"] for item in items}) == 8
    assert partition.get(list(partition.list()), "y")["y"].tolist() == list(range(1, 17))


def test_jagged_fields_from_a_worker_can_be_combined(partition):
    rows = [torch.ones(length) for length in (1, 3)]
    partition.put({"a": rows, "b": rows})
    partition.seal()
    [batch] = StreamingDataLoader(StreamingDataset(partition, "t", ["a", "b"]), 1)
    assert (batch["a"] + batch["b"]).to_padded_tensor(0).tolist() == [[2, 0, 0], [2, 2, 2]]


@either_way
def test_an_error_in_collate_reaches_the_loop_in_its_turn(partition, workers):
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(loader(fill(partition, 10), 1, workers, lambda batch: 6 // (3 - batch["x"].item())))
    assert got == [2, 3, 6]
    assert (task(partition).leased, task(partition).finished) == (0, 3)


def test_a_worker_that_dies_at_work_is_an_error(partition):
    with pytest.raises(headrace.Unavailable, match=r"loader worker \(pid \d+\) exited with status 3"):
        list(loader(fill(partition, 10), 2, 2, lambda _: os._exit(3)))
    assert (task(partition).leased, task(partition).finished) == (0, 0)


def test_a_worker_that_dies_idle_ends_the_wait_and_the_next_loop_has_new_ones(partition):
    batches = loader(fill(partition, 2, seal=False), 2, 1, lambda _: os.getpid())
    with pytest.raises(headrace.Unavailable, match="killed by signal 9"):
        for pid in batches:
            os.kill(pid, 9)
    fill(partition, 2)
    assert len(list(batches)) == 1


@either_way
def test_step_and_reset(client, name, workers):
    first, second = fill(client.partition(name), 8), fill(client.partition(f"{name}b"), 4, first=100)
    batches, got = loader(first, 2, workers), []
    for batch in batches:
        got += batch["x"].tolist()
        if len(got) == 2:
            batches.step(second.name)
    assert got == [0, 1, 100, 101, 102, 103]
    assert seen(batches) == []
    batches.reset()
    assert seen(batches) == [100, 101, 102, 103]
    batches.step(first)
    assert seen(batches) == list(range(2, 8))


@either_way
def test_clearing_the_partition_ends_the_loop_despite_prefetched_batches(partition, workers):
    got = []
    for batch in loader(fill(partition, 8), 2, workers):
        got += batch["x"].tolist()
        eventually(lambda: task(partition).leased >= 6)
        partition.clear()
    assert got == [0, 1]


def test_an_endless_loader_outlasts_the_stream_until_it_is_closed(partition):
    batches, got = loader(fill(partition, 2), endless=True), []
    thread = threading.Thread(target=lambda: got.extend(batch["x"].tolist() for batch in batches))
    thread.start()
    eventually(lambda: "t" in partition.status().tasks and task(partition).finished == 2)
    partition.reset("t")
    eventually(lambda: task(partition).finished == 4)
    partition.clear()
    fill(partition, 2, first=2)
    eventually(lambda: len(got) == 3)
    batches.close()
    thread.join()
    assert got == [[0, 1], [0, 1], [2, 3]]


@pytest.mark.parametrize(("options", "why"), [({}, "waits for 2 rows"), ({"endless": True}, "is sealed")])
def test_a_timeout_says_why(partition, options, why):
    got = []
    with pytest.raises(headrace.Timeout, match=why):
        got.extend(loader(fill(partition, 2, seal=bool(options)), timeout=0.05, **options))
    assert seen(got) == [0, 1]


def test_time_spent_in_the_loop_does_not_count_towards_the_timeout(partition):
    got = []
    for batch in loader(fill(partition, 2, seal=False), timeout=0.01):
        got += batch["x"].tolist()
        if len(got) == 2:
            eventually(lambda: task(partition).wait_seconds and not task(partition).waiters)
            fill(partition, 2, first=2)
    assert got == [0, 1, 2, 3]


def test_a_plain_dataloader_works_without_workers_and_is_refused_with_them(partition):
    dataset = pickle.loads(pickle.dumps(StreamingDataset(fill(partition, 6), "t", "x", 2)))
    with pytest.raises(headrace.InvalidArgument, match="StreamingDataLoader"):
        list(DataLoader(dataset, batch_size=None, num_workers=1))
    assert seen(DataLoader(dataset, batch_size=None)) == list(range(6))


def test_a_plain_dataloader_that_gathers_items_is_refused_before_it_takes_a_row(partition):
    dataset = StreamingDataset(fill(partition, 6), "t", "x", 2)
    with pytest.raises(headrace.InvalidArgument, match="batch_size=None"):
        next(iter(DataLoader(dataset, batch_size=2, collate_fn=list)))
    assert seen(DataLoader(dataset, batch_size=1, collate_fn=lambda items: items[0])) == list(range(6))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@either_way
def test_pinned_memory(partition, workers):
    rows = [torch.ones(length) for length in (1, 3)]
    partition.put({"x": torch.arange(2), "a": rows, "b": rows, "text": ["one", "two"]})
    partition.seal()
    dataset = StreamingDataset(partition, "t", ["x", "a", "b", "text"])
    [batch] = StreamingDataLoader(dataset, workers, pin_memory=True)
    assert batch["x"].is_pinned() and batch["a"].values().is_pinned() and list(batch["text"]) == ["one", "two"]
    assert (batch["a"] + batch["b"]).to_padded_tensor(0).tolist() == [[2, 0, 0], [2, 2, 2]]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: StreamingDataset("train", "t", "x"),
        lambda p: StreamingDataset(p, "t", "x", micro_batch_size=0),
        lambda p: StreamingDataset(p, "t", "x", micro_batch_size=1, micro_tokens=8),
        lambda p: StreamingDataset(p, "t", "x", timeout="soon"),
        lambda p: StreamingDataLoader([1, 2]),
        lambda p: StreamingDataLoader(StreamingDataset(p, "t", "x"), -1),
        lambda p: StreamingDataset(p, "t", "x").step(3),
        lambda p: list(StreamingDataLoader(StreamingDataset(p, "t", "x", 0))),
    ],
)
def test_bad_arguments(partition, make):
    with pytest.raises(headrace.InvalidArgument):
        make(partition)


def test_a_dropped_loader_leaves_no_worker_or_thread(partition):
    children, threads = set(multiprocessing.active_children()), set(threading.enumerate())
    for _ in loader(fill(partition, 20), 2, 2):
        assert len(set(multiprocessing.active_children()) - children) == 2
        break
    eventually(lambda: set(multiprocessing.active_children()) <= children and set(threading.enumerate()) <= threads)


@pytest.mark.slow
def test_spawned_workers_and_an_exit_in_the_middle_of_a_loop(client, partition, processes):
    source = """
        import sys, headrace
        from headrace.loader import StreamingDataLoader, StreamingDataset
        dataset = StreamingDataset(headrace.connect(sys.argv[1]).partition(sys.argv[2]), "t", "x", 2)
        loop = iter(StreamingDataLoader(dataset, 1, multiprocessing_context="spawn"))
        print(next(loop)["x"].tolist(), next(loop)["x"].tolist())
    """
    child = processes.start(source, client.address, fill(partition, 6, seal=False).name)
    assert (child.stdout.read(), child.wait()) == ("[0, 1] [2, 3]\n", 0)
    partition.seal()
    assert seen(loader(partition)) == [2, 3, 4, 5]
