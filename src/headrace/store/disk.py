"""A file for each blob. It is read and written with system calls, never mapped, so a full disk is an error."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from headrace.errors import CorruptData, NotFound, OutOfSpace
from headrace.store.backend import Pieces

_BLOB_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)")


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


class Disk:
    """A file's name holds its size, so one that a crash cut short is recognised."""

    def __init__(self, folder: Path, fsync: bool = False) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder, self._fsync = folder, fsync
        self._sizes: dict[int, int] = {}

    def _path(self, blob: int, size: int) -> str:
        return f"{self._folder}/{blob:016x}-{size}"

    def write(self, blob: int, size: int, pieces: Pieces) -> None:
        path = self._path(blob, size)
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                end = 0
                for offset, data in pieces:
                    write_at(fd, data, offset)
                    end = offset + len(data)
                if end != size:
                    os.ftruncate(fd, size)
                if self._fsync:
                    os.fsync(fd)
                    sync_folder(self._folder)
            finally:
                os.close(fd)
        except OSError as error:
            with suppress(OSError):
                os.unlink(path)
            raise OutOfSpace(f"cannot write to {self._folder}: {error.strerror}") from None
        self._sizes[blob] = size

    def read(self, blob: int, pieces: Pieces) -> None:
        path = self._path(blob, self._sizes.get(blob, 0))
        try:
            with open(path, "rb", buffering=0) as file:
                for offset, view in pieces:
                    while view:
                        count = os.preadv(file.fileno(), [view], offset)
                        if not count:
                            raise CorruptData(f"{path} is cut short")
                        view, offset = view[count:], offset + count
        except FileNotFoundError:
            raise NotFound(f"{path} is missing") from None
        except OSError as error:
            raise OutOfSpace(f"cannot read {path}: {error.strerror}") from None

    def delete(self, blob: int) -> None:
        if (size := self._sizes.pop(blob, None)) is not None:
            with suppress(FileNotFoundError):
                os.unlink(self._path(blob, size))

    def inventory(self) -> dict[int, int]:
        for entry in os.scandir(self._folder):
            if match := _BLOB_NAME.fullmatch(entry.name):
                if entry.stat().st_size == int(match[2]):
                    self._sizes[int(match[1], 16)] = int(match[2])
                else:
                    os.unlink(entry.path)
        return dict(self._sizes)

    def close(self) -> None:
        pass


class ScratchDisk(Disk):
    """A folder of this process's own under `parent`. It goes on close, or else when the next one starts there."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        # Held while sweeping and creating, so that nobody sweeps a folder that is made but not yet locked.
        guard = os.open(parent, os.O_RDONLY)
        try:
            fcntl.flock(guard, fcntl.LOCK_EX)
            for orphan in parent.glob("headrace-spill-*/lock"):
                with suppress(OSError), open(orphan) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(orphan.parent)
            folder = Path(tempfile.mkdtemp(prefix="headrace-spill-", dir=parent))
            self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        finally:
            os.close(guard)
        super().__init__(folder)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)
