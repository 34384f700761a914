"""A batch's `field_schema`: built from the ledger's descriptions or from values, then cut and joined with its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.columns.elements import is_tensor
from headrace.compat.transfer_queue.values import rows_of
from headrace.protocol.cells import NO_VALUES, TENSOR, VARIES, Cells, Column, Form

Entry = dict[str, Any]
Schema = dict[str, Entry]
Described = Cells | Column | Form | None  # None: named, but never written
SHAPES = "per_sample_shapes"
DTYPES = "per_sample_dtypes"  # only where the field's rows may differ in dtype


def _entry(dtype: Any = None, shapes: Sequence[Any] = (), nested: bool = False, non_tensor: bool = False) -> Entry:
    shape = (tuple(shapes[0]) or (1,)) if shapes else None
    entry = {"dtype": dtype, "shape": shape, "is_nested": nested, "is_non_tensor": non_tensor}
    return {**entry, SHAPES: list(shapes)} if nested else entry


def of_description(described: Described, count: int) -> Entry:
    if described is None or described == NO_VALUES:
        return _entry()
    form = described if isinstance(described, Form) else described.form
    if isinstance(described, Cells) and (forms := described.forms):
        if len({(each.kind, len(each.shape)) for each in forms}) == 1 and forms[0].kind == TENSOR:
            shapes = _for_each_row([each.shape for each in forms], described)
            own = _for_each_row(list(map(_dtype, forms)), described)
            return _entry(None, shapes, nested=bool(shapes[0])) | _with_dtypes(own)
    if form.kind != TENSOR:
        return _entry(non_tensor=True)
    if VARIES not in form.shape:
        return _entry(_dtype(form), [form.shape])
    if isinstance(described, Form):  # some rows lack the field
        return _entry(_dtype(form), nested=True) | {SHAPES: [None] * count}
    dims, cells = iter(described.dims), len(described.dims) // form.shape.count(VARIES)
    shapes = [tuple(next(dims) if size == VARIES else size for size in form.shape) for _ in range(cells)]
    return _entry(_dtype(form), _for_each_row(shapes, described), nested=True)


def _dtype(form: Form) -> Any:
    import torch

    return getattr(torch, form.dtype)


def _with_dtypes(own: list[Any]) -> Entry:
    return {"dtype": own[0] if len(set(own)) == 1 else None, DTYPES: own}


def _for_each_row(of_cells: list[Any], described: Cells | Column) -> list[Any]:
    picks = described.picks if isinstance(described, Cells) else None
    return of_cells if picks is None else [of_cells[pick] for pick in picks]


def of_column(column: Any) -> Entry:
    if not is_tensor(column):
        return _entry(non_tensor=True)
    if column.is_nested:
        return _entry(column.dtype, [tuple(row.shape) for row in rows_of(column)], nested=True)
    return _entry(column.dtype, [tuple(column.shape[1:])])


def shapes(entry: Mapping[str, Any], count: int) -> list[Any]:
    own = entry.get(SHAPES)
    return [entry.get("shape")] * count if own is None else list(own)


def dtypes(entry: Mapping[str, Any], count: int) -> list[Any]:
    own = entry.get(DTYPES)
    return [entry.get("dtype")] * count if own is None else list(own)


def select(schema: Mapping[str, Mapping[str, Any]], positions: Sequence[int] | None = None) -> Schema:
    """A copy, for these rows or for all."""
    chosen = {name: dict(entry) for name, entry in schema.items()}
    for entry in chosen.values():
        if (own := entry.get(SHAPES)) is not None:
            entry[SHAPES] = list(own) if positions is None else [own[position] for position in positions]
        if (own := entry.get(DTYPES)) is not None:
            entry |= _with_dtypes(list(own) if positions is None else [own[position] for position in positions])
    return chosen


def concat(pieces: Sequence[tuple[Schema, int]]) -> Schema:
    """The fields of the first piece, for the rows of all."""
    joined = select(pieces[0][0])
    for name, entry in joined.items():
        entries = [(schema.get(name, {}), count) for schema, count in pieces]
        distinct = {tuple(each["shape"]) for each, _ in entries if each.get("shape") is not None}
        if len(distinct) > 1 or any(each.get("is_nested") for each, _ in entries):
            entry["is_nested"] = True
            entry[SHAPES] = [shape for each, count in entries for shape in shapes(each, count)]
        if any(DTYPES in each for each, _ in entries):
            entry |= _with_dtypes([dtype for each, count in entries for dtype in dtypes(each, count)])
    return joined
