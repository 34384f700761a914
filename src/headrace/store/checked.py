"""Reads parts of a file and checks them, without reading the rest.

A file's *sums* are its running CRC-32 at the start of each block, and at its end. Any run of blocks can be checked
against the sums at its two ends, and the last sum is the CRC-32 of the whole file. With a `base`, the file
is the `size` bytes from there on.
"""

from __future__ import annotations

import os
import zlib
from array import array
from collections.abc import Iterable, Sequence
from operator import itemgetter

from headrace.settings import KIB
from headrace.store.backend import Pieces

BLOCK = 64 * KIB


class Mismatch(Exception):
    """The file is not as it was written."""


def sums_of_parts(parts: Iterable[memoryview]) -> array[int]:
    """Of a file that has them back to back."""
    sums, checksum, room = array("I", [0]), 0, BLOCK
    for data in parts:
        while len(data) >= room:
            sums.append(checksum := zlib.crc32(data[:room], checksum))
            data, room = data[room:], BLOCK
        checksum, room = zlib.crc32(data, checksum), room - len(data)
    if room < BLOCK:
        sums.append(checksum)
    return sums


def sums_of_file(fd: int, size: int, base: int = 0) -> array[int]:
    sums, buffer = array("I", [0]), memoryview(bytearray(BLOCK))
    for at in range(0, size, BLOCK):
        _fill(fd, block := buffer[: size - at], base + at)
        sums.append(zlib.crc32(block, sums[-1]))
    return sums


def count_of_sums(size: int) -> int:
    return -(-size // BLOCK) + 1


def read_checked(fd: int, size: int, sums: Sequence[int], pieces: Pieces, base: int = 0) -> None:
    """Whole blocks go straight to their place. A block that is wanted only in part goes through a buffer."""

    def read_blocks(view: memoryview, at: int) -> None:
        _fill(fd, view, base + at)
        if zlib.crc32(view, sums[at // BLOCK]) != sums[count_of_sums(at + len(view)) - 1]:
            raise Mismatch("its checksum does not match")

    buffer, buffered = memoryview(bytearray(min(BLOCK, size))), -1
    for offset, view in sorted(pieces, key=itemgetter(0)):
        if offset + len(view) > size:
            raise Mismatch("it is cut short")
        while view:
            start = offset - offset % BLOCK
            count = len(view) if offset + len(view) == size else len(view) - len(view) % BLOCK
            if count and offset == start:
                read_blocks(view[:count], offset)
            else:
                if buffered != start:
                    read_blocks(buffer[: size - start], buffered := start)
                count = min(len(view), start + BLOCK - offset)
                view[:count] = buffer[offset - start : offset - start + count]
            view, offset = view[count:], offset + count


def _fill(fd: int, view: memoryview, offset: int) -> None:
    while view:
        if not (count := os.preadv(fd, [view], offset)):
            raise Mismatch("it is cut short")
        view, offset = view[count:], offset + count
