"""A file for each blob. It is read and written with system calls, never mapped, so a full disk is an error."""

from __future__ import annotations

import errno
import logging
import os
import re
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from headrace.errors import CorruptData, NotFound, OutOfSpace
from headrace.settings import MIB
from headrace.store.backend import Pieces
from headrace.store.checked import BLOCK, Mismatch, count_of_sums, read_checked, sums_of_file, sums_of_pieces
from headrace.store.locks import PLACE, host_name, place, try_lock

log = logging.getLogger("headrace")

SAVE_SUMS_FROM_BYTES = MIB  # a smaller blob is quickly read whole
_BLOB_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)-([0-9a-f]{8})(?:-([0-9]+)-([0-9a-f]{8}))?")
_SPILL_NAME = re.compile(rf"headrace-spill-(?P<place>{PLACE})-\w+")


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


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def blob_ids(folder: Path) -> set[int]:
    return {int(match[1], 16) for path in folder.glob("*") if (match := _BLOB_NAME.fullmatch(path.name))}


def _size_and_checksum(name: str) -> tuple[int, int]:
    _, size, checksum, *_ = name.split("-")
    return int(size), int(checksum, 16)


class Disk:
    """Every read is checked. A file's name holds its size and CRC-32, so the next process can check it too.
    Notes follow the bytes in the file, and their size and CRC-32 follow in the name.

    The sums of its blocks are in memory. A large blob's also go to `sums_folder`, which spares the next process from
    reading the whole blob to learn them.
    """

    shared = False

    def __init__(
        self, folder: Path, fsync: bool = False, sums_folder: Path | None = None, read_only: bool = False
    ) -> None:
        """With `read_only`, it changes nothing in the folder. Call `inventory` before reading."""
        if not read_only:
            folder.mkdir(mode=0o700, exist_ok=True)
        self._read_only = read_only
        self._folder, self._fsync, self._sums_folder = folder, fsync, sums_folder
        self._names: dict[int, str] = {}
        self._sums: dict[int, Sequence[int]] = {}  # of blobs with several blocks, once they are known to be right
        if fsync:
            sync_folder(folder.parent)

    def write(self, blob: int, size: int, pieces: Pieces, notes: bytes = b"") -> None:
        sums = sums_of_pieces(size, pieces)
        name = f"{blob:016x}-{size}-{sums[-1]:08x}"
        if notes:
            name, pieces = f"{name}-{len(notes)}-{zlib.crc32(notes):08x}", [*pieces, (size, memoryview(notes))]
        path = f"{self._folder}/{name}"
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                end = 0
                for offset, data in pieces:
                    write_at(fd, data, offset)
                    end = offset + len(data)
                if end < size:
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
        self._names[blob] = name
        if size > BLOCK:
            self._sums[blob] = sums
            if (saved := self._sums_path(name)) is not None:
                with suppress(OSError):  # they only save time
                    saved.parent.mkdir(mode=0o700, exist_ok=True)
                    saved.write_bytes(sums)

    def _sums_path(self, name: str) -> Path | None:
        if self._sums_folder is None or _size_and_checksum(name)[0] <= SAVE_SUMS_FROM_BYTES:
            return None
        return self._sums_folder / name

    def read(self, blob: int, pieces: Pieces) -> None:
        if (name := self._names.get(blob)) is None:
            raise NotFound(f"{self._folder} has no blob {blob:016x}")
        path = f"{self._folder}/{name}"
        try:
            with open(path, "rb", buffering=0) as file:
                self._read(blob, name, file.fileno(), pieces)
        except Mismatch as problem:
            raise CorruptData(f"{path} is damaged: {problem}") from None
        except FileNotFoundError:
            raise NotFound(f"{path} is missing") from None
        except OSError as error:
            kind = CorruptData if error.errno == errno.EIO else OutOfSpace
            raise kind(f"cannot read {path}: {error.strerror}") from None

    def _read(self, blob: int, name: str, fd: int, pieces: Pieces) -> None:
        size, checksum = _size_and_checksum(name)
        sums = self._sums.get(blob) if size > BLOCK else (0, checksum)
        if sums is None:
            if (saved := self._sums_path(name)) is not None:
                with suppress(OSError, ValueError, Mismatch):  # the saved sums may be what is damaged
                    sums = array("I", saved.read_bytes())
                    if len(sums) == count_of_sums(size) and sums[-1] == checksum:
                        return read_checked(fd, size, sums, pieces)
            if (sums := sums_of_file(fd, size))[-1] != checksum:
                raise Mismatch("its checksum does not match")
            self._sums[blob] = sums
        return read_checked(fd, size, sums, pieces)

    def trim(self, blob: int, live: Iterable[tuple[int, int]]) -> None:
        pass  # a hole would spoil the file's checksum

    def delete(self, blob: int) -> None:
        self._sums.pop(blob, None)
        if (name := self._names.pop(blob, None)) is not None and not self._read_only:
            with suppress(OSError):  # the next start removes whatever no row needs
                os.unlink(f"{self._folder}/{name}")
                if (saved := self._sums_path(name)) is not None:
                    saved.unlink()

    def inventory(self) -> dict[int, int]:
        sizes = {}
        for entry in os.scandir(self._folder):
            if match := _BLOB_NAME.fullmatch(entry.name):
                if entry.stat().st_size == int(match[2]) + int(match[4] or 0):
                    blob = int(match[1], 16)
                    sizes[blob], self._names[blob] = int(match[2]), entry.name
                elif not self._read_only:
                    os.unlink(entry.path)
        for path in self._sums_folder.glob("*") if self._sums_folder and not self._read_only else ():
            if (match := _BLOB_NAME.fullmatch(path.name)) and int(match[1], 16) not in sizes:
                path.unlink()
        return sizes

    def notes(self) -> dict[int, bytes | CorruptData]:
        return {blob: self._notes(name) for blob, name in self._names.items() if name.count("-") > 2}

    def _notes(self, name: str) -> bytes | CorruptData:
        try:
            with open(path := self._folder / name, "rb") as file:
                file.seek(_size_and_checksum(name)[0])
                notes = file.read()
        except OSError as error:
            return CorruptData(f"cannot read {path}: {error.strerror}")
        if zlib.crc32(notes) != int(name[-8:], 16):
            return CorruptData(f"{path} is damaged: its checksum does not match")
        return notes

    def close(self) -> None:
        pass


