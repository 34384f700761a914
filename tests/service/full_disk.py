"""Scenarios that test_memory.py runs where the folder given is a file system of 4 MiB."""

import itertools
import sys
from pathlib import Path

import headrace
from headrace.settings import KIB, MIB
from tests.faults.support import checked, connected, contents, kill, rows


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
        with open(disk / "filler", "wb", buffering=0) as filler:
            filler.write(bytes(4 * MIB))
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
    {"spill": spill, "state": state, "journal": journal, "save": save}[sys.argv[1]](Path(sys.argv[2]))
    print("survived")
