"""Large files that records are appended to. Writers that meet at one share its flushes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from headrace.settings import MIB
from headrace.store.files import drop_cached, punch_hole, sync_folder, write_at
from headrace.store.mapping import PAGE
from headrace.store.records import DEAD, MARKER, Record


class Pack:
    """Only its lane adds to it, until it is sealed. Only whoever is tidying takes from it."""

    def __init__(self, path: Path, fd: int | None = None) -> None:
        self.path, self._fd = path, fd
        self.records: dict[int, Record] = {}  # the live ones, by start
        self.end = 0
        self.unused = 0  # bytes that are in no live record
        self.unburied: list[Record] = []  # dead, which the file does not show yet
        self.written_at = self.freed_at = 0.0
        self._holes: dict[int, int] = {}  # sizes, by start
        self._punched = 0
        self._flushing, self._flushed = threading.Lock(), 0
        self._failure: OSError | None = None
        self._fsync = False  # whether a flush must reach the disk

    @classmethod
    def create(cls, path: Path, fsync: bool) -> Pack:
        pack = cls(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        pack._fsync, pack.written_at = fsync, time.monotonic()
        return pack

    @property
    def is_sealed(self) -> bool:
        return self._fd is None

    @property
    def is_broken(self) -> bool:
        return self._failure is not None

    @property
    def live(self) -> int:
        return self.end - self.unused

    @property
    def waste(self) -> int:
        return self.unused - self._punched

    # Writing

    def append(self, record: Record, body: Iterable[bytes | memoryview]) -> None:
        assert self._fd is not None
        at = record.start = self.end
        self.written_at, parts = time.monotonic(), iter(body)
        try:
            write_at(self._fd, first := record.header() + next(parts, b""), at)
            at += len(first)
            for part in parts:
                write_at(self._fd, part, at)
                at += len(part)
        except OSError:
            try:
                os.ftruncate(self._fd, self.end)
            except OSError as error:
                self._failure = error  # a shorter record would leave some of this one behind it
            raise
        self.records[record.start], self.end = record, at

    def flush(self, up_to: int) -> None:
        """One flush serves all who came while the one before it ran."""
        with self._flushing:
            if self._flushed < up_to:
                self._flush()

    def _flush(self) -> None:
        if self._failure is not None:  # the kernel reports a lost write only once
            raise OSError(self._failure.errno, self._failure.strerror)
        assert self._fd is not None
        end = self.end
        try:
            if not self._fsync:
                os.close(os.dup(self._fd))  # NFS sends the bytes on, and reports a full disk, at any close
            else:
                os.fsync(self._fd)
                if not self._flushed:
                    sync_folder(self.path.parent)
                if end // MIB > self._flushed // MIB:
                    drop_cached(self._fd, end)  # the store has them too, and reused pages cost less than fresh ones
        except OSError as error:
            self._failure = error
            raise
        self._flushed = end

    def seal(self) -> None:
        with self._flushing:
            if self._fd is not None:
                with suppress(OSError):  # those who wait for the flush hear of it
                    if self._flushed < self.end:
                        self._flush()
                with suppress(OSError):
                    os.close(self._fd)
                self._fd = None

    # Giving space back

    def drop(self, record: Record) -> None:
        del self.records[record.start]
        self.unused += record.length

    def bury(self) -> None:
        """Marks the dead, so that the next process passes them over. Their headers stay, to lead it to the rest."""
        dead, self.unburied = [record for record in self.unburied if record.start < self.end], []
        with self.path.open("r+b", buffering=0) as file:
            for record in dead:
                with suppress(OSError):  # some file systems need room even for this
                    os.pwrite(file.fileno(), DEAD, record.start + len(MARKER))
                first, last = -(-(record.start + record.body) // PAGE) * PAGE, record.end // PAGE * PAGE
                if first < last and punch_hole(file.fileno(), first, last - first):
                    self._holes[first] = last - first
                    self._punched += last - first

    def cut_tail(self) -> None:
        """Of a sealed pack that has live records."""
        if (end := next(reversed(self.records.values())).end) < self.end:
            os.truncate(self.path, end)
            self.end, self.unused = end, self.unused - (self.end - end)
            self._holes = {start: size for start, size in self._holes.items() if start < end}
            self._punched = sum(self._holes.values())

    def body_of(self, record: Record, fd: int) -> Iterator[bytes]:
        """Unchecked: damage moves with the checksums that show it. Bytes that the file has lost become zeros."""
        for at in range(record.start + record.body, record.end, MIB):
            yield os.pread(fd, size := min(MIB, record.end - at), at).ljust(size, b"\0")


class Lane:
    """Appends to one pack until that is full, and then starts another."""

    def __init__(self, new_pack: Callable[[], Pack], pack_bytes: int) -> None:
        self._new_pack, self._pack_bytes = new_pack, pack_bytes
        self._lock = threading.Lock()
        self.pack: Pack | None = None

    def append(self, record: Record, body: Iterable[bytes | memoryview]) -> Pack:
        with self._lock:
            if self.pack is not None and (self.pack.end >= self._pack_bytes or self.pack.is_broken):
                self._seal()
            if self.pack is None:
                self.pack = self._new_pack()
            self.pack.append(record, body)
            return self.pack

    def seal(self) -> None:
        with self._lock:
            self._seal()

    def _seal(self) -> None:
        if self.pack is not None:
            self.pack.seal()
            self.pack = None
