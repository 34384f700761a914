"""Many blobs to a file, and their space coming back, with holes and without."""

import errno
import itertools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import headrace
from headrace.settings import KIB, MIB
from headrace.store import disk as disk_module
from headrace.store import packs, tidying
from headrace.store.disk import Disk
from headrace.store.records import scan
from tests.faults.support import flip, tree
from tests.fixtures.make import FIXTURES
from tests.store.test_backends import read, write
from tests.support import eventually


def value(blob, size=20 * KIB):
    return random.Random(blob).randbytes(size)


def whole(disk, blobs, size=20 * KIB):
    return all(read(disk, blob, (0, size)) == [value(blob, size)] for blob in blobs)


def on_disk(folder):
    try:
        return sum(path.stat().st_blocks * 512 for path in folder.iterdir())
    except FileNotFoundError:
        return on_disk(folder)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens the folder, with packs of 1 MiB."""
    monkeypatch.setattr(disk_module, "PACK_BYTES", MIB)
    monkeypatch.setattr(tidying, "TURN_SECONDS", 0.01)
    opened = []

    def start(folder=tmp_path, **options):
        opened.append(Disk(folder, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture
def no_holes(monkeypatch):
    monkeypatch.setattr(packs, "punch_hole", lambda *_: False)


def test_a_reader_who_keeps_up_causes_no_file_for_each_write(start, tmp_path):
    disk, names = start(), set()
    for blob in range(1, 1001):
        write(disk, blob, value(blob, KIB))
        names.update(os.listdir(tmp_path))
        disk.delete(blob)
    assert len(names) < 10
    eventually(lambda: not os.listdir(tmp_path))


@pytest.mark.parametrize("holes", [True, False])
@pytest.mark.parametrize("size", [KIB, 300 * KIB])
def test_a_few_survivors_do_not_keep_the_space_of_the_rest(start, tmp_path, request, holes, size):
    if not holes:
        request.getfixturevalue("no_holes")
    disk, blobs = start(), range(1, 6 * MIB // size)
    for blob in blobs:
        write(disk, blob, value(blob, size))
    disk.close()
    disk, survivors = start(), blobs[3::4]
    for blob in set(blobs) - set(survivors):
        disk.delete(blob)
    eventually(lambda: on_disk(tmp_path) < 2 * MIB)
    assert whole(disk, survivors, size)
    disk.close()
    disk = start()
    assert set(disk.inventory()) == set(survivors) and whole(disk, survivors, size)


def test_reads_and_deletes_go_on_while_blobs_move(start, no_holes, monkeypatch):
    monkeypatch.setattr(tidying, "QUIET_SECONDS", 0)
    disk = start()

    def work(first):
        kept, chance = [], random.Random(first)
        for blob in range(first, first + 300):
            write(disk, blob, value(blob))
            kept.append(blob)
            if len(kept) > 5:
                disk.delete(kept.pop(chance.randrange(6)))
            if blob % 20 == 0:
                disk.reclaim()
            assert whole(disk, kept[:2])
        return kept

    with ThreadPoolExecutor(4) as pool:
        kept = list(itertools.chain(*pool.map(work, range(1000, 5000, 1000))))
    disk.close()
    disk = start()
    assert set(disk.inventory()) == set(kept) and whole(disk, kept)


def test_a_kill_at_any_point_of_a_rewrite_loses_nothing(start, tmp_path, no_holes, monkeypatch):
    """What a kill would leave is copied before each system call that changes a file, and halfway through each write."""
    monkeypatch.setattr(tidying, "TURN_SECONDS", 3600)
    monkeypatch.setattr(tidying, "MOVE_BYTES", 100 * KIB)
    disk, survivors, moments = start(folder := tmp_path / "blobs"), range(2, 20, 3), []
    for blob in range(1, 20):
        disk.write(blob, 20 * KIB, [(0, memoryview(value(blob)))], b"note %d" % blob)
    for blob in set(range(1, 20)) - set(survivors):
        disk.delete(blob)

    def watched(real, halved=False):
        def call(target, *rest, **named):
            if halved and len(rest[0]) > 1:
                real(target, rest[0][: len(rest[0]) // 2], rest[1])
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return real(target, *rest, **named)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((os, "pwrite"), (os, "fsync"), (os, "truncate"), (Path, "unlink")):
            patch.setattr(owner, name, watched(getattr(owner, name), halved=name == "pwrite"))
        disk.reclaim()
    assert len(moments) > 20 and on_disk(folder) < 140 * KIB
    for moment in moments:
        for _ in range(2):  # the second start finds what the first has made of it
            disk = start(moment)
            assert {blob: b"note %d" % blob for blob in survivors}.items() <= disk.notes().items()
            for unknown in disk.inventory().keys() - set(survivors):
                disk.delete(unknown)
            disk.reclaim()
            assert whole(disk, survivors)
            disk.close()
        assert on_disk(moment) < 160 * KIB


def test_a_rewrite_needs_room_for_only_one_blob(start, tmp_path, no_holes, monkeypatch):
    monkeypatch.setattr(tidying, "TURN_SECONDS", 3600)
    disk, real = start(), os.pwrite
    for blob in range(1, 41):
        write(disk, blob, value(blob))
    limit = sum(path.stat().st_size for path in tmp_path.iterdir()) + 21 * KIB

    def pwrite(fd, data, at):
        if sum(path.stat().st_size for path in tmp_path.iterdir()) + at + len(data) - os.fstat(fd).st_size > limit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, data, at)

    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(headrace.OutOfSpace, match="No space"):
        write(disk, 50, value(50, 250 * KIB))
    for blob in range(1, 41, 2):
        disk.delete(blob)
    disk.reclaim()
    write(disk, 50, value(50, 250 * KIB))
    assert whole(disk, range(2, 41, 2)) and whole(disk, [50], 250 * KIB)


def test_a_blob_written_again_wins_over_its_earlier_self(start, tmp_path, monkeypatch):
    monkeypatch.setattr(tidying, "TURN_SECONDS", 3600)
    disk = start()
    write(disk, 1, b"old")
    disk.delete(1)
    write(disk, 1, b"new")
    assert read(Disk(tmp_path, read_only=True), 1, (0, 3)) == [b"new"]


def test_gaps_take_no_room_and_notes_come_back(start, tmp_path):
    disk = start(fsync=True)
    disk.write(1, 3 * MIB, [(5, memoryview(b"a")), (2 * MIB, memoryview(b"kept"))], b"notes")
    disk.write(2, MIB, [], b"all shared")
    disk.close()
    disk = start()
    assert (disk.inventory(), disk.notes()) == ({1: 3 * MIB, 2: MIB}, {1: b"notes", 2: b"all shared"})
    assert read(disk, 1, (2 * MIB - 1, 6), (4, 2)) + read(disk, 2, (0, 2)) == [b"\0kept\0", b"\0a", b"\0\0"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < KIB


def test_a_damaged_header_costs_only_its_own_blob(start, tmp_path):
    write(disk := start(tmp_path / "inner"), 9, b"a pack inside a value")
    [inner] = (tmp_path / "inner").iterdir()
    disk = start(folder := tmp_path / "blobs")
    for blob in (1, 2, 3):
        write(disk, blob, inner.read_bytes())
    disk.close()
    [pack] = folder.iterdir()
    second = list(scan(pack))[1][0]
    for at in range(second.body):
        flip(pack, second.start + at)
        assert set(Disk(folder, read_only=True).inventory()) == ({1, 2, 3} if at == 4 else {1, 3})
        flip(pack, second.start + at)


def test_damage_is_still_reported_after_a_move(start, tmp_path, no_holes):
    disk = start()
    for blob in (1, 2, 3):
        write(disk, blob, value(blob))
    flip(old := next(tmp_path.iterdir()), -1)
    disk.delete(1)
    disk.reclaim()
    assert not old.exists() and whole(disk, [2])
    with pytest.raises(headrace.CorruptData, match="checksum"):
        whole(disk, [3])


def test_reading_only_changes_nothing(start, tmp_path):
    folder = shutil.copytree(FIXTURES / "format1/state/blobs", tmp_path / "blobs")
    old = {int(path.name[:16], 16): path.read_bytes() for path in folder.iterdir()}
    disk = start(folder)
    write(disk, 1, b"whole")
    write(disk, 2, b"cut short by a crash")
    disk.close()
    [pack] = folder.glob("pack-*")
    os.truncate(pack, pack.stat().st_size - 1)
    before, disk = tree(folder), start(folder, read_only=True)
    assert {blob: read(disk, blob, (0, size))[0] for blob, size in disk.inventory().items()} == {**old, 1: b"whole"}
    with pytest.raises(headrace.InvalidArgument, match="only for reading"):
        write(disk, 3, b"x")
    disk.delete(1)
    disk.reclaim()
    disk.close()
    assert tree(folder) == before

    disk = start(folder)
    for blob in old:
        disk.delete(blob)
    eventually(lambda: list(folder.iterdir()) == [pack])


@pytest.mark.parametrize("fails", [False, True])
def test_writers_who_come_during_a_flush_share_the_next(start, tmp_path, monkeypatch, fails):
    disk, flushes, go = start(fsync=True), [], threading.Event()
    write(disk, 100, b"first")
    [pack] = tmp_path.iterdir()

    def fsync(_):
        flushes.append(None)
        go.wait()
        if fails and len(flushes) == 1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fsync)
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(write, disk, blob, value(blob)) for blob in range(1, 9)]
        eventually(lambda: len(list(scan(pack))) == 9)
        early = [each for each in writes if each.done()]
        go.set()
    assert not early and len(flushes) <= 2
    assert [isinstance(each.exception(), headrace.OutOfSpace) for each in writes] == [fails] * 8
    write(disk, 9, value(9))
    disk.close()
    assert set(start().inventory()) == {100, 9, *([] if fails else range(1, 9))}
