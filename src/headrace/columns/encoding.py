"""Columns to bytes."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.columns import elements, objects
from headrace.columns.elements import Array
from headrace.errors import InvalidArgument, InvalidType
from headrace.protocol.cells import ARRAY, TENSOR, VARIES, Column, Form


@dataclass(slots=True)
class Encoded:
    count: int
    columns: list[Column]
    parts: list[list[memoryview]]  # for each column, its cells back to back; often views of the caller's memory


_Packed = tuple[int, Form, int | list[int], list[int], list[memoryview]]  # rows, form, sizes, dims and parts


def encode(columns: Mapping[str, Any], any_dtype: bool = False) -> Encoded:
    """With `any_dtype`, the tensors or arrays of a list may differ in dtype, and each keeps its own."""
    if type(columns) is not dict:
        columns = _as_mapping(columns)
    encoded, tensor_type = Encoded(0, [], []), getattr(sys.modules.get("torch"), "Tensor", None)
    for name, column in columns.items():
        if type(name) is not str or not name.isascii():
            name = checked_name(name, "field")
        try:
            plain = _pack_plain(column, tensor_type)
            count, form, sizes, dims, parts = plain or _pack(column, name, any_dtype)
        except InvalidArgument as error:
            raise type(error)(f"field {name!r}: {error}") from error.__cause__
        if encoded.columns and count != encoded.count:
            raise InvalidArgument(
                f"field {name!r} has {count} rows, but field {encoded.columns[0].name!r} has {encoded.count}"
            )
        encoded.count = count
        encoded.columns.append(Column(name, form, sizes, dims))
        encoded.parts.append(parts)
    return encoded


def is_text(value: str) -> bool:
    """False for a string with a lone surrogate, which UTF-8 cannot hold."""
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise InvalidType(f"a {what} name must be a string, not {name!r}")
    if not (name.isascii() or is_text(name)):
        raise InvalidType(f"the {what} name {name!r} is not valid Unicode")
    return str.__str__(name)  # messages carry no subclasses


def _as_mapping(columns: object) -> Mapping[str, Any]:
    if isinstance(columns, getattr(sys.modules.get("tensordict"), "TensorDictBase", ())):
        from headrace.columns import tensordicts

        return tensordicts.entries(columns)
    if not isinstance(columns, Mapping):
        raise InvalidType(f"columns must be a dict or a TensorDict, not a {type(columns).__name__}")
    return columns


def _pack_plain(column: Any, tensor_type: Any) -> _Packed | None:
    """A short path for a dense tensor, or a list of one. Trainers put single rows with a dozen of these."""
    listed = type(column) is list and len(column) == 1
    tensor = column[0] if listed else column
    if type(tensor) is not tensor_type or (array := elements.plain_view(tensor)) is None:
        return None
    data, shape = array.data, array.shape
    if not (shape and data.nbytes and data.c_contiguous):
        return None
    rows, form = (
        1 if listed else shape[0],
        Form(TENSOR, elements.SHARED_NAMES[array.dtype], shape[not listed :], listed),
    )
    return rows, form, data.nbytes // rows, [], [data.cast("B")]


def _pack(column: Any, name: str, any_dtype: bool) -> _Packed:
    if type(column) is list:
        return _pack_list(column, any_dtype)
    if elements.is_tensor(column):
        return _pack_tensor(column)
    if isinstance(column, np.ndarray):
        return _pack_array(column, any_dtype)
    if "tensordict" in sys.modules:
        import headrace.columns.tensordicts as tensordicts  # quicker than `from`, for each field of each put

        unwrapped = tensordicts.unwrap(column, name)
        if unwrapped is not column:
            return _pack(unwrapped, name, any_dtype)
        if isinstance(column, sys.modules["tensordict"].TensorDict):
            return _pack_objects(tensordicts.split(column, name), objects.TENSORDICT)
    if isinstance(column, Sequence) and not isinstance(column, (str, bytes, bytearray, memoryview)):
        return _pack_list(list(column), any_dtype)
    raise InvalidType(f"a column is a tensor, array or list with one entry for each row, not a {type(column).__name__}")


def _pack_tensor(tensor: Any) -> _Packed:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or not elements.is_raw(tensor):
        from headrace.columns import nested

        if nested.is_jagged(tensor):
            return _pack_jagged(nested.take_apart(tensor))
        if tensor.is_nested:
            return _pack_list(nested.unbind(tensor)[0])
        if tensor.is_meta:
            raise InvalidType("a meta tensor has no values to store")
        if not elements.is_raw(tensor):
            raise InvalidType("a sparse or quantized tensor cannot be a column; make it dense, or put a list of rows")
        mapped = getattr(sys.modules.get("tensordict"), "MemoryMappedTensor", None)
        if type(tensor) not in (torch.nn.Parameter, mapped):  # these two say only where the elements live
            raise InvalidType(
                f"a {type(tensor).__name__} would lose its type as a column; put a plain tensor, or a list of rows"
            )
    return _pack_dense(TENSOR, elements.tensor_dtype_name(tensor.dtype), elements.from_tensor(tensor))


def _pack_array(array: Array, any_dtype: bool) -> _Packed:
    name = elements.array_dtype_name(array.dtype)
    # The width of a string array is an accident of its rows, so it must not become the field's dtype.
    if name and array.dtype.kind not in "US" and type(array) in (np.ndarray, np.memmap):
        return _pack_dense(TENSOR if array.dtype in elements.SHARED_NAMES else ARRAY, name, array)
    _require_rows(array)
    return _pack_list(list(array), any_dtype)


def _require_rows(array: Array) -> None:
    if not array.ndim:
        raise InvalidArgument("a 0-d value has no rows; a column needs one entry for each row")


def _pack_dense(kind: str, dtype: str, array: Array) -> _Packed:
    _require_rows(array)
    shape = array.shape[1:]
    parts = [elements.to_bytes(array)] if array.size else []
    return len(array), Form(kind, dtype, shape), math.prod(shape) * array.itemsize, [], parts


def _pack_jagged(jagged: Any) -> _Packed:
    values, axis, starts, lengths = elements.from_tensor(jagged.values), jagged.axis, jagged.starts, jagged.lengths
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    if jagged.has_gaps or axis:  # a cell must be whole, and here its elements lie apart
        pieces = [values[(slice(None),) * axis + (slice(at, at + length),)] for at, length in zip(starts, lengths)]
    else:
        pieces = [values[starts[0] : starts[-1] + lengths[-1]]] if starts else []
    step = math.prod(before + after) * values.itemsize
    sizes = [length * step for length in lengths]
    if min(lengths, default=0) < 0 or sum(sizes) != sum(piece.nbytes for piece in pieces):
        raise InvalidArgument("the offsets of this jagged tensor do not fit its values")
    form = Form(TENSOR, elements.tensor_dtype_name(jagged.values.dtype), (*before, VARIES, *after), True)
    return len(lengths), form, sizes, lengths, [elements.to_bytes(piece) for piece in pieces if piece.size]


def _pack_list(rows: list[Any], any_dtype: bool = False) -> _Packed:
    first = type(rows[0]) if rows else None
    is_tensor = first is getattr(sys.modules.get("torch"), "Tensor", ())
    if first is np.ndarray:
        if all(type(row) is first and row.dtype.kind in "biufc" and row.ndim for row in rows):
            names = [elements.array_dtype_name(row.dtype) or "" for row in rows]
            if all(names) and (dtype := _shared_dtype(names, rows, any_dtype)):
                return _pack_listed(ARRAY, dtype, rows)
    elif is_tensor and all(type(row) is first and elements.is_raw(row) for row in rows):
        names = [elements.tensor_dtype_name(row.dtype) for row in rows]
        if dtype := _shared_dtype(names, rows, any_dtype):
            arrays = [elements.from_tensor(row) for row in rows]
            if arrays[0].ndim:
                return _pack_listed(TENSOR, dtype, arrays)
            return _pack_dense(TENSOR, dtype, np.array(arrays))
    return _pack_objects(rows, objects.OBJECT)


def _shared_dtype(dtypes: list[str], rows: list[Any], any_dtype: bool) -> str | None:
    """The dtype of the rows that are not empty. None if the rows must be stored as objects."""
    first = 0
    if dtypes.count(dtypes[0]) < len(dtypes):
        if any_dtype:
            return None
        first, *others = [at for at, row in enumerate(rows) if math.prod(row.shape)] or [0]
        for at in others:
            if dtypes[at] != dtypes[first]:
                raise InvalidType(f"row {at} has dtype {dtypes[at]}, but row {first} has {dtypes[first]}")
    return dtypes[first] if len({row.ndim for row in rows}) == 1 else None


def _pack_listed(kind: str, dtype: str, rows: list[Array]) -> _Packed:
    parts = [elements.to_bytes(row) for row in rows if row.size]
    shapes = [row.shape for row in rows]
    if shapes.count(shapes[0]) == len(rows):
        return len(rows), Form(kind, dtype, shapes[0], True), rows[0].nbytes, [], parts
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else VARIES for sizes in zip(*shapes))
    axes = [axis for axis, size in enumerate(shape) if size == VARIES]
    dims = [sizes[axis] for sizes in shapes for axis in axes]
    return len(rows), Form(kind, dtype, shape, True), [row.nbytes for row in rows], dims, parts


def _pack_objects(rows: list[Any], kind: str) -> _Packed:
    sizes, parts = objects.dump_rows(rows)
    return len(rows), Form(kind), sizes, [], parts
