"""Scenarios that test_memory.py runs where the folder given is a file system of 4 MiB."""

import itertools
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import headrace
from headrace.client import checkpoint
from headrace.settings import GIB, KIB, MIB
from tests.faults.support import checked, connected, contents, kill, rows
from tests.support import eventually

# A compaction waits before it removes the old journal, for as long as this file exists.
LINGERING = """
import os, sys, time
from headrace.service import journal

journal.COMPACT_FROM_BYTES = 32768

def watch(event, arguments):
    while event == "os.remove" and str(arguments[0]).endswith("journal-0") and os.path.exists(__file__):
        time.sleep(0.005)

sys.addaudithook(watch)
"""


def refusal(call, *arguments):
    try:
        call(*arguments)
    except headrace.OutOfSpace as error:
        assert "No space left on device" in str(error), error
        return True
    return False


def fill(train):
    """Returns the rows that were accepted."""
    return list(itertools.takewhile(lambda number: not refusal(train.put, rows([number], 100 * KIB)), range(1000)))


def take_the_rest(disk):
    with open(disk / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(4 * MIB))


def drain(train, expected):
    seen = []
    for _ in expected:
        batch = train.take("update", ["n", "x"], 1, numpy=True, timeout=30)
        seen += checked(batch)
        batch.commit()
    assert seen == expected and len(expected) > 5
    train.put(rows([1000], 100 * KIB))
    assert contents(train) == [1000]


def spill(disk):
    with connected(headrace.serve(capacity_bytes=MIB, spill_dir=disk)) as client:
        train = client.partition("train", tasks=["update"])
        drain(train, fill(train))


def state(disk):
    """It even restarts, with not a byte to spare."""
    service = headrace.serve(state_dir=disk / "state")
    with connected(service) as client:
        train = client.partition("train", tasks=["update"])
        accepted = fill(train)
        kill(service)
        take_the_rest(disk)
        with headrace.serve(state_dir=disk / "state"):
            drain(train, accepted)


def journal(disk):
    """Three times the disk passes through a journal that is too small ever to compact by size."""
    with connected(headrace.serve(state_dir=disk)) as client:
        train = client.partition("train")
        train.put(rows([0]))
        for turn in range(600):
            train.update([0], tags=[{"turn": turn, "note": "x" * 20 * KIB}])
        assert (train.list()[0]["turn"], contents(train)) == (599, [0])


def train_past_a_full_disk(client):
    """Three times the disk becomes history. The newest of it stays, and so do the marked rows."""
    train = client.partition("train", tasks=["update"])
    for number in range(123):
        if number % 10 == 0:
            client.mark("step")
        train.put(rows([number], 100 * KIB), timeout=30)
        train.take("update", ["n"], 1, numpy=True, timeout=30).commit({"y": np.full((1, 100), number)})
    ids = sorted(train.list(history=True))
    assert 10 < train.count(history=True) < 60, ids
    assert checked(train.get(ids[-8:], ["n", "x"], history=True, numpy=True)) == list(range(115, 123))
    client.rewind("step", tasks=["update"])
    assert contents(train) == [120, 121, 122]
    return train


def history_spilled(disk):
    with connected(headrace.serve(capacity_bytes=MIB, spill_dir=disk, history_bytes=GIB)) as client:
        train_past_a_full_disk(client)


def history_in_state(disk):
    """When marked rows alone fill the disk, puts fail and no marked row goes."""
    with connected(headrace.serve(capacity_bytes=8 * MIB, state_dir=disk, fsync=True, history_bytes=GIB)) as client:
        train = train_past_a_full_disk(client)
        accepted = fill(train)
        client.mark("full")
        train.delete(list(train.list()))
        assert refusal(train.put, rows([1000], 100 * KIB))
        client.rewind("full")
        assert contents(train) == [120, 121, 122, *accepted] and len(accepted) > 10


def history_elsewhere(disk):
    ledger = headrace.serve(store=False, state_dir=disk / "ledger", history_bytes=GIB)
    with connected(ledger) as client, headrace.serve(join=ledger.address, state_dir=disk / "store"):
        train_past_a_full_disk(client)


def history_and_journal(disk):
    """The history has all the room when the journal needs more."""
    with connected(headrace.serve(state_dir=disk, history_bytes=GIB)) as client:
        train = client.partition("train")
        for number in range(16):
            train.delete(train.put(rows([number], 100 * KIB)))
        take_the_rest(disk)
        train.put(None, tags=[{"note": "x" * 350 * KIB}])
        assert train.count() == 1 < train.count(history=True) < 17


def history_during_compaction(disk):
    """The disk fills while the new journal has begun, and the old one still has its room."""
    with tempfile.TemporaryDirectory() as hooks:
        (hook := Path(hooks, "sitecustomize.py")).write_text(LINGERING)
        sys.path.insert(0, hooks)  # the service inherits it
        with connected(headrace.serve(state_dir=disk, spill_dir=disk, history_bytes=GIB)) as client:
            train = client.partition("train")
            for number in range(14):
                train.delete(train.put(rows([number], 100 * KIB)))
            train.put(rows([20]), tags={"note": "x" * 32 * KIB})
            eventually((disk / "snapshot-1").exists)
            take_the_rest(disk)
            train.put(rows([21]))
            assert contents(train) == [20, 21]
            hook.unlink()


def history_during_save(disk):
    """The save has yet to read the history, so to forget more of it would bring no room."""
    go_on, write = threading.Event(), checkpoint._write
    checkpoint._write = lambda *arguments: go_on.wait(30) and write(*arguments)
    service = headrace.serve(state_dir=disk, spill_dir=disk, history_bytes=GIB)
    with connected(service) as client, tempfile.TemporaryDirectory() as elsewhere, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        for number in range(20):
            train.delete(train.put(rows([number], 100 * KIB)))
        saving = client.save(Path(elsewhere, "saved"), wait=False)
        take_the_rest(disk)
        putting = pool.submit(train.put, rows([20], 100 * KIB))
        eventually(lambda: train.count(history=True) < 20)
        wait([putting], 0.5)  # time enough to forget all
        go_on.set()
        assert (saving.result(), putting.result()) == (None, [20]) and train.count(history=True) > 10


def reads(disk):
    """Even when the journal can have no more room."""
    with connected(headrace.serve(state_dir=disk)) as client:
        train = client.partition("train")
        train.put(rows([0]))
        client.mark("kept")
        take_the_rest(disk)
        assert any(refusal(client.partition, str(number).zfill(1000)) for number in range(2000))
        assert any(refusal(train.advance) for _ in range(2000))
        for _ in range(10):  # these steps cannot be refused
            headrace.connect(client.address).close()
        assert (client.marks(), contents(train)) == (["kept"], [0])


def save(disk):
    with headrace.connect() as client:
        train = client.partition("train")
        train.put(rows([0], MIB))
        client.save(disk / "saved")
        train.put(rows([1, 2, 3], MIB))
        assert refusal(client.save, disk / "saved")
        assert ([path.name for path in disk.iterdir()], contents(train)) == (["saved"], [0, 1, 2, 3])
        client.load(disk / "saved")
        assert contents(train) == [0]


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("survived")
