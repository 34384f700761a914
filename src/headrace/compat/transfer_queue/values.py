"""Columns as TransferQueue's callers put and expect them. torch is imported only where a value needs it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.client import sending
from headrace.client.drivers import Offload, Operation
from headrace.columns.elements import is_tensor
from headrace.compat.transfer_queue.errors import RequestError
from headrace.errors import InvalidArgument, InvalidType

Parser = Callable[[dict[str, Any]], Mapping[str, Any]]


def is_tensordict(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("tensordict"), "TensorDictBase", ()))


def row_count(data: Any) -> int:
    if not is_tensordict(data):
        raise InvalidType(f"the data must be a TensorDict, not a {type(data).__name__}")
    if not data.batch_size:
        raise InvalidArgument("the TensorDict needs a batch size, which is its number of rows")
    return int(data.batch_size[0])


def rows_of(column: Any, field: str | None = None) -> list[Any]:
    from headrace.columns import nested, tensordicts

    column = tensordicts.unwrap(column, field)
    return nested.unbind(column)[0] if is_tensor(column) and column.is_nested else list(column)


def one_row(name: str, value: Any, dense: bool) -> Any:
    """One sample's value as a column."""
    if not is_tensor(value):
        return [value]
    if value.is_nested:
        raise InvalidArgument(f"field `{name}` is a nested tensor, which is a batch: use kv_batch_put")
    return value.unsqueeze(0) if dense else [value]


def plain_columns(data: Any, warn: bool = True) -> dict[str, Any]:
    """A tensor for each dense field, and a list for any other."""
    from headrace.columns import tensordicts

    entries = tensordicts.entries(data) if is_tensordict(data) else data
    return {
        name: each if is_tensor(each) and not each.is_nested else rows_of(each, name if warn else None)
        for name, each in entries.items()
    }


def take_rows(columns: Mapping[str, Any], positions: list[int]) -> dict[str, Any]:
    return {
        name: column[positions] if is_tensor(column) else [column[position] for position in positions]
        for name, column in columns.items()
    }


def parsed(data: Any, parser: Parser | None) -> Operation[Any]:
    """Stores run no user code, so the writer runs the parser."""
    return data if parser is None or data is None else (yield Offload(partial(_parse, data, parser)))


def _parse(data: Any, parser: Parser) -> dict[str, Any]:
    columns = plain_columns(data)
    counts = {name: len(column) for name, column in columns.items()}
    try:
        result = parser(columns)
        if not isinstance(result, Mapping):
            raise TypeError(f"it must return a dict, not a {type(result).__name__}")
        result = plain_columns(result)
    except Exception as error:
        raise RequestError(f"data_parser failed: {type(error).__name__}: {error}") from error
    if result.keys() != counts.keys():
        raise RequestError(f"data_parser must not change dict keys: it got {sorted(counts)} and gave {sorted(result)}")
    for name, count in counts.items():
        if len(result[name]) != count:
            raise RequestError(f"data_parser changed the number of elements of `{name}`, which was {count}")
    return result


def encoded(data: Any, count: int) -> sending.Values | None:
    values = sending.encode(data, any_dtype=True)
    if values is not None and values.count != count:
        raise InvalidArgument(f"the data has {values.count} rows, which does not match the {count} named")
    return values


def as_batch(columns: dict[str, Any], count: int, dense: bool = False) -> Any:
    """A TensorDict, sorted by name, whose containers depend only on the rows in it."""
    from headrace.columns import nested, tensordicts

    if not columns:
        return tensordicts.build({}, (0,))
    shared: dict[Any, Any] = {}
    rebuilt = {}
    for name in sorted(columns):
        column = columns[name]
        if type(column) is list:
            column = joined(column, shared, dense)
        elif is_tensor(column) and (dense if nested.is_jagged(column) else column.is_nested):
            rows, axis = nested.unbind(column)
            column = joined(rows, shared, dense, axis or 0)
        rebuilt[name] = column
    return tensordicts.build(rebuilt, (count,))


def joined(rows: list[Any], shared: dict[Any, Any], dense: bool = False, usual_axis: int = 0) -> Any:
    """Rows as one tensor if they are tensors of one rank, and one dtype holds all their values. Else as they are."""
    import torch

    from headrace.columns import elements, nested
    from headrace.columns.promotion import exact_dtype

    if not rows or not all(type(row) is torch.Tensor and elements.is_raw(row) for row in rows):
        return rows
    if len({(row.ndim, row.dtype) for row in rows}) > 1:
        if len({row.ndim for row in rows}) > 1 or (dtype := exact_dtype(rows)) is None:
            return rows
        rows = [row.to(dtype) if row.numel() else row.new_empty(row.shape, dtype=dtype) for row in rows]
    axes = [axis for axis, sizes in enumerate(zip(*(row.shape for row in rows))) if len(set(sizes)) > 1]
    if not rows[0].ndim or (dense and not axes):
        return torch.stack(rows)
    return nested.from_rows(rows, None if len(axes) > 1 else axes[0] if axes else usual_axis, shared)


def same(one: Any, other: Any) -> bool:
    """Equality that looks into containers, and compares tensors and arrays by value."""
    if one is other:
        return True
    if is_tensor(one) or is_tensor(other):
        alike = is_tensor(one) and is_tensor(other) and one.is_nested == other.is_nested
        if alike and one.is_nested:
            return same(rows_of(one), rows_of(other))
        return alike and one.dtype == other.dtype and one.shape == other.shape and _all_equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return type(one) is type(other) and one.shape == other.shape and _all_equal(one, other)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return set(one.keys()) == set(other.keys()) and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, (list, tuple)) and isinstance(other, Sequence) and type(one) is type(other):
        return len(one) == len(other) and all(map(same, one, other))
    try:
        return bool(one == other or (one != one and other != other))
    except (RuntimeError, TypeError, ValueError):
        return False


def _all_equal(one: Any, other: Any) -> bool:
    return bool(((one == other) | ((one != one) & (other != other))).all())
