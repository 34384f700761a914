"""A file for each blob. It is read and written with system calls, never mapped, so a full disk is an error."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from headrace.errors import CorruptData, NotFound, OutOfSpace
from headrace.settings import MIB
from headrace.store.backend import Pieces

_BLOB_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)-([0-9a-f]{8})")


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_synced(path: Path, data: bytes | bytearray | memoryview, mode: int = 0o666) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def swap_in(draft: Path, folder: Path) -> None:
    """Between the two renames the previous folder is at `.old`, where a load looks for it."""
    old = beside(folder, "old")
    sync_folder(draft)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync_folder(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def _checksum(size: int, pieces: Pieces) -> int:
    """Of the file as it will read back, with zeros between the pieces."""
    checksum = end = 0
    for offset, data in (*pieces, (size, memoryview(b""))):
        for at in range(end, offset, MIB):
            checksum = zlib.crc32(bytes(min(MIB, offset - at)), checksum)
        checksum, end = zlib.crc32(data, checksum), offset + len(data)
    return checksum


class Disk:
    """A file's name holds its size and CRC-32, so that the next process can tell one that is cut short or damaged."""

    shared = False
    _checksum = staticmethod(_checksum)

    def __init__(self, folder: Path, fsync: bool = False) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder, self._fsync = folder, fsync
        self._paths: dict[int, str] = {}
        self._unchecked: dict[int, int] = {}  # checksums of an earlier process's blobs, until their first read
        if fsync:
            sync_folder(folder.parent)

    def write(self, blob: int, size: int, pieces: Pieces) -> None:
        path = f"{self._folder}/{blob:016x}-{size}-{self._checksum(size, pieces):08x}"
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
        self._paths[blob] = path

    def read(self, blob: int, pieces: Pieces) -> None:
        if (path := self._paths.get(blob)) is None:
            raise NotFound(f"{self._folder} has no blob {blob:016x}")
        try:
            with open(path, "rb", buffering=0) as file:
                if (expected := self._unchecked.get(blob)) is not None:
                    found = 0
                    while data := file.read(MIB):
                        found = zlib.crc32(data, found)
                    if found != expected:
                        raise CorruptData(f"{path} is damaged: its checksum does not match")
                    self._unchecked.pop(blob, None)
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
        self._unchecked.pop(blob, None)
        if (path := self._paths.pop(blob, None)) is not None:
            with suppress(OSError):  # the next start removes whatever no row needs
                os.unlink(path)

    def inventory(self) -> dict[int, int]:
        sizes = {}
        for entry in os.scandir(self._folder):
            if match := _BLOB_NAME.fullmatch(entry.name):
                if entry.stat().st_size == int(match[2]):
                    blob = int(match[1], 16)
                    sizes[blob], self._paths[blob], self._unchecked[blob] = int(match[2]), entry.path, int(match[3], 16)
                else:
                    os.unlink(entry.path)
        return sizes

    def close(self) -> None:
        pass


class ScratchDisk(Disk):
    """A folder of this process's own under `parent`. It goes on close, or else when the next one starts there."""

    _checksum = staticmethod(lambda size, pieces: 0)  # no later process reads these files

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
