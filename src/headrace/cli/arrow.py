"""Columns of numpy values as Arrow arrays, in types that pandas, Polars and DuckDB all read."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.cli.cells import Unread, jsonable
from headrace.columns import elements
from headrace.columns.encoding import is_text
from headrace.errors import InvalidType
from headrace.protocol.cells import ARRAY, TENSOR, Form

MAX_DEPTH = 8
_OTHER = (0, "other")
_SIMPLE: list[tuple[set[str], pa.DataType]] = [
    (set(), pa.null()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),  # a long is an integer that a float would round
    ({"str"}, pa.string()),
    ({"bytes"}, pa.binary()),
]


class Numbers:
    """Tensors and numeric arrays, dense or jagged: a list for each axis, and one more for a complex number's parts."""

    def __init__(self, form: Form, dtype: np.dtype[Any]) -> None:
        self._complex, self._rank = dtype.kind == "c", len(form.shape)
        part = np.empty(0, dtype).real.dtype.newbyteorder("=")
        self._dtype = np.dtype(np.float32) if part == np.float16 else part  # few readers know half floats
        self.type = _in_lists(pa.from_numpy_dtype(self._dtype), self._rank + self._complex)
        self.metadata = {"dtype": form.dtype}

    @classmethod
    def of(cls, form: Form) -> Numbers | None:
        with suppress(InvalidType):
            if form.kind == TENSOR:
                return cls(form, elements.to_numpy(np.empty(0, elements.carrier(form.dtype)), form.dtype).dtype)
        dtype = elements.array_dtype(form.dtype) if form.kind == ARRAY else None
        return cls(form, dtype) if dtype is not None and dtype.kind in "biufc" and dtype.char not in "gG" else None

    def convert(self, values: Any) -> pa.Array:
        if isinstance(values, np.ndarray):
            shapes, flat = np.tile(np.array(values.shape[1:], np.int64), (len(values), 1)), values.ravel()
        else:
            shapes = np.array([cell.shape for cell in values], np.int64)
            flat = np.concatenate([cell.ravel() for cell in values])
        if self._complex:
            shapes, flat = np.insert(shapes, self._rank, 2, axis=1), np.stack([flat.real, flat.imag], 1).ravel()
        array = pa.array(flat.astype(self._dtype, copy=False))
        for axis in reversed(range(shapes.shape[1])):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
            array = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), array)
        return array


class Objects:
    """Any values. If all are of one simple type, or lists of it, so is the column; else each is JSON text.

    Arrow's own inference would turn True into 1.0 and text into bytes, depending on which rows it saw together.
    """

    def __init__(self) -> None:
        self._leaves: set[tuple[int, str]] = set()  # how deep in lists each kind of value was seen
        self._depth = 0  # of the deepest list

    def _simple_type(self) -> pa.DataType | None:
        kinds = {kind for _, kind in self._leaves}
        found = next((found for allowed, found in _SIMPLE if kinds <= allowed), None)
        if found is None or any(depth != self._depth for depth, _ in self._leaves):
            return None
        return _in_lists(found, self._depth)

    @property
    def type(self) -> pa.DataType:
        simple = self._simple_type()
        return pa.string() if simple is None else simple

    @property
    def metadata(self) -> dict[str, str]:
        return {"encoding": "json"} if self._simple_type() is None else {}

    def observe(self, values: Sequence[Any], depth: int = 0) -> None:
        """A file has one schema, so this must see every value before `convert` sees any."""
        self._depth = max(self._depth, depth)
        if len(values) > 2 and set(map(type, values)) in ({int}, {float}):
            values = [min(values), max(values)]
        for value in map(_built_in, values):
            if _OTHER in self._leaves:
                return
            if isinstance(value, (list, tuple)) and depth < MAX_DEPTH:
                self.observe(value, depth + 1)
            elif value is not None:
                self._leaves.add((depth, kind) if (kind := _kind(value)) else _OTHER)

    def convert(self, values: Sequence[Any]) -> pa.Array:
        if (simple := self._simple_type()) is None:
            return pa.array([None if value is None else _json(value) for value in values], pa.string())
        return pa.array([_built_in(value, self._depth) for value in values], simple)


def _in_lists(kind: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(_in_lists(kind, depth - 1)) if depth else kind


def _built_in(value: Any, depth: int = 0) -> Any:
    """Python's numbers and lists for numpy's, to this depth."""
    if isinstance(value, (np.ndarray, np.generic)):
        return jsonable(value) if value.dtype.kind in "mM" else value.tolist()
    if depth and isinstance(value, (list, tuple)) and set(map(type, value)) not in ({int}, {float}):
        return [_built_in(item, depth - 1) for item in value]
    return value


def _kind(value: Any) -> str | None:
    if type(value) is int:
        return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else None
    if type(value) in (str, Unread):
        return "str" if is_text(value) else None
    return type(value).__name__ if type(value) in (bool, float, bytes) else None


def _json(value: Any) -> str:
    try:
        text = json.dumps(jsonable(value), ensure_ascii=False)
    except RecursionError:  # it holds itself
        text = json.dumps(reprlib.repr(value))
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape
