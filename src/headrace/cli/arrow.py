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
from headrace.errors import InvalidType
from headrace.protocol.cells import ARRAY, TENSOR, Form

_REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError)


class Numbers:
    """Tensors and numeric arrays, dense or jagged: a list for each axis, and one more for a complex number's parts."""

    def __init__(self, form: Form, dtype: np.dtype[Any]) -> None:
        self._complex, self._rank = dtype.kind == "c", len(form.shape)
        part = np.empty(0, dtype).real.dtype.newbyteorder("=")
        self._dtype = np.dtype(np.float32) if part == np.float16 else part  # few readers know half floats
        self.type = pa.from_numpy_dtype(self._dtype)
        for _ in range(self._rank + self._complex):
            self.type = pa.list_(self.type)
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
    """Any values. If all are of one simple type, or lists of it, so is the column; else each is JSON text."""

    def __init__(self) -> None:
        self._common: pa.DataType | None = pa.null()

    @property
    def type(self) -> pa.DataType:
        return pa.string() if self._common is None else self._common

    @property
    def metadata(self) -> dict[str, str]:
        return {"encoding": "json"} if self._common is None else {}

    def observe(self, values: Sequence[Any]) -> None:
        """A file has one schema, so this must see every value before `convert` sees any."""
        if self._common is None:
            return
        common, self._common = self._common, None
        with suppress(*_REFUSALS):
            if _is_simple(found := _infer(values).type):
                schemas = [pa.schema([("", common)]), pa.schema([("", found)])]
                merged = pa.unify_schemas(schemas, promote_options="permissive").types[0]
                self._common = merged if _keeps_meaning(common, merged) and _keeps_meaning(found, merged) else None

    def convert(self, values: Sequence[Any]) -> pa.Array:
        if self._common is None:
            return pa.array([None if value is None else _json(value) for value in values], pa.string())
        return _infer(values).cast(self._common)


def _infer(values: Sequence[Any]) -> pa.Array:
    if any(isinstance(value, Unread) for value in values) and not all(isinstance(v, str | None) for v in values):
        raise TypeError("a placeholder is text")
    return pa.array(
        [value.tolist() if isinstance(value, np.ndarray) and value.ndim != 1 else value for value in values]
    )


def _leaf(kind: pa.DataType) -> pa.DataType:
    return _leaf(kind.value_type) if pa.types.is_list(kind) else kind


def _is_simple(kind: pa.DataType) -> bool:
    leaf, types = _leaf(kind), pa.types
    numeric = types.is_integer(leaf) or leaf in (pa.bool_(), pa.float32(), pa.float64())
    return bool(numeric or types.is_timestamp(leaf) or leaf in (pa.null(), pa.string(), pa.binary()))


def _keeps_meaning(kind: pa.DataType, merged: pa.DataType) -> bool:
    """Arrow would make bytes of text, and a signed column of numbers too large for one."""
    return _leaf(kind) == _leaf(merged) or _leaf(kind) not in (pa.string(), pa.uint64())


def _json(value: Any) -> str:
    try:
        text = json.dumps(jsonable(value), ensure_ascii=False)
    except RecursionError:  # it holds itself
        text = json.dumps(reprlib.repr(value))
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape
