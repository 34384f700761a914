"""Threads, forks, pickles, and workers that die."""

import gc
import pickle
import signal
import textwrap

import numpy as np
import pytest

import headrace
from tests.client.helpers import await_waiters, blocked, numbered, plain, take

OPEN = "import os, pickle, sys, numpy as np, headrace; part = headrace.connect(sys.argv[1]).partition(sys.argv[2])\n"


@pytest.fixture
def worker(processes, shared_service, part):
    """Starts a process in which `part` is open."""
    return lambda source: processes.start(OPEN + textwrap.dedent(source), shared_service.address, part.name)


def test_threads_that_share_a_client_finish_each_row_once(part, background):
    def produce(start):
        for n in range(start, start + 40, 2):
            part.put(numbered(2, n))

    def consume():
        seen = []
        for batch in part.stream("work", ["n"], 3, numpy=True, timeout=30):
            batch.commit({"twice": 2 * batch["n"]})
            seen += plain(batch["n"])
        return seen

    consumers = [background(consume) for _ in range(4)]
    for producer in [background(produce, start) for start in range(0, 160, 40)]:
        producer.result()
    part.seal()
    assert sorted(n for consumer in consumers for n in consumer.result()) == list(range(160))
    result = part.get(part.list(), numpy=True)
    assert (result["twice"] == 2 * result["n"]).all()


def test_a_reader_never_sees_half_a_write(part, another_client, background):
    def write(value):
        part.update(["a", "b"], {field: np.full((2, 2**15), value) for field in "xy"})

    part.put(numbered(2), keys=["a", "b"])
    write(0)
    writer, reader = background(lambda: [write(value) for value in range(40)]), another_client().partition(part.name)
    while True:
        result = reader.get(["a", "b"], ["x", "y"], numpy=True)
        assert result["x"].min() == result["x"].max() == result["y"].min() == result["y"].max()
        if writer.done():
            break
    writer.result()


def test_closing_a_client_releases_its_leases_and_ends_its_waits(part, another_client, background):
    ids = part.put(numbered(2))
    with another_client() as leaving:
        theirs = leaving.partition(part.name)
        batch = take(theirs, "work", ["n"], 2)
        waiting = background(theirs.take, "work", ["n"], 2)
        await_waiters(part, "work")
    for call in (waiting.result, batch.commit, theirs.count):
        with pytest.raises(headrace.Unavailable, match="closed"):
            call()
    assert take(part, "work", ["n"], 2).rows == ids


def test_partitions_and_batches_keep_their_client_alive(part, shared_service):
    part.put(numbered(1))
    batch = take(headrace.connect(shared_service.address).partition(part.name), "work", ["n"], 1)
    gc.collect(0)
    batch.commit({"x": [1]})
    assert part.status().tasks["work"].finished == 1


def test_a_pickled_client_is_an_equal_client(client, part):
    with pickle.loads(pickle.dumps(client)) as twin:
        twin.partition(part.name).put(numbered(1))
    assert pickle.loads(pickle.dumps(part)).count() == part.count() == 1


def test_a_driver_chooses_rows_and_a_worker_reads_and_commits_them(part, processes):
    ids = part.put({"x": np.ones((4, 2**16))})
    batch = take(part, "work", ["x"], 4, lazy=True)
    message = pickle.dumps(batch.select([1, 3]))
    assert len(message) < 2**12
    worker = processes.start(
        """
        import pickle, sys
        batch = pickle.loads(bytes.fromhex(sys.argv[1]))
        batch.commit({"sum": batch["x"].sum(axis=1)})
        """,
        message.hex(),
    )
    assert worker.wait() == 0
    assert plain(part.get(ids[1::2], "sum", numpy=True)["sum"]) == [2**16] * 2
    assert part.status().tasks["work"].leased == 2  # the worker's exit did not end the driver's lease
    batch.select([0, 2]).commit()


def test_a_lazy_batch_cannot_read_once_its_rows_are_gone(part):
    part.put(numbered(1), keys=["a"])
    batch = take(part, "work", ["n"], 1, lazy=True)
    part.clear()
    part.put(numbered(1, 5), keys=["a"])
    with pytest.raises(headrace.StaleHandle):
        batch["n"]


def test_a_killed_workers_rows_go_to_one_that_waits(part, worker, background):
    ids = part.put(numbered(4))
    part.seal()
    doomed = worker("""
        batch = part.take("work", ["n"], 4, numpy=True)
        batch.select([0]).commit()
        print("holding")
        input()
    """)
    assert doomed.stdout.readline() == "holding\n"
    assert f"pid {doomed.pid}" in blocked(part, "work", ["n"], 4)
    waiting = background(take, part, "work", ["n"], 4, timeout=30)
    await_waiters(part, "work")
    doomed.kill()
    assert waiting.result().rows == ids[1:]


def test_a_worker_killed_while_it_waits_takes_no_rows_with_it(part, worker):
    doomed = worker("part.take('work', ['n'], 2, numpy=True)")
    await_waiters(part, "work")
    doomed.kill()
    ids = part.put(numbered(2))
    assert take(part, "work", ["n"], 2, timeout=30).rows == ids


def test_a_worker_keeps_its_lease_without_doing_anything(serve, processes):
    service = serve(host_timeout=0.1)
    with headrace.connect(service.address) as client:
        part = client.partition("train")
        part.put(numbered(1))
        source = "batch = part.take('work', ['n'], 1, numpy=True); print('holding'); input(); batch.commit()"
        busy = processes.start(OPEN + source, service.address, part.name)
        assert busy.stdout.readline() == "holding\n"
        busy.send_signal(signal.SIGSTOP)
        blocked(part, "work", ["n"], 1, timeout=0.4)
        busy.send_signal(signal.SIGCONT)
        busy.communicate("\n")
        assert part.status().tasks["work"].finished == 1


def test_an_interrupted_take_leaves_the_client_fit_for_use(part, worker):
    interrupted = worker("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            part.take("work", ["n"], 2, numpy=True)
        except KeyboardInterrupt:
            part.put({"n": [0, 1]})
            print(part.take("work", ["n"], 2, numpy=True, timeout=30)["n"])
    """)
    await_waiters(part, "work")
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.stdout.read() == "[0, 1]\n"


def test_forked_children_work_beside_their_parent_and_leave_its_lease_alone(part, worker):
    ids = part.put(numbered(21))
    parent = worker("""
        stream = part.stream("work", ["n"], 1, numpy=True)
        mine = next(stream)
        for _ in range(2):
            if os.fork() == 0:
                for _ in range(10):
                    part.take("work", ["n"], 1, numpy=True).commit({"by": [os.getpid()]})
                sys.exit()  # with all of Python's clean-up
        assert [os.wait()[1], os.wait()[1]] == [0, 0]
        mine.commit({"by": [os.getpid()]})
    """)
    assert parent.wait() == 0
    by = part.get(ids, "by", numpy=True)["by"]
    assert (by[0], len(set(by))) == (parent.pid, 3)


def test_a_forked_child_does_not_keep_its_dead_parents_lease_alive(part, worker):
    ids = part.put(numbered(1))
    parent = worker("""
        batch = part.take("work", ["n"], 1, numpy=True)
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    assert take(part, "work", ["n"], 1, timeout=30).rows == ids
