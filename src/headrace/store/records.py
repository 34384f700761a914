"""A blob as it lies in a pack: a header, the extents that it has, their sums, its notes, and then their bytes."""

from __future__ import annotations

import logging
import os
import re
import struct
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from headrace.settings import MIB
from headrace.store.backend import Pieces
from headrace.store.checked import BLOCK, Mismatch, count_of_sums, read_checked, sums_of_file, sums_of_parts

log = logging.getLogger("headrace")

MARKER = b"\xffHB2"
LIVE, DEAD = b"\x00", b"\xff"  # the byte after the marker. No checksum covers it, so it can change by itself
FORMAT_1_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)-([0-9a-f]{8})")  # of a file with one blob's bytes, and no more
_START = struct.Struct("<4scI")  # the marker, that byte, and the CRC-32 of the place, the fields and the extents
_FIELDS = struct.Struct("<QQQQIIIII")
_HEADER_BYTES = _START.size + _FIELDS.size


@dataclass(eq=False, slots=True)
class Record:
    blob: int
    serial: int  # orders the writes of one blob
    size: int
    stored: int  # of `size`; the rest are gaps
    moves: int  # from pack to pack
    checksum: int  # of the stored bytes
    notes_size: int = 0
    notes_checksum: int = 0
    extents: Sequence[int] = ()  # (offset, size) pairs, or none for a blob without gaps
    start: int = 0  # in its file
    body: int = 0  # how far from `start` the sums begin; 0 in a file of format 1
    sums: Sequence[int] | None = None  # once they are known to be right

    @property
    def length(self) -> int:
        return self._data - self.start + self.stored

    @property
    def end(self) -> int:
        return self._data + self.stored

    @property
    def _sums_size(self) -> int:
        return 4 * count_of_sums(self.stored) if self.body and self.stored > BLOCK else 0

    @property
    def _data(self) -> int:
        return self.start + self.body + self._sums_size + self.notes_size

    def header(self) -> bytes:
        fields = _FIELDS.pack(
            self.blob, self.serial, self.size, self.stored, self.moves,
            self.checksum, self.notes_size, self.notes_checksum, len(self.extents),
        ) + bytes(array("Q", self.extents))  # fmt: skip
        return _START.pack(MARKER, LIVE, _seal(fields, self.start)) + fields

    def read(self, fd: int, pieces: Pieces) -> None:
        if any(offset + len(view) > self.size for offset, view in pieces):
            raise Mismatch("it is cut short")
        if self.extents:
            pieces = list(self._without_gaps(pieces))
        sums = self.sums if self.stored > BLOCK else (0, self.checksum)
        if sums is None:
            if self._sums_size:
                with suppress(ValueError, Mismatch):  # the saved sums may be what is damaged
                    sums = array("I", os.pread(fd, self._sums_size, self.start + self.body))
                    if len(sums) == count_of_sums(self.stored) and sums[-1] == self.checksum:
                        return read_checked(fd, self.stored, sums, pieces, self._data)
            if (sums := sums_of_file(fd, self.stored, self._data))[-1] != self.checksum:
                raise Mismatch("its checksum does not match")
            self.sums = sums
        return read_checked(fd, self.stored, sums, pieces, self._data)

    def _without_gaps(self, pieces: Pieces) -> Iterator[tuple[int, memoryview]]:
        """Their places among the stored bytes. What falls in a gap is filled with zeros."""
        starts, sizes = [*self.extents[::2], self.size], self.extents[1::2]
        places = list(accumulate(sizes, initial=0))
        for offset, view in pieces:
            while view:
                index = bisect_right(starts, offset) - 1
                if index >= 0 and (count := starts[index] + sizes[index] - offset) > 0:
                    yield places[index] + offset - starts[index], view[:count]
                else:
                    count = min(starts[index + 1] - offset, len(view))
                    view[:count] = bytes(count)
                offset, view = offset + count, view[count:]

    def notes(self, fd: int) -> bytes:
        notes = os.pread(fd, self.notes_size, self._data - self.notes_size)
        if zlib.crc32(notes) != self.notes_checksum:
            raise Mismatch("its checksum does not match")
        return notes


def make(blob: int, serial: int, size: int, pieces: Pieces, notes: bytes) -> tuple[Record, list[bytes | memoryview]]:
    """A record that has no place yet, and all that follows its header."""
    extents: list[int] = []
    for offset, data in pieces:
        if extents and extents[-2] + extents[-1] == offset:
            extents[-1] += len(data)
        else:
            extents += (offset, len(data))
    parts = [data for _, data in pieces]
    sums, stored = sums_of_parts(parts), sum(map(len, parts))
    record = Record(blob, serial, size, stored, 0, sums[-1], len(notes), zlib.crc32(notes))
    if stored < size:
        record.extents = array("Q", extents or [0, 0])
    record.body = _HEADER_BYTES + 8 * len(record.extents)
    if stored <= BLOCK:
        return record, [b"".join([notes, *parts])]
    record.sums = sums
    return record, [bytes(sums) + notes, *parts]


def scan(path: Path) -> Iterator[tuple[Record, bool]]:
    """Each whole record in a file, and whether it is live."""
    if name := FORMAT_1_NAME.fullmatch(path.name):
        if path.stat().st_size == (size := int(name[2])):
            yield Record(int(name[1], 16), 0, size, size, 0, int(name[3], 16)), True
        return
    with path.open("rb", buffering=0) as file:
        fd, at, sound_to = file.fileno(), 0, 0
        size = os.fstat(fd).st_size
        while at < size:
            if (found := _record_at(fd, at, size)) is None:
                at = _next_marker(fd, at + 1, size)
                continue
            if at > sound_to:
                log.warning("%s is damaged from byte %d to %d", path, sound_to, at)
            at = sound_to = found[0].end
            if at <= size:  # otherwise a crash cut it short
                yield found
        if sound_to < size:
            log.warning("%s ends in an unfinished or damaged record, from byte %d", path, sound_to)


def _seal(fields: bytes, start: int) -> int:
    """With the place in it, a header inside somebody's value cannot pass for a real one."""
    return zlib.crc32(fields, zlib.crc32(start.to_bytes(8, "little")))


def _record_at(fd: int, at: int, file_size: int) -> tuple[Record, bool] | None:
    header = os.pread(fd, _HEADER_BYTES, at)
    if len(header) < _HEADER_BYTES or not header.startswith(MARKER):
        return None
    _, state, seal = _START.unpack_from(header)
    *fields, count = _FIELDS.unpack_from(header, _START.size)
    if at + (body := _HEADER_BYTES + 8 * count) > file_size:
        return None
    extents = os.pread(fd, 8 * count, at + _HEADER_BYTES) if count else b""
    if _seal(header[_START.size :] + extents, at) != seal:
        return None
    record = Record(*fields)
    record.extents, record.start, record.body = array("Q", extents) if count else (), at, body
    return record, state != DEAD


def _next_marker(fd: int, at: int, file_size: int) -> int:
    for start in range(at, file_size, MIB):
        if (found := os.pread(fd, MIB + len(MARKER), start).find(MARKER)) >= 0:
            return start + found
    return file_size
