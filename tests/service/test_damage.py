"""Files that were damaged by something other than a crash: a journal that lost its end, and bits that flip."""

import asyncio
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

import headrace
from headrace.ledger import Ledger
from headrace.service import journal as journal_module
from headrace.service import progress
from headrace.service.journal import Journal, read_records, record
from headrace.settings import KIB, MIB
from headrace.store.checked import BLOCK
from headrace.store.disk import Disk, ScratchDisk
from tests.faults.support import checked, contents, flip, kill, rows, tree
from tests.fixtures.make import FIXTURES
from tests.service.test_journal import put_a_row
from tests.store.test_backends import read, write
from tests.support import eventually


def harm(journal, how):
    data, bodies = journal.read_bytes(), list(read_records(journal))
    half = b"".join(map(record, bodies[: len(bodies) // 2]))
    if how == "missing":
        return journal.unlink()
    harmed = {
        "emptied": b"",
        "cut": half + b"\xff",
        "cut between records": half,
        "zeroed": half.ljust(len(data), b"\0"),
    }
    return journal.write_bytes(harmed[how])


@pytest.mark.parametrize(
    ("joined", "first_release"),
    [
        (True, False),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in ((False, False), (False, True), (True, True))),
    ],
)
def test_a_journal_that_lost_its_end_is_refused_and_nothing_changes(serve, tmp_path, joined, first_release):
    settings = {"state_dir": tmp_path / "ledger", "store": not joined}
    ledger = serve(**settings)
    if joined:
        serve(join=ledger.address, state_dir=tmp_path / "store")  # it stays, and would join a ledger that came back
    with headrace.connect(ledger.address) as client:
        for number in range(10):
            client.partition("train").put(rows([number]))
        kill(ledger)
    journal = tmp_path / "ledger/journal-0"
    sound = journal.read_bytes()
    if first_release:
        (tmp_path / "ledger" / progress.NAME).unlink()
    for how in ["missing", "emptied", "cut", "cut between records", *([] if first_release else ["zeroed"])]:
        harm(journal, how)
        before = tree(tmp_path)
        with pytest.raises(headrace.CorruptData, match=r"journal-0 is (missing|cut short)"):
            serve(**settings, secret="another secret" if how == "cut" else None)
        assert tree(tmp_path) == before
        journal.write_bytes(sound)
    with headrace.connect(serve(**settings).address) as client:
        assert contents(client.partition("train")) == list(range(10))


def test_an_emptied_journal_after_a_snapshot_is_refused_without_a_note(serve, tmp_path):
    folder = shutil.copytree(FIXTURES / "format1/state", tmp_path / "state")
    harm(folder / "journal-1", "emptied")
    with pytest.raises(headrace.CorruptData, match="journal-1 is cut short"):
        serve(state_dir=folder)
    assert tree(folder / "blobs") == tree(FIXTURES / "format1/state/blobs")


def test_an_older_journal_does_not_pass_for_the_current_one(tmp_path):
    journal = put_a_row(tmp_path, 1)[0]
    older = (tmp_path / "journal-0").read_bytes()
    asyncio.run(journal.compact())
    for path in tmp_path.glob("*-1"):
        path.unlink()
    (tmp_path / "journal-0").write_bytes(older)
    with pytest.raises(headrace.CorruptData, match="snapshot-1 is missing"):
        Journal(tmp_path, Ledger(), False)


@pytest.mark.parametrize("flushed_by", ["nobody", "fsync", "a stop", "time"])
def test_a_power_cut_may_take_only_what_was_not_flushed(tmp_path, monkeypatch, flushed_by):
    journal = Journal(tmp_path, Ledger(), fsync=flushed_by == "fsync")
    for _ in range(10):
        journal.append([])
    if flushed_by == "fsync":
        asyncio.run(journal.commit())
    elif flushed_by == "a stop":
        journal.close()
    elif flushed_by == "time":
        monkeypatch.setattr(journal_module, "FLUSH_SECONDS", 0.01)
        asyncio.run(flush_once(journal))
    harm(tmp_path / "journal-0", "zeroed")
    monkeypatch.setattr(progress, "mount_id", lambda _: "after the reboot")
    if flushed_by == "nobody":
        assert put_a_row(tmp_path, 1)[1] == 1
    else:
        with pytest.raises(headrace.CorruptData, match="cut short"):
            Journal(tmp_path, Ledger(), False)


@pytest.mark.parametrize("power_cut", [True, False])
def test_a_new_snapshot_that_lost_its_end_gives_way_to_the_older_files_after_a_power_cut(
    tmp_path, monkeypatch, power_cut
):
    async def never_flushed(_):
        raise OSError

    monkeypatch.setattr(Journal, "_flush", never_flushed)
    asyncio.run((journal := put_a_row(tmp_path, 1)[0]).compact())
    journal.append([])
    os.truncate(tmp_path / "snapshot-1", (tmp_path / "snapshot-1").stat().st_size - 1)
    if power_cut:
        monkeypatch.setattr(progress, "mount_id", lambda _: "after the reboot")
        assert put_a_row(tmp_path, 2)[1] == 2
    else:
        with pytest.raises(headrace.CorruptData, match="snapshot-1"):
            Journal(tmp_path, Ledger(), False)


async def flush_once(journal):
    flushing = asyncio.create_task(journal.keep_flushing())
    await asyncio.to_thread(eventually, lambda: journal._progress.flushed.offset)
    flushing.cancel()


def test_a_crash_during_the_first_start_is_no_damage(serve, tmp_path):
    Journal(tmp_path, Ledger(), False)  # the identity comes next
    for _ in range(2):
        kill(serve(state_dir=tmp_path, store=False))
    with headrace.connect(serve(state_dir=tmp_path).address) as client:
        assert client.partitions() == []


@pytest.mark.parametrize("durable", [False, True])
def test_a_bit_that_flips_while_the_service_runs_is_never_served(serve, tmp_path, durable):
    folders = {"spill_dir": tmp_path / "spill", **({"state_dir": tmp_path / "state"} if durable else {})}
    with headrace.connect(serve(capacity_bytes=MIB, **folders).address) as client:
        train = client.partition("train")
        ids = train.put(rows(range(90), 10 * KIB))
        [file] = eventually(lambda: client.status().stores[0].spilled_bytes and [*tmp_path.glob("*/*/pack-*")])
        assert contents(train) == list(range(90))
        flip(file, -5 * KIB)
        for wanted in (ids, ids[-1:]):
            with pytest.raises(headrace.CorruptData, match=file.name):
                train.get(wanted, numpy=True)
        assert checked(train.get(ids[:50], numpy=True)) == list(range(50))


@pytest.mark.parametrize("size", [100, BLOCK, 3 * BLOCK + 5])
def test_a_read_fails_exactly_when_it_touches_a_damaged_block(tmp_path, size):
    disk, chance = ScratchDisk(tmp_path), random.Random(size)
    write(disk, 1, data := chance.randbytes(size))
    [file] = tmp_path.glob("*/*-*")
    edges = sorted({min(max(at + by, 0), size) for at in [*range(0, size, BLOCK), size] for by in (-1, 0, 1)})
    for damaged in edges[:-1]:
        flip(file, damaged - size)
        for start, end in itertools.combinations(edges, 2):
            if start // BLOCK <= damaged // BLOCK <= (end - 1) // BLOCK:
                with pytest.raises(headrace.CorruptData, match="checksum"):
                    read(disk, 1, (start, end - start))
            else:
                assert read(disk, 1, (start, end - start)) == [data[start:end]]
        flip(file, damaged - size)
    disk.close()


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_small_read_of_a_large_blob_stays_small(tmp_path, restarted):
    disk = Disk(tmp_path)
    write(disk, 1, data := random.Random(0).randbytes(8 * MIB))
    if restarted:
        disk.close()
        disk = Disk(tmp_path)
    before = bytes_read()
    assert read(disk, 1, (5 * MIB + 7, 100), (5 * MIB, 3)) == [data[5 * MIB + 7 :][:100], data[5 * MIB :][:3]]
    assert bytes_read() - before < 2 * BLOCK
    flip(next(tmp_path.iterdir()), -3 * MIB + 8)
    with pytest.raises(headrace.CorruptData):
        read(disk, 1, (5 * MIB + 7, 100))
    disk.delete(1)
    disk.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("which", [0, 1, 32])
def test_damaged_sums_cost_no_data(tmp_path, which):
    write(disk := Disk(tmp_path), 1, data := random.Random(0).randbytes(2 * MIB))
    disk.close()
    flip(*tmp_path.iterdir(), -2 * MIB - 4 * (33 - which))
    assert read(Disk(tmp_path, read_only=True), 1, (3, 100)) == [data[3:103]]