class ScratchDisk(Disk):
    """A folder of this process's own under `parent`. It goes on close, or when the next store starts in the same place.

    A folder that was made in another place stays, because its lock may look free while its store is alive.
    """

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        here = place(parent)
        for match in filter(None, map(_SPILL_NAME.fullmatch, os.listdir(parent))):
            if match["place"] == here:
                _remove_if_dead(parent / match[0])
            elif match["host"] == host_name():
                log.warning("%s may be from before a reboot; delete it if no store is using it", parent / match[0])
        super().__init__(Path(tempfile.mkdtemp(prefix=f"headrace-spill-{here}-", dir=parent)))
        self._lock = os.open(self._folder / "lock.draft", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            try_lock(self._lock, parent)
            (self._folder / "lock.draft").rename(self._folder / "lock")  # so that nobody finds it before it is held
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)
        _remove_spill(self._folder)


def _remove_if_dead(folder: Path) -> None:
    with suppress(OSError):
        with open(folder / "lock", "r+b") as lock:  # NFS gives an exclusive lock only to a writer
            dead = try_lock(lock.fileno(), folder.parent)
        if dead:
            _remove_spill(folder)


def _remove_spill(folder: Path) -> None:
    with suppress(OSError):
        for name in (*filter(_BLOB_NAME.fullmatch, os.listdir(folder)), "lock.draft", "lock"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
