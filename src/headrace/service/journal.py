"""The ledger's part of a state folder: `snapshot-N`, and `journal-N` with every fact since.

Both are sequences of records: a marker, the body's size and CRC-32, then the body. A snapshot has one record, an image;
each of a journal's is the facts of one step, so a step is replayed wholly or not at all.
"""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from headrace.errors import CorruptData, OutOfSpace
from headrace.ledger import Ledger
from headrace.ledger.facts import AnyFact, Fact
from headrace.protocol import commands
from headrace.service.progress import Position, Progress, promised
from headrace.settings import KIB, MIB
from headrace.store.disk import blob_ids, sync_folder, write_at, write_synced

log = logging.getLogger("headrace")

MARKER = b"\xffHR1"
RECORD = struct.Struct("<4sQI")
COMPACT_FROM_BYTES = 16 * MIB
FLUSH_SECONDS = 5.0
# Disk is claimed before a step runs, since one cannot be undone. Puts stop first, so that the rest can free space.
HEADROOM_FOR_PUTS, HEADROOM = 1 * MIB, 64 * KIB

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyFact]).decode
_READ_ONLY = (
    commands.Get, commands.Segments, commands.Describe, commands.List, commands.Count, commands.Status, commands.Why,
    commands.History, commands.Partitions, commands.Stores, commands.Abandon, commands.Changed,
)  # fmt: skip


def record(body: bytes) -> bytes:
    return RECORD.pack(MARKER, len(body), zlib.crc32(body)) + body


def _body_at(data: bytes, at: int) -> bytes | None:
    if at + RECORD.size > len(data):
        return None
    marker, size, checksum = RECORD.unpack_from(data, at)
    body = data[at + RECORD.size : at + RECORD.size + size] if marker == MARKER and size <= len(data) else b""
    return body if body and len(body) == size and zlib.crc32(body) == checksum else None


def read_records(path: Path) -> Iterator[bytes]:
    """A torn tail ends the file. Damage with a sound record after it is not a torn tail."""
    data, at = path.read_bytes(), 0
    while (body := _body_at(data, at)) is not None:
        yield body
        at += RECORD.size + len(body)
    later = at
    while (later := data.find(MARKER, later + 1)) >= 0:
        if _body_at(data, later) is not None:
            raise CorruptData(f"{path} is damaged at byte {at}")


def _flush(journal: Path) -> None:
    with journal.open("r+b") as file:
        os.fsync(file.fileno())
    sync_folder(journal.parent)


