"""Cells that hold any Python object. Checkpoints keep these bytes, so the format may grow but never change.

A cell is one of:

- nothing, which reads as None;
- a protocol 5 pickle (first byte 0x80) of built-in values, which names no class or function;
- the byte "R", seven zero bytes, a pickle's length (uint64, little-endian), that protocol 5 pickle, then the raw
  area. The raw area, each run of elements in it and the end of the cell are padded to multiples of 16 bytes.

In the last form, these values are persistent ids, so they need no class to be looked up:

    ("tensor", dtype, shape, offset)    C-order elements at that offset in the raw area; dtype as torch names it
    ("array", dtype, shape, offset)     the same for numpy; dtype as torch names it, else the repr of its .npy descr
    ("scalar", dtype, bytes)            a numpy scalar
    ("str_", str), ("bytes_", bytes)    numpy's strings
    ("complex", real, imag)
    ("parameter", tensor, requires_grad)
    ("nested", tensors, axis)           a nested tensor, jagged on that axis of its rows, or strided if None
    ("tensordict", entries, batch_size, names)
    ("nontensor", value, batch_size)    a NonTensorData
    ("stack", members)                  a NonTensorStack

A reader that refuses pickles looks up no global at all, so a cell can build only built-in values and those above.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from headrace.columns import elements
from headrace.columns.elements import Array
from headrace.columns.joined import Joined
from headrace.columns.options import ReadOptions
from headrace.errors import InvalidType, PickleRefused

OBJECT = "object"  # the kind of a column of such cells
TENSORDICT = "tensordict"  # the kind of a column whose cells are the rows of a TensorDict

_PROTOCOL = 5
_PICKLE_MARK = 0x80
_RAW_MARK = b"R"
_HEADER = struct.Struct("<c7xQ")
_ALIGN_BYTES = 16
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_BUILT_IN = _SCALARS | {list, tuple, dict, set, frozenset}


class _NotBuiltIn(Exception):
    pass


class _BuiltInPickler(pickle.Pickler):
    """Runs wholly in C: pickle asks `reducer_override` only about values that it has no opcode for."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise _NotBuiltIn


class _RawPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.parts: list[memoryview] = []
        self.raw_bytes = 0
        self._placed: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # holds each value, so that its id stays its own

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind in _BUILT_IN:
            return None
        if id(value) in self._placed:
            return self._placed[id(value)][1]
        if kind is np.ndarray:
            name = elements.array_dtype_name(value.dtype)
            return self._place(value, "array", name, value) if name else None
        if kind is complex:
            return "complex", value.real, value.imag
        if isinstance(value, np.generic):
            return _scalar_id(value)
        if elements.is_tensor(value):
            return self._tensor_id(value)
        if kind.__module__ and kind.__module__.startswith("tensordict."):
            from headrace.columns import tensordicts

            return tensordicts.persistent_id(value)
        return None

    def _tensor_id(self, tensor: Any) -> tuple[Any, ...] | None:
        torch = sys.modules["torch"]
        if tensor.is_nested:
            from headrace.columns import nested

            return ("nested", *nested.unbind(tensor))
        if type(tensor) is torch.nn.Parameter:
            return "parameter", tensor.data, tensor.requires_grad
        if type(tensor) is not torch.Tensor or not elements.is_raw(tensor):
            return None  # subclasses, sparse and quantized tensors know how to pickle themselves
        return self._place(tensor, "tensor", elements.tensor_dtype_name(tensor.dtype), elements.from_tensor(tensor))

    def _place(self, value: Any, label: str, dtype: str, array: Array) -> tuple[Any, ...]:
        placed = label, dtype, array.shape, self.raw_bytes
        self._placed[id(value)] = value, placed
        padding = _padding(array.nbytes)
        self.parts += filter(None, (elements.to_bytes(array), memoryview(padding)))
        self.raw_bytes += array.nbytes + len(padding)
        return placed


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGN_BYTES)


def _scalar_id(value: Any) -> tuple[Any, ...] | None:
    if type(value) is np.str_:
        return "str_", str.__str__(value)
    if type(value) is np.bytes_:
        return "bytes_", bytes(value)
    name = elements.array_dtype_name(value.dtype)
    if name and type(value) is elements.array_dtype(name).type:
        return "scalar", name, value.tobytes()
    return None


def dump(value: Any) -> list[memoryview]:
    """One cell in the form with a raw area, as views that are not empty."""
    file = io.BytesIO()
    pickler = _RawPickler(file)
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:  # a value's own __reduce__ can raise anything
        raise InvalidType(f"cannot store this {type(value).__name__}: {error}") from error
    body = file.getvalue()
    return [memoryview(_HEADER.pack(_RAW_MARK, len(body)) + body + _padding(len(body))), *pickler.parts]


