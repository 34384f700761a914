"""Bytes to columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from headrace.columns import elements, objects
from headrace.columns.elements import Array
from headrace.columns.options import Pad, ReadOptions, value_for
from headrace.errors import InvalidArgument, InvalidType, PickleRefused
from headrace.protocol.cells import ARRAY, MIXED, TENSOR, VARIES, Cells, Form


def decode(fields: Sequence[Cells], buffers: Sequence[Array], options: ReadOptions) -> dict[str, Any]:
    """One column for each field. The results take over the buffers; that of a field of objects may be `Joined`."""
    values: dict[str, Any] = {}
    shared_offsets: dict[Any, Any] = {}
    for cells, buffer in zip(fields, buffers):
        if cells.picks is not None:
            cells, buffer = _one_cell_a_row(cells, cells.picks, buffer)
        if cells.forms and options.own_dtypes:
            cells = replace(cells, form=Form(MIXED))
        try:
            if cells.form.kind not in (TENSOR, ARRAY):
                values[cells.name] = _opaque(cells, buffer, options, shared_offsets)
                continue
            column = _Elements(cells, buffer, options.numpy)
            if options.pad is None or not column.form.is_jagged:
                values[cells.name] = column.as_put(options.jagged, shared_offsets)
                continue
            values[cells.name] = column.padded(options.pad)
            if options.pad.lengths:
                name = f"{cells.name}_lengths"
                if any(field.name == name for field in fields):
                    raise InvalidArgument(f"its lengths would hide the field {name!r}; use Pad(lengths=False)")
                lengths = np.array(column.lengths(), np.int64)
                values[name] = lengths if options.numpy else elements.to_tensor(lengths, "int64")
        except (InvalidArgument, PickleRefused) as error:
            raise type(error)(f"field {cells.name!r}: {error}") from error.__cause__
    return values


def cut(flat: Array, sizes: Sequence[int]) -> list[Array]:
    return [flat[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def _stored_dtype(form: Form) -> np.dtype[Any]:
    return elements.carrier(form.dtype) if form.kind == TENSOR else elements.array_dtype(form.dtype)


def true_extents(cells: Cells) -> tuple[Form, list[int]]:
    """The form and dims of raw cells. Ones that are absent, or joined from segments, leave their form on axis 0."""
    form = cells.form
    if VARIES not in form.shape:
        itemsize = _stored_dtype(form).itemsize
        if cells.sizes.count(math.prod(form.shape) * itemsize) != len(cells.sizes):
            step = math.prod(form.shape[1:]) * itemsize
            return Form(form.kind, form.dtype, (VARIES, *form.shape[1:]), True), [size // step for size in cells.sizes]
    return form, cells.dims


def cell_shapes(form: Form, dims: list[int], count: int) -> list[tuple[int, ...]]:
    extents = iter(dims)
    return [tuple([next(extents) if size == VARIES else size for size in form.shape]) for _ in range(count)]


def filler(form: Form, value: float, as_numpy: bool) -> Array:
    """One element of padding for a field of this form."""
    return _Elements(Cells("", form, []), np.empty(0, np.uint8), as_numpy).filler(value)


def _one_cell_a_row(cells: Cells, picks: list[int], buffer: Array) -> tuple[Cells, Array]:
    """Gives each row a copy of its cell, so that changing one row changes no other."""
    pieces, width = cut(buffer, cells.sizes), cells.form.shape.count(VARIES)
    spread = Cells(
        cells.name,
        cells.form,
        [cells.sizes[pick] for pick in picks],
        [size for pick in picks for size in cells.dims[pick * width : (pick + 1) * width]],
        None if cells.forms is None else [cells.forms[pick] for pick in picks],
    )
    return spread, np.concatenate([pieces[pick] for pick in picks]) if picks else buffer[:0]


class _Elements:
    """A field of raw elements, and the containers that it can come back in."""

    __slots__ = ("count", "dims", "flat", "form", "is_torch", "name")

    def __init__(self, cells: Cells, buffer: Array, as_numpy: bool) -> None:
        form, self.dims = true_extents(cells)
        self.name, self.form, self.count = cells.name, form, len(cells.sizes)
        self.is_torch = form.kind == TENSOR and not as_numpy
        self.flat = elements.from_bytes(buffer, _stored_dtype(form))
        if form.kind == TENSOR and as_numpy:
            self.flat = elements.to_numpy(self.flat, form.dtype)

    def lengths(self) -> list[int]:
        width = self.form.shape.count(VARIES)
        return self.dims[::width] if width else [self.form.shape[0]] * self.count

    def rows(self) -> list[Array]:
        if self.form.shape == (VARIES,):
            return cut(self.flat, self.dims)
        shapes = cell_shapes(self.form, self.dims, self.count)
        pieces = cut(self.flat, [math.prod(shape) for shape in shapes])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes)]

    def finish(self, array: Array) -> Any:
        return elements.to_tensor(array, self.form.dtype) if self.is_torch else array

    def as_put(self, always_jagged: bool, shared_offsets: dict[Any, Any]) -> Any:
        shape = self.form.shape
        if not (self.form.is_jagged or (always_jagged and shape and self.is_torch)):
            return self.finish(self.flat.reshape(self.count, *shape))
        if not self.is_torch:
            return self.rows()
        import headrace.columns.nested as nested

        if shape.count(VARIES) > 1:
            return nested.strided([self.finish(row) for row in self.rows()], self.finish(self.flat).dtype)
        axis, lengths = self.form.length_axis, self.lengths()
        if axis and self.count > 1:
            values = np.concatenate(self.rows(), axis)
        else:
            values = self.flat.reshape(*shape[:axis], sum(lengths), *shape[axis + 1 :])
        return nested.jagged(self.finish(values), lengths, axis, shared_offsets)

    def padded(self, pad: Pad) -> Any:
        rows, shape = self.rows(), list(self.form.shape)
        for axis in [axis for axis, size in enumerate(shape) if size == VARIES] or [0]:
            longest = max((row.shape[axis] for row in rows), default=0)
            shape[axis] = longest + -longest % int(pad.multiple)
        result = np.full((self.count, *shape), self.filler(value_for(pad.value, self.name)), self.flat.dtype)
        for target, row in zip(result, rows):
            if pad.side == "right":
                target[tuple(map(slice, row.shape))] = row
            else:
                target[tuple(slice(full - size, None) for full, size in zip(shape, row.shape))] = row
        return self.finish(result)

    def filler(self, value: float) -> Array:
        """The pad value as one element. A float may be rounded, but nothing may wrap round or overflow."""
        filler = np.zeros(1, self.flat.dtype)
        element = self.finish(filler)
        is_float = element.is_floating_point() or element.is_complex() if self.is_torch else filler.dtype.kind in "fc"
        try:
            with np.errstate(over="raise"):
                element[0] = float(value) if is_float else int(value)
            kept = element[0].item()
            fits = (math.isfinite(abs(kept)) or not math.isfinite(value)) if is_float else kept == value
        except (ArithmeticError, RuntimeError, TypeError, ValueError):
            fits = False
        if not fits:
            raise InvalidArgument(f"{self.form.dtype} cannot hold the pad value {value!r}; give a value by field")
        return filler


def _opaque(cells: Cells, buffer: Array, options: ReadOptions, shared_offsets: dict[Any, Any]) -> Any:
    kind = cells.form.kind
    if kind == MIXED:
        pieces = zip(cells.forms or (), cut(buffer, cells.sizes), strict=True)
        return [_single(row, form, piece, options) for row, (form, piece) in enumerate(pieces)]
    if kind == objects.OBJECT:
        return objects.load_rows(cells.sizes, buffer, options)
    if kind == objects.TENSORDICT and not options.numpy and all(cells.sizes):
        from headrace.columns import tensordicts

        return tensordicts.join(objects.load_rows(cells.sizes, buffer, options), shared_offsets)
    return [_single(row, cells.form, piece, options) for row, piece in enumerate(cut(buffer, cells.sizes))]


def _single(row: int, form: Form, cell: Array, options: ReadOptions) -> Any:
    if form.kind in (TENSOR, ARRAY):
        column = _Elements(Cells("", form, [len(cell)]), cell, options.numpy)
        array = column.rows()[0]
        return column.finish(array) if column.is_torch else array[()]
    if form.kind == objects.OBJECT or not len(cell):
        return objects.load_row(row, cell, options)
    if form.kind != objects.TENSORDICT:
        raise InvalidType(f"row {row}: this version of Headrace does not know cells of kind {form.kind!r}")
    stored = objects.load_row(row, cell, options)
    if options.numpy:
        return _as_dict(stored)
    from headrace.columns import tensordicts

    return tensordicts.single(stored)


def _as_dict(stored: Any) -> dict[str, Any]:
    return {key: _as_dict(value) if layout == "tensordict" else value for key, (layout, value) in stored[1].items()}
