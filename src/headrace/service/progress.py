"""A note of how far the journal has come, kept beside it. Without it, a journal that was cut would look whole.

The note must never ask for more than a real crash leaves. So it has two positions. What was *written* survives the
death of any process, and counts while the same kernel has the folder. What was *flushed* survives a power cut too.
"""

from __future__ import annotations

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.errors import CorruptData
from headrace.store.locks import mount_id

NAME = "progress"
_BODY = struct.Struct("<4s16sQQQQ")
_MARKER = b"\xffHP1"


class Position(NamedTuple):
    generation: int
    offset: int


def promised(folder: Path) -> Position | None:
    """How far the journal must reach. None for a folder without a note, as the first release wrote them."""
    path = folder / NAME
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CorruptData(f"{path} cannot be read: {error.strerror}") from None
    if not data.strip(b"\0"):  # a crash came before its first write
        return None
    if not data.startswith(_MARKER) or data != _sealed(data[: _BODY.size]) or len(data) < _BODY.size:
        raise CorruptData(f"{path} is damaged, or is not Headrace's. Move it away to start without it")
    _, mount, *numbers = _BODY.unpack_from(data)
    return Position(*numbers[:2]) if mount == mount_id(folder).encode() else Position(*numbers[2:])


def _sealed(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


class Progress:
    def __init__(self, folder: Path, flushed: Position) -> None:
        self._mount, self.flushed = mount_id(folder).encode(), flushed
        self._fd = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o600)
        self.note(*flushed)
        os.fsync(self._fd)

    def note(self, generation: int, offset: int) -> None:
        """The journal has been written this far."""
        with suppress(OSError):  # a note that lags behind asks for less, which is safe
            os.pwrite(self._fd, _sealed(_BODY.pack(_MARKER, self._mount, generation, offset, *self.flushed)), 0)

    def close(self) -> None:
        os.close(self._fd)
