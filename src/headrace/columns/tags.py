"""Tags to values that msgpack can carry, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from headrace.columns import elements, objects
from headrace.columns.encoding import checked_name, is_text
from headrace.columns.options import ReadOptions
from headrace.errors import InvalidType, PickleRefused
from headrace.protocol.tags import NUMBER, NUMBER_PREFIX, OPAQUE, PLAIN_TYPES

_LEAST_INT, _GREATEST_INT = -(2**63), 2**64 - 1


def encode_tags(tags: Mapping[str, Any]) -> dict[str, Any]:
    if type(tags) is not dict and not isinstance(tags, Mapping):
        raise InvalidType(f"a row's tags must be a dict, not a {type(tags).__name__}")
    encoded = {}
    for name, value in tags.items():
        if type(name) is not str or not name.isascii():
            name = checked_name(name, "tag")
        kind = type(value)
        if kind is str:
            is_plain = value.isascii() or is_text(value)
        elif kind is int:
            is_plain = _LEAST_INT <= value <= _GREATEST_INT
        else:
            is_plain = kind in PLAIN_TYPES
        encoded[name] = value if is_plain else _wrap(name, value)
    return encoded


def _wrap(name: str, value: Any) -> Ext:
    if built_in := objects.dump_built_in([value]):
        return Ext(OPAQUE, built_in[1])
    try:
        cell = b"".join(objects.dump(value))
    except InvalidType as error:
        raise InvalidType(f"tag {name!r}: {error}") from error.__cause__
    if _is_real_scalar(value):
        return Ext(NUMBER, NUMBER_PREFIX.pack(float(value.item())) + cell)
    return Ext(OPAQUE, cell)


def _is_real_scalar(value: Any) -> bool:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return elements.is_tensor(value) and elements.is_raw(value) and value.ndim == 0 and not value.is_complex()


def tag_hook(allow_pickle: bool, *, numpy: bool = False) -> Callable[[int, memoryview], Any]:
    """A msgspec `ext_hook` that restores what `encode_tags` wrapped. With `numpy`, tensors come back as arrays."""
    options = ReadOptions(numpy=numpy, allow_pickle=allow_pickle)

    def restore(code: int, data: memoryview) -> Any:
        if code not in (OPAQUE, NUMBER):
            return Ext(code, bytes(data))
        # A copy, since `data` belongs to the message.
        cell = np.frombuffer(data, np.uint8)[NUMBER_PREFIX.size if code == NUMBER else 0 :].copy()
        try:
            return objects.load(cell, options)
        except (InvalidType, PickleRefused) as error:
            raise type(error)(f"a tag: {error}") from error.__cause__

    return restore
