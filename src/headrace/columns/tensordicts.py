"""TensorDicts as batches, as columns and inside objects. Importing this module imports torch and tensordict.

A row of a TensorDict column is stored as the object `(batch_size, {key: (layout, value)})`, with the batch size of one
row. The layout says how the entry was held: "dense", a jagged axis, "strided", "list", or "tensordict" for another
such pair.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

from headrace.columns import elements, nested
from headrace.errors import InvalidArgument, InvalidType

Row = tuple[tuple[int, ...], dict[str, tuple[Any, Any]]]

_AMBIGUOUS = (
    "field {field!r} is a NonTensorData whose list is as long as the batch, so each row gets one item of it. To say "
    "so, write NonTensorStack(*items). To give every row the whole list, write NonTensorStack(*[items] * rows)."
)


def entries(batch: Any) -> Mapping[str, Any]:
    """The columns of a TensorDict, with non-tensor ones still in their wrappers."""
    if not isinstance(batch, LazyStackedTensorDict) or batch.stack_dim:
        return dict(batch.items())
    members = [dict(member.items()) for member in batch.tensordicts]
    columns = {}
    for name in dict.fromkeys(name for member in members for name in member):
        for row, member in enumerate(members):
            if name not in member:
                raise InvalidArgument(f"field {name!r}: row {row} of the stack lacks it")
        try:
            columns[name] = batch.get(name)
        except RuntimeError:  # shapes differ
            columns[name] = [member[name] for member in members]
    return columns


def unwrap(column: Any, field: str | None = None) -> Any:
    """A tensor collection as a column: a TensorDict stays, and any other gives its rows. Else the value itself.

    A caller that is about to store the column names its `field`, so that the user is warned of a guess.
    """
    if not is_tensor_collection(column):
        return column
    if not column.batch_size:
        raise InvalidType(f"a {type(column).__name__} needs a batch size to be a column")
    if isinstance(column, NonTensorStack):
        return _items_privately(column) if private_route_works() else column.tolist()
    if isinstance(column, NonTensorData):
        data, count = column.data, column.batch_size[0]
        if field is not None and isinstance(data, list) and len(data) == count > 0:
            warnings.warn(_AMBIGUOUS.format(field=field), stacklevel=1)  # one place, so Python shows it once a field
        # TensorDict wraps whole any array that it cannot turn into a tensor.
        is_wrapped = isinstance(data, np.ndarray) and data.ndim and data.dtype not in elements.SHARED_NAMES
        return data if (is_wrapped or isinstance(data, list)) and len(data) == count else [data] * count
    return column if isinstance(column, TensorDict) else list(column.unbind(0))


def split(column: Any, field: str) -> list[Row]:
    """The rows of a TensorDict, each able to stand alone."""
    rows: list[Row] = [(tuple(column.batch_size[1:]), {}) for _ in range(column.batch_size[0])]
    for key, entry in column.items():
        path = f"{field}.{key}"
        layout, values = _split_entry(unwrap(entry, path), path)
        for (_, row), value in zip(rows, values):
            row[key] = layout, value
    return rows


def _split_entry(entry: Any, field: str) -> tuple[Any, Sequence[Any]]:
    if isinstance(entry, TensorDict):
        return "tensordict", split(entry, field)
    if not isinstance(entry, torch.Tensor):
        return "list", entry
    if not entry.is_nested:
        return "dense", entry.detach().cpu().unbind()
    values, axis = nested.unbind(entry)
    return "strided" if axis is None else axis, values


def join(rows: list[Row], shared: nested.SharedOffsets) -> Any:
    """Rows as one TensorDict, or as a list of them if their keys or batch sizes differ."""
    if not rows:
        return TensorDict(batch_size=[0])
    size, first = rows[0]
    if any(other != size or row.keys() != first.keys() for other, row in rows):
        return [single(row) for row in rows]
    columns = {key: _join_entry([row[key] for _, row in rows], shared) for key in first}
    return build(columns, (len(rows), *size))


def _join_entry(cells: list[tuple[Any, Any]], shared: nested.SharedOffsets) -> Any:
    layouts, values = {layout for layout, _ in cells}, [value for _, value in cells]
    if layouts == {"tensordict"}:
        return join(values, shared)
    if layouts & {"tensordict", "list"} or len({(value.dtype, value.ndim) for value in values}) > 1:
        return [single(value) if layout == "tensordict" else value for layout, value in cells]
    axes = {axis for axis, sizes in enumerate(zip(*(value.shape for value in values))) if len(set(sizes)) > 1}
    axes |= layouts - {"dense", "strided"}
    if "strided" in layouts or len(axes) > 1:
        return nested.strided(values)
    return nested.from_rows(values, axes.pop(), shared) if axes else torch.stack(values)


def single(row: Row) -> Any:
    """One row as a TensorDict of its own."""
    size, cells = row
    result = TensorDict(batch_size=size)
    for key, (layout, value) in cells.items():
        if layout == "list":
            value = NonTensorData(value, batch_size=size)
        result.set(key, single(value) if layout == "tensordict" else value)
    return result


def persistent_id(value: Any) -> tuple[Any, ...] | None:
    if type(value) is TensorDict:
        return "tensordict", dict(value.items()), tuple(value.batch_size), list(value.names)
    if type(value) is NonTensorData:
        return "nontensor", value.data, tuple(value.batch_size)
    if type(value) is NonTensorStack and value.stack_dim == 0 and value.tensordicts:
        return "stack", list(value.tensordicts)
    return None


def persistent_load(label: str, content: Any, batch_size: Sequence[int] = (), names: Sequence[Any] = ()) -> Any:
    if label == "tensordict":
        return TensorDict(content, batch_size=batch_size, names=names if any(names) else None)
    return NonTensorData(content, batch_size=batch_size) if label == "nontensor" else NonTensorStack(*content)


def build(values: Mapping[str, Any], batch_size: tuple[int, ...]) -> Any:
    """A TensorDict of columns that are known to have this batch size."""
    columns = {name: value if isinstance(value, torch.Tensor) else _entry(value) for name, value in values.items()}
    if len(batch_size) > 1:
        for name, value in values.items():
            if isinstance(value, list):
                columns[name] = NonTensorStack(*(_spread(item, batch_size[1:]) for item in value))
    if private_route_works():
        return TensorDict._new_unsafe(columns, batch_size=torch.Size(batch_size), nested=False)
    return TensorDict(columns, batch_size=batch_size)


def _spread(item: Any, batch_size: tuple[int, ...]) -> Any:
    if batch_size and isinstance(item, list) and len(item) == batch_size[0]:
        return NonTensorStack(*(_spread(part, batch_size[1:]) for part in item))
    return NonTensorData(item, batch_size=batch_size)


def _entry(column: Any) -> Any:
    if isinstance(column, np.ndarray) and column.dtype in elements.SHARED_NAMES:
        return torch.from_numpy(column)
    if not isinstance(column, (list, np.ndarray)):
        return column
    if not len(column):
        return NonTensorData(None, batch_size=[0])  # a stack cannot be empty in every version
    return _stack_privately(column) if private_route_works() else NonTensorStack(*map(NonTensorData, column))


def _items_privately(stack: Any) -> Any:
    """`tolist`, which in older versions spends microseconds on each item."""
    # A stack in shared memory, which is always locked, keeps proxies in place of its items.
    if stack.ndim == 1 and not stack.is_locked and set(map(type, stack.tensordicts)) == {NonTensorData}:
        with suppress(KeyError):
            return [member._non_tensordict["data"] for member in stack.tensordicts]
    return stack.tolist()


@cache
def _blank_state() -> tuple[Any, ...]:
    stack = NonTensorStack(NonTensorData(None))
    item = vars(stack.tensordicts[0])
    return vars(stack), item, item["_non_tensordict"], vars(item["_tensordict"])


def _stack_privately(items: Any) -> Any:
    """Copies the state of blank objects, since the constructors spend their time checking what is known here."""
    stack_state, item_state, fields, inner_state = _blank_state()
    new, set_state, storage = object.__new__, object.__setattr__, type(inner_state["_tensordict"])
    members = []
    for item in items:
        inner, member = new(TensorDict), new(NonTensorData)
        set_state(inner, "__dict__", {**inner_state, "_tensordict": storage()})
        set_state(member, "__dict__", {**item_state, "_tensordict": inner, "_non_tensordict": {**fields, "data": item}})
        members.append(member)
    stack: Any = new(NonTensorStack)
    vars(stack).update(stack_state, tensordicts=members, _batch_size=torch.Size([len(members)]))
    return stack


@cache
def private_route_works() -> bool:
    """Whether this tensordict's internals are as expected: both routes must give objects of the same make."""
    try:
        items = ["a", None]
        fast, slow = _stack_privately(items), NonTensorStack(*map(NonTensorData, items))
        batch = TensorDict._new_unsafe({"x": fast}, batch_size=torch.Size([2]), nested=False)
        return bool(
            vars(fast).keys() == vars(slow).keys()
            and vars(fast.tensordicts[0]).keys() == vars(slow.tensordicts[0]).keys()
            and fast.batch_size == batch.batch_size == slow.batch_size
            and list(batch.keys()) == ["x"]
            and batch.get("x").tolist() == _items_privately(slow) == items
        )
    except Exception:
        return False