class Journal:
    def __init__(
        self, folder: Path, ledger: Ledger, fsync: bool, used: bool = False, confirm: Callable[[], None] = lambda: None
    ) -> None:
        """Replays the folder into `ledger`, which must be new. If it refuses the folder, it has changed nothing.

        `used` says that a service has started on the folder before. `confirm` is called before each write.
        """
        self._folder, self._fsync, self._snapshot, self._confirm = folder, fsync, ledger.snapshot, confirm
        self._fd, self._end, self._allocated = -1, 0, 0
        self._last = 0  # where the last record starts: damage to that one cannot be told from a torn write
        self._generation = max(self._generations("snapshot"), default=0)
        self._limit, self._snapshot_bytes = COMPACT_FROM_BYTES, 0
        if max(self._generations("journal"), default=0) > self._generation:
            newest = self._path("journal", max(self._generations("journal")))
            if newest.stat().st_size:  # an empty one is from a compaction that did not finish
                raise CorruptData(f"{newest.with_name(newest.name.replace('journal', 'snapshot'))} is missing")
        self._replay(ledger, used)
        self._require_whole(ledger, used)
        confirm()
        self._fd = os.open(self._path("journal"), os.O_RDWR | os.O_CREAT, 0o600)
        # A torn tail is wiped, not cut off: on a full disk, the room claimed for it is what lets the service start.
        self._allocated = os.fstat(self._fd).st_size
        if torn := len(os.pread(self._fd, self._allocated - self._end, self._end).rstrip(b"\0")):
            log.warning("dropped an unfinished record from the end of %s", self._path("journal"))
            write_at(self._fd, bytes(torn), self._end)
        os.fsync(self._fd)
        self._progress = Progress(folder, Position(self._generation, self._last))
        sync_folder(folder)
        self._remove_others()

    def close(self) -> None:
        with suppress(OSError):
            os.fsync(self._fd)
            self._note_flushed(Position(self._generation, self._last))
        os.close(self._fd)
        self._progress.close()

    def _path(self, kind: str, generation: int | None = None) -> Path:
        return self._folder / f"{kind}-{self._generation if generation is None else generation}"

    def _generations(self, kind: str) -> list[int]:
        numbers = (path.name.removeprefix(f"{kind}-") for path in self._folder.glob(f"{kind}-*"))
        return [int(number) for number in numbers if number.isdecimal()]

    def _replay(self, ledger: Ledger, used: bool) -> None:
        path = self._path("snapshot")
        try:
            if self._generation:
                [image] = read_records(path)
                ledger.restore(image)
                self._limit, self._snapshot_bytes = max(self._limit, 2 * len(image)), len(image)
            path = self._path("journal")
            is_new = not (used or self._generation or path.exists() or any(self._folder.glob("blobs/*")))
            for body in () if is_new else read_records(path):
                for fact in _decode(body):
                    ledger.replay(fact)
                ledger.state.blobs.garbage.clear()
                self._last, self._end = self._end, self._end + RECORD.size + len(body)
        except FileNotFoundError:
            raise CorruptData(f"{path} is missing") from None
        except OSError as error:
            raise CorruptData(f"{path} cannot be read: {error.strerror}") from None
        except Exception as error:  # facts that contradict each other can fail in any way
            named = isinstance(error, CorruptData) and str(path) in str(error)
            raise (error if named else CorruptData(f"{path} is damaged: {error!r}")) from None

    def _require_whole(self, ledger: Ledger, used: bool) -> None:
        """A ledger that had forgotten rows would tell every store to delete their bytes."""
        path, advice = self._path("journal"), "Restore it, or start on an empty folder and load a checkpoint"
        if (due := promised(self._folder)) is None:
            if used and self._looks_cut(ledger):
                raise CorruptData(f"{path} is cut short, to {self._end} bytes of records. {advice}")
        elif due.generation > self._generation:
            raise CorruptData(f"{self._path('snapshot', due.generation)} is missing. {advice}")
        elif due > (self._generation, self._end):
            raise CorruptData(f"{path} is cut short: it has {self._end} of at least {due.offset} bytes. {advice}")

    def _looks_cut(self, ledger: Ledger) -> bool:
        """For a folder without a note. A crash leaves the room claimed after the last record, and a cut does not."""
        data, blobs = self._path("journal").read_bytes(), self._folder / "blobs"
        if not (self._generation or self._end):
            return True
        if len(data) > self._end and data.endswith(bytes(RECORD.size)):
            return False
        if blobs.exists():  # a torn last record leaves one blob unknown
            return len(blob_ids(blobs) - ledger.state.blobs.by_id.keys()) > 1
        return not self._generation and len(data) < HEADROOM and bool(ledger.state.partitions)

    def make_room(self, command: commands.Command, request_bytes: int) -> None:
        """Raises `OutOfSpace` if the command's facts might not fit on the disk."""
        if isinstance(command, _READ_ONLY):
            return
        adds = isinstance(command, (commands.Put, commands.Update, commands.Load))
        image = len(command.image) if isinstance(command, commands.Load) else 0
        room = 4 * request_bytes + image + (HEADROOM_FOR_PUTS if adds else HEADROOM)
        if self._claim(room) and shutil.disk_usage(self._folder).free < 2 * self._allocated:
            self._limit = min(self._limit, max(HEADROOM, 2 * self._snapshot_bytes))  # while a snapshot still fits

    def _claim(self, room: int) -> bool:
        """Returns whether the file grew."""
        if self._end + room <= self._allocated or not hasattr(os, "posix_fallocate"):
            return False
        for size in (self._end + room + HEADROOM_FOR_PUTS, self._end + room):
            try:
                os.posix_fallocate(self._fd, self._allocated, size - self._allocated)
                self._allocated = size
                return True
            except OSError as error:
                problem = error.strerror
        raise OutOfSpace(f"cannot write to {self._folder}: {problem}")

    def append(self, facts: list[Fact]) -> None:
        data = record(_encode(facts))
        self._confirm()
        try:
            write_at(self._fd, data, self._end)
            if self._fsync:
                os.fsync(self._fd)
        except OSError as error:
            raise OutOfSpace(f"cannot write to {self._path('journal')}: {error.strerror}") from None
        self._last, self._end = self._end, self._end + len(data)
        self._allocated = max(self._allocated, self._end)
        if self._fsync:
            self._progress.flushed = Position(self._generation, self._last)
        self._progress.note(self._generation, self._last)

    async def keep_flushing(self) -> None:
        """So that a cut is noticed after a reboot, or on another host, too. No call waits for these flushes."""
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            if (reached := Position(self._generation, self._last)) > self._progress.flushed:
                with suppress(OSError):  # the next turn tries again
                    await asyncio.to_thread(_flush, self._path("journal"))
                    self._note_flushed(reached)

    def _note_flushed(self, reached: Position) -> None:
        self._confirm()
        self._progress.flushed = max(self._progress.flushed, reached)
        self._progress.note(self._generation, self._last)

    @property
    def overgrown(self) -> bool:
        return self._end > self._limit

    def compact(self) -> None:
        """The rename is the moment of change: before it the old pair counts, after it the new."""
        image, following, fd = self._snapshot(), self._generation + 1, -1
        draft, self._snapshot_bytes = self._folder / "snapshot.draft", len(image)
        self._confirm()
        try:
            fd = os.open(self._path("journal", following), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            write_synced(draft, record(image), 0o600)
            sync_folder(self._folder)
            self._confirm()
            draft.rename(self._path("snapshot", following))
        except OSError as error:
            log.warning("cannot compact the journal in %s: %s", self._folder, error.strerror)
            self._limit = self._end + COMPACT_FROM_BYTES
            if fd >= 0:
                os.close(fd)
        else:
            os.close(self._fd)
            self._fd, self._generation, self._last, self._end, self._allocated = fd, following, 0, 0, 0
            self._limit = max(COMPACT_FROM_BYTES, 2 * len(image))
        with suppress(OSError, OutOfSpace):  # out of descriptors or disk; the next compaction or start tidies up
            sync_folder(self._folder)
            self._note_flushed(Position(self._generation, 0))
            self._remove_others()
            self._claim(HEADROOM)

    def _remove_others(self) -> None:
        others = [self._path(kind, n) for kind in ("snapshot", "journal") for n in self._generations(kind)]
        for path in {*others, self._folder / "snapshot.draft"} - {self._path("snapshot"), self._path("journal")}:
            with suppress(FileNotFoundError):
                path.unlink()
