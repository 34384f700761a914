"""Which record is each blob's. No file holds this: a process learns it from the headers in the packs."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from headrace.errors import CorruptData
from headrace.store.checked import Mismatch
from headrace.store.packs import Pack
from headrace.store.records import Record, scan

Place = tuple[Pack, Record]


class Catalog:
    def __init__(self, paths: Iterable[Path]) -> None:
        """Changes no file."""
        self.blobs: dict[int, Place] = {}
        self.packs: set[Pack] = set()
        self.dead: deque[Place] = deque()  # which their packs still take for live
        self.last_serial = 0
        self._lock = threading.Lock()
        self._notes: dict[Record, bytes | CorruptData] = {}
        for path in paths:
            self._load(Pack(path))

    def _load(self, pack: Pack) -> None:
        self.packs.add(pack)
        for record, is_live in scan(pack.path):
            self.last_serial = max(self.last_serial, record.serial)
            if not is_live:
                pack.unburied.append(record)  # again, to learn where the holes are
                continue
            pack.records[record.start] = record
            # Of two copies, a crash can have harmed only the one that was being made.
            other = self.blobs.get(record.blob, (pack, record))[1]
            if (record.serial, -record.moves) >= (other.serial, -other.moves):
                self.add(pack, record)
            else:
                self.dead.append((pack, record))
        pack.end = pack.path.stat().st_size
        pack.unused = pack.end - sum(record.length for record in pack.records.values())
        if noted := [record for record in pack.records.values() if record.notes_size]:
            fd = os.open(pack.path, os.O_RDONLY)
            try:
                self._notes.update({record: _notes_of(pack, record, fd) for record in noted})
            finally:
                os.close(fd)

    def take_notes(self) -> dict[int, bytes | CorruptData]:
        notes, self._notes = self._notes, {}
        serials = {blob: record.serial for blob, (_, record) in self.blobs.copy().items()}
        # The original comes last, and so wins over a copy.
        in_order = sorted(notes, key=lambda record: -record.moves)
        return {record.blob: notes[record] for record in in_order if serials.get(record.blob) == record.serial}

    def add(self, pack: Pack, record: Record) -> None:
        with self._lock:
            if (old := self.blobs.get(record.blob)) is not None:
                self.dead.append(old)
            self.blobs[record.blob] = pack, record

    def remove(self, blob: int) -> None:
        with self._lock:
            if (old := self.blobs.pop(blob, None)) is not None:
                self.dead.append(old)

    def move(self, record: Record, copy: Place) -> bool:
        """False if the blob has been deleted meanwhile."""
        with self._lock:
            if (found := self.blobs.get(record.blob)) is None or found[1] is not record:
                self.dead.append(copy)
                return False
            self.blobs[record.blob] = copy
            return True


def _notes_of(pack: Pack, record: Record, fd: int) -> bytes | CorruptData:
    try:
        return record.notes(fd)
    except Mismatch as problem:
        return CorruptData(f"{pack.path} is damaged: {problem}")
    except OSError as error:
        return CorruptData(f"cannot read {pack.path}: {error.strerror}")
