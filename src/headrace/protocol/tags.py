"""Tags on the wire: plain scalars as they are, and anything else as bytes that only clients open."""

from __future__ import annotations

import struct
from typing import Any

from msgspec.msgpack import Ext

Tags = dict[str, Any]

OPAQUE = 1  # Ext code: an encoded object, which filters cannot see into
NUMBER = 2  # Ext code: a little-endian double for filters, then the encoded object (a numpy or torch scalar)
PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
NUMBER_PREFIX = struct.Struct("<d")


def visible(value: Any) -> Any:
    """The value as filters and orders see it."""
    if type(value) is Ext and value.code == NUMBER and memoryview(value.data).nbytes >= NUMBER_PREFIX.size:
        return NUMBER_PREFIX.unpack_from(value.data)[0]
    return value
