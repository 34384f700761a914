"""The moments of the journal's life that a kill from outside cannot aim at."""

import asyncio
import os
from pathlib import Path

import pytest

from headrace.ledger import Caller, Ledger
from headrace.protocol.commands import NewRows, Put
from headrace.service.journal import Journal
from headrace.store.disk import Disk


class Crash(BaseException):
    pass


def put_a_row(folder, call, fsync=False):
    """Returns the journal, and how many rows there are now."""
    ledger = Ledger()
    journal = Journal(folder, ledger, fsync)
    journal.append(ledger.attach(call, "worker", 0.0).facts)
    journal.append(ledger.handle(Caller(call, 0, 1), Put(partition="train", rows=NewRows(1)), 0.0).facts)
    return journal, len(ledger.state.partitions["train"].rows)


@pytest.mark.parametrize("step", range(5))
def test_a_crash_at_any_step_of_a_compaction_loses_nothing(tmp_path, monkeypatch, step):
    asyncio.run(put_a_row(tmp_path, 1)[0].compact())
    journal, steps = put_a_row(tmp_path, 2)[0], iter(range(9))

    def counted(real):
        def call(*arguments):
            if next(steps) == step:
                raise Crash
            return real(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(Crash):
        for owner, name in ((os, "fsync"), (Path, "rename"), (Path, "unlink")):
            patch.setattr(owner, name, counted(getattr(owner, name)))
        asyncio.run(journal.compact())
    assert put_a_row(tmp_path, 3)[1] == 3
    assert sorted(name.partition("-")[0] for name in os.listdir(tmp_path)) == ["journal", "progress", "snapshot"]


@pytest.mark.parametrize("fsync", [False, True])
def test_fsync_reaches_a_blob_its_folder_and_the_journal(tmp_path, monkeypatch, fsync):
    journal, disk, synced = put_a_row(tmp_path, 1, fsync)[0], Disk(tmp_path / "blobs", fsync), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(Path(os.readlink(f"/proc/self/fd/{fd}")).name))
    disk.write(1, 1, [(0, memoryview(b"x"))])
    asyncio.run(journal.commit())
    disk.close()
    assert synced == (["pack-00000001", "blobs", "journal-0"] if fsync else ["journal-0"])