def dump_built_in(values: Sequence[Any]) -> tuple[list[int], bytes] | None:
    """The sizes and bytes of one cell for each value, or None unless all are made of built-in values alone."""
    file = io.BytesIO()
    pickler = _BuiltInPickler(file, _PROTOCOL)
    sizes: list[int] = []
    end = 0
    try:
        for value in values:
            if end:
                pickler.memo = {}  # clear_memo would keep the table, and pay for the largest row on every later one
            pickler.dump(value)
            sizes.append(file.tell() - end)
            end += sizes[-1]
    except (_NotBuiltIn, RecursionError, pickle.PicklingError):
        return None
    return sizes, file.getvalue()


def dump_rows(values: Sequence[Any]) -> tuple[list[int], list[memoryview]]:
    """The sizes and bytes of one cell for each value."""
    if len(values) == 1 and type(values[0]) in _SCALARS:  # as in a put of one row, where a pickler costs the most
        return [len(cell := pickle.dumps(values[0], _PROTOCOL))], [memoryview(cell)]
    if built_in := dump_built_in(values):
        return built_in[0], [memoryview(built_in[1])] if values else []
    sizes: list[int] = []
    parts: list[memoryview] = []
    for row, value in enumerate(values):
        try:
            own = dump(value)
        except InvalidType as error:
            raise InvalidType(f"row {row}: {error}") from error.__cause__
        sizes.append(sum(map(len, own)))
        parts += own
    return sizes, parts


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: memoryview, raw: Array | Joined, options: ReadOptions) -> None:
        super().__init__(io.BytesIO(body))
        self._raw = raw
        self._options = options

    def find_class(self, module: str, name: str) -> Any:
        if not self._options.allow_pickle:
            raise PickleRefused(f"the value needs {module}.{name} to be unpickled, and allow_pickle is False")
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> Any:
        as_numpy = self._options.numpy
        match pid:
            case "tensor", dtype, shape, offset:
                array = self._array(elements.carrier(dtype), shape, offset)
                return elements.to_numpy(array, dtype) if as_numpy else elements.to_tensor(array, dtype)
            case "array", dtype, shape, offset:
                return self._array(elements.array_dtype(dtype), shape, offset)
            case "scalar", dtype, data:
                return np.frombuffer(bytearray(data), elements.array_dtype(dtype))[0]
            case "str_", text:
                return np.str_(text)
            case "bytes_", data:
                return np.bytes_(data)
            case "complex", real, imag:
                return complex(real, imag)
            case ("parameter" | "nested" | "tensordict" | "nontensor" | "stack", content, *_) if as_numpy:
                return content
            case "parameter", tensor, requires_grad:
                import torch

                return torch.nn.Parameter(tensor, requires_grad)
            case "nested", rows, axis:
                from headrace.columns import nested

                return nested.from_rows(rows, axis, {})
            case ("tensordict" | "nontensor" | "stack", *_):
                from headrace.columns import tensordicts

                return tensordicts.persistent_load(*pid)
        raise pickle.UnpicklingError("it holds a kind of value that this version of Headrace does not know")

    def _array(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> Array:
        raw = self._raw[offset : offset + math.prod(shape) * dtype.itemsize]
        return elements.from_bytes(np.asarray(raw), dtype).reshape(shape)


def load(cell: Array | Joined, options: ReadOptions) -> Any:
    """The value in one cell. Its tensors and arrays are views of the cell."""
    header = np.asarray(cell[: _HEADER.size]).data
    if not header:
        return None
    try:
        if header[0] == _PICKLE_MARK:
            return _Unpickler(np.asarray(cell).data, cell[:0], options).load()
        mark, length = _HEADER.unpack_from(header)
        if mark != _RAW_MARK:
            raise pickle.UnpicklingError("it is in a format that this version of Headrace does not know")
        end = _HEADER.size + length
        body = np.asarray(cell[_HEADER.size : end]).data
        return _Unpickler(body, cell[end + -end % _ALIGN_BYTES :], options).load()
    except (PickleRefused, MemoryError):
        raise
    except Exception as error:  # most often, the reader cannot import the value's class
        raise InvalidType(f"cannot rebuild the value: {type(error).__name__}: {error}") from error


def load_row(row: int, cell: Array | Joined, options: ReadOptions) -> Any:
    try:
        return load(cell, options)
    except (InvalidType, PickleRefused) as error:
        raise type(error)(f"row {row}: {error}") from error.__cause__


def load_rows(sizes: Sequence[int], buffer: Array | Joined, options: ReadOptions) -> list[Any]:
    cells = enumerate(pairwise(accumulate(sizes, initial=0)))
    if isinstance(buffer, Joined) or not options.allow_pickle:
        return [load_row(row, buffer[start:end], options) for row, (start, end) in cells]
    view = buffer.data
    return [
        pickle.loads(view[start:end])
        if start < end and view[start] == _PICKLE_MARK
        else load_row(row, buffer[start:end], options)
        for row, (start, end) in cells
    ]
