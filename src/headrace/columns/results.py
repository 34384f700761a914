"""Things to do with columns that are already values."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.columns import elements
from headrace.errors import InvalidArgument, InvalidType

if TYPE_CHECKING:
    from tensordict import TensorDict


def to_tensordict(values: Mapping[str, Any], count: int) -> TensorDict:
    """Decoded columns of `count` rows as a TensorDict that shares their memory."""
    import headrace.columns.tensordicts as tensordicts

    return tensordicts.build(values, (count,))


def select(values: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Some rows of decoded columns, in the same containers. Dense and nested columns are copied; list items are not."""
    shared_offsets: dict[Any, Any] = {}
    rows = list(indices)
    try:
        return {name: _select(column, rows, shared_offsets) for name, column in values.items()}
    except IndexError as error:
        raise InvalidArgument(f"cannot select these rows: {error}") from None


def _select(column: Any, rows: list[int], shared_offsets: dict[Any, Any]) -> Any:
    if isinstance(column, list):
        return [column[row] for row in rows]
    if isinstance(column, np.ndarray):
        return column[rows]
    if elements.is_tensor(column):
        from headrace.columns import nested

        is_nested = nested.is_jagged(column) or column.is_nested
        return nested.select(column, rows, shared_offsets) if is_nested else column[rows]
    from headrace.columns import tensordicts

    entries = {key: _select(tensordicts.unwrap(entry), rows, shared_offsets) for key, entry in column.items()}
    return tensordicts.build(entries, (len(rows), *column.batch_size[1:]))


def align(column: Any, other: Any) -> Any:
    """`column` with the offsets of `other`, if both are jagged alike, so that torch can combine them."""
    if not all(elements.is_tensor(each) and each.is_nested for each in (column, other)):
        return column
    from headrace.columns import nested

    if not nested.is_jagged(other) or column.device != other.device or not column.offsets().equal(other.offsets()):
        return column
    parts = nested.take_apart(column)
    offsets = nested.Offsets(other.offsets(), min(parts.lengths, default=0), max(parts.lengths, default=0), {})
    return nested.jagged(parts.values, parts.lengths, parts.axis, {(column.device, tuple(parts.lengths)): offsets})


def row_sums(column: Any) -> list[float]:
    """The sum of each row of a column of real numbers, in any container that can be put."""
    if "tensordict" in sys.modules:
        from headrace.columns import tensordicts

        column = tensordicts.unwrap(column)
    if elements.is_tensor(column) and column.is_nested:
        from headrace.columns import nested

        column = nested.unbind(column)[0]
    if isinstance(column, Sequence) or (isinstance(column, np.ndarray) and column.dtype == object and column.ndim):
        return [float(_numbers(cell, f"row {row}").sum(dtype=np.float64)) for row, cell in enumerate(column)]
    array = _numbers(column, "the column")
    if not array.ndim:
        raise InvalidArgument("a single number has no rows to sum")
    return list(array.sum(tuple(range(1, array.ndim)), np.float64).tolist())


def _numbers(value: Any, what: str) -> elements.Array:
    try:
        if elements.is_tensor(value):
            value = elements.to_numpy(elements.from_tensor(value), elements.tensor_dtype_name(value.dtype))
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidType(f"cannot sum {what}: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InvalidType(f"cannot sum {what}: it is not made of real numbers")
    return array
