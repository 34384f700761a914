import multiprocessing.pool
import queue
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace
from headrace.compat.stream import EndOfStream, Puller, PullerStreamDataset, Pusher
from tests.support import eventually


@pytest.fixture
def pusher(client, name):
    with Pusher(name, "trial", client=client) as pusher:
        yield pusher


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "stream_dataset.py"), run_name="__main__")
    assert capsys.readouterr().out == "12 of 12 samples, 78 tokens\n"


def test_messages_keep_their_order_types_and_dtypes(client, name, pusher):
    messages = [torch.ones(2, dtype=torch.bfloat16), torch.arange(3), {"ids": ("a", 1)}, None, []]
    for message in messages:
        pusher.push(message)
    puller = Puller(name, "trial", client=client)
    assert repr([puller.pull(1000) for _ in messages]) == repr(messages)
    with pytest.raises(queue.Empty):
        puller.pull(timeout_ms=0)


def test_ends_meet_by_their_names_alone(shared_service, name, monkeypatch):
    with pytest.raises(headrace.Unavailable, match="needs a service"):
        Pusher(name, "trial")
    monkeypatch.setenv("HEADRACE_ADDRESS", shared_service.address)
    with Pusher(f"{name}/a", "b") as pusher, Puller(f"{name}/a", "b") as puller, Puller(name, "a/b") as stranger:
        pusher.push(1)
        with pytest.raises(queue.Empty):
            stranger.pull(0)
        assert puller.pull() == 1


def test_one_pusher_feeds_whichever_puller_asks_until_the_end(client, name, pusher):
    def drain(_):
        messages = []
        own = headrace.connect(client.address)
        with own, Puller(name, "trial", client=own) as puller, pytest.raises(EndOfStream):
            while True:
                messages.append(puller.pull())
        return messages

    with multiprocessing.pool.ThreadPool(3) as pool:
        shares = pool.map_async(drain, range(3), 1)
        eventually(lambda: client.partition(f"stream/{name}/trial").status().tasks["pull"].waiters == 3)
        for message in range(30):
            pusher.push(message)
        pusher.finish()
        assert all(shares.get(30))
        assert sorted(message for share in shares.get() for message in share) == list(range(30))
    with pytest.raises(headrace.Sealed):
        pusher.push(30)


def test_a_killed_puller_loses_nothing(client, name, pusher, processes):
    for message in ("done", "in hand", "queued"):
        pusher.push(message)
    source = """
        import sys, headrace
        from headrace.compat.stream import Puller
        puller = Puller(sys.argv[2], "trial", client=headrace.connect(sys.argv[1]))
        print(puller.pull(), puller.pull())
        input()
    """
    child = processes.start(source, client.address, name)
    assert child.stdout.readline() == "done in hand\n"
    child.kill()
    pusher.finish()
    with Puller(name, "trial", client=client) as puller:
        assert {puller.pull(30_000), puller.pull(30_000)} == {"in hand", "queued"}
        with pytest.raises(EndOfStream):
            puller.pull()


def test_the_bound_is_in_bytes(serve):
    client = headrace.connect(serve(capacity_bytes=2**20).address)
    pusher, puller, large = Pusher("e", "t", client=client), Puller("e", "t", client=client), np.zeros(600_000, "u1")
    pusher.push(large)
    with pytest.raises(headrace.Timeout, match="full"):
        pusher.push(large, timeout_ms=10)
    pusher.push("small", timeout_ms=10)
    assert (puller.pull().nbytes, puller.pull()) == (600_000, "small")
    pusher.push(large, timeout_ms=30_000)


def test_indexing_returns_all_that_has_arrived(client, name, pusher):
    with PullerStreamDataset(name, "trial", 100, decode=str, client=client) as dataset:
        assert (len(dataset), dataset[7]) == (100, [])
        for message in ([1, 2], 3, [], [4]):
            pusher.push(message)
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, collate_fn=list)
        assert next(iter(loader)) == ["1", "2", "3", "4"]
        assert (dataset[0], dataset.ended) == ([], False)
        pusher.finish()
        assert (dataset[0], dataset.ended) == ([], True)
    with pytest.raises(headrace.InvalidArgument, match="closed"):
        dataset[0]


