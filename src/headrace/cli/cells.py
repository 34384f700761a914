"""Values for people and for other programs: read without torch, and without unpickling unless asked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from headrace.columns import tag_hook
from headrace.errors import InvalidType, PickleRefused

Read = Callable[[list[int]], Any]  # one field of some rows: an array, or a list


class Unread(str):
    """Stands in for a value that needs unpickling, or that cannot be rebuilt here."""

    @classmethod
    def of(cls, error: Exception) -> Unread:
        needed = re.search(r"needs (\S+) to be unpickled", str(error))
        return cls(f"<pickled: {needed[1]}>" if needed else f"<unreadable: {error}>")


def tolerantly(read: Read, rows: list[int]) -> Any:
    """Only the cells that cannot be read are replaced."""
    try:
        return read(rows)
    except (PickleRefused, InvalidType) as error:
        return [Unread.of(error)] if len(rows) == 1 else [tolerantly(read, [row])[0] for row in rows]


def tag_value(value: Any, unpickle: bool) -> Any:
    if not isinstance(value, Ext):
        return value
    try:
        return tag_hook(unpickle, numpy=True)(value.code, memoryview(value.data))
    except (PickleRefused, InvalidType) as error:
        return Unread.of(error)


def jsonable(value: Any) -> Any:
    """What JSON has no form for becomes its `repr`."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else repr(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [jsonable(item) for item in value]
    if value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)
