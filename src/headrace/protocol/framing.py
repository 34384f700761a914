"""A frame is a header, a MessagePack body and a payload of raw bytes that no codec touches."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from headrace.errors import InvalidArgument, InvalidType

# Body size, slot, call, payload size. Replies carry the version of the store list in place of the slot.
HEADER = struct.Struct("<IIQQ")
MAX_BUFFERS = 1024  # that one sendmsg accepts


def _plain(value: Any) -> Any:
    """Lets numpy and torch numbers stand in for ints, and any sequence for a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not allowed here")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def frame(message: Any, slot: int = 0, call: int = 0, payload_bytes: int = 0) -> bytes:
    """All of a frame but its payload."""
    try:
        body = _encode(message)
    except (TypeError, OverflowError, UnicodeError, RecursionError) as error:
        raise InvalidType(f"bad argument to {type(message).__name__.lower()}: {error}") from None
    return HEADER.pack(len(body), slot, call, payload_bytes) + body


def bad_argument(error: msgspec.ValidationError) -> InvalidArgument:
    """Rewords "Expected `int` >= 1 - at `$.batch_size`" for the person who made the call."""
    problem, _, place = str(error).partition(" - at ")
    place = re.sub(r"`|\$\.?|^`key` in ", "", place).removeprefix("settings.").removeprefix("rows.")
    kind = InvalidType if ", got " in problem else InvalidArgument
    return kind(f"bad {place or 'argument'}: {problem[:1].lower()}{problem[1:300]}".replace("`", ""))


def pairs(flat: Sequence[int]) -> Iterator[tuple[int, int]]:
    numbers = iter(flat)
    return zip(numbers, numbers)


def triples(flat: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    numbers = iter(flat)
    return zip(numbers, numbers, numbers)


def consume(buffers: list[memoryview], count: int) -> None:
    """Removes the first `count` bytes, after a partial send or receive."""
    whole = 0
    for buffer in buffers:
        if len(buffer) > count:
            break
        count -= len(buffer)
        whole += 1
    del buffers[:whole]
    if count:
        buffers[0] = buffers[0][count:]