def test_closing_acknowledges_but_an_exception_hands_back(client, name, pusher):
    def dataset():
        return PullerStreamDataset(name, "trial", 3, max_messages=2, client=client)

    for message in range(3):
        pusher.push(message)
    with pytest.raises(ZeroDivisionError), dataset() as first:
        1 / first[0][0]
    with dataset() as second:
        assert second[0] == [0, 1]
    assert dataset()[0] == [2]


def test_a_sample_that_cannot_be_decoded_raises_blocks_nothing_and_is_kept(client, name, pusher):
    for message in ("1", "two", "3"):
        pusher.push([message])
    with PullerStreamDataset(name, "trial", 3, decode=int, client=client) as dataset:
        with pytest.raises(ValueError, match="two"):
            dataset[0]
        assert dataset[0] == [1, 3]
    assert PullerStreamDataset(name, "trial", 3, client=client)[0] == ["two"]


def test_a_dead_service_does_not_look_like_an_empty_stream(serve):
    service = serve()
    with PullerStreamDataset("e", "t", 1, client=headrace.connect(service.address, reconnect_timeout=0)) as dataset:
        service.close()
        with pytest.raises(headrace.Unavailable):
            dataset[0]


def gated(client, name):
    gate = headrace.Gate(groups_per_version=4, max_staleness=1, max_running=6)
    return client.partition(name, group_size=1, tasks=["rollout", "train"], gate=gate)


def test_the_staleness_capacity_example(client, name):
    def state():
        status = rollouts.status()
        return status.version, status.gate.running, status.gate.accepted, status.gate.capacity

    rollouts = gated(client, name)
    rollouts.put({"prompt": list(range(20))})
    assert state() == (0, 0, 0, 6)
    first = rollouts.take("rollout", ["prompt"], 20)
    assert len(first) == 6
    first.select(range(4)).commit({"response": [1] * 4})
    assert state() == (0, 2, 4, 2)
    second = rollouts.take("rollout", ["prompt"], 20)
    assert state() == (0, 4, 4, 0)
    second.select([0]).drop("rejected")
    assert state() == (0, 3, 4, 1)
    rollouts.take("train", ["response"], 4).commit()
    rollouts.advance()
    assert state() == (1, 3, 4, 3)


def test_capacity_after_a_restart_counts_the_versions_before_it(client, name):
    rollouts = gated(client, name)
    rollouts.advance(to=10)
    rollouts.put({"prompt": list(range(50))})
    for expected in (6, 2):
        batch = rollouts.take("rollout", ["prompt"], 50)
        assert len(batch) == expected
        batch.commit()
    assert rollouts.status().gate.capacity == 0


def test_the_first_rank_to_ask_sees_the_end_though_another_holds_its_last_message(pusher, client, name):
    pusher.push(1)
    pusher.finish()
    with headrace.connect(client.address) as other, Puller(name, "trial", client=other) as slow:
        assert slow.pull() == 1
        dataset = PullerStreamDataset(name, "trial", 1, client=client)
        assert (dataset[0], dataset.ended) == ([], True)


def test_a_cleared_stream_is_not_a_finished_one(pusher, client, name):
    with multiprocessing.pool.ThreadPool(1) as pool:
        waiting = pool.apply_async(Puller(name, "trial", client=client).pull)
        eventually(lambda: pusher._partition.status().tasks["pull"].waiters)
        pusher._partition.clear()
        pusher.push("after")
        assert waiting.get(30) == "after"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_are_refused(client, name):
    dataset = PullerStreamDataset(name, "trial", 1, client=client)
    with pytest.raises(headrace.InvalidArgument, match="num_workers=0"):
        list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1))
