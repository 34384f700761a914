"""Which bytes of a field an index comes to, and the cells that those bytes make."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
from msgspec.structs import replace

from headrace.columns.decoding import cell_shapes, cut, true_extents
from headrace.columns.elements import Array
from headrace.errors import InvalidArgument, InvalidType
from headrace.protocol.cells import ARRAY, MIXED, TENSOR, VARIES, Cells, Form
from headrace.protocol.windows import Window

Index = tuple[slice, ...]
Slices = Mapping[str, slice | Index | Sequence[slice | Index]]
Box = tuple[range, ...]  # the elements wanted of one cell: a range for each axis


def checked_slices(slices: object) -> dict[str, Index | list[Index]]:
    """A copy in which every index is a tuple, and every bound a plain integer."""
    if not isinstance(slices, Mapping):
        raise InvalidType(f"slices must be a dict of field names to slices, not {type(slices).__name__}")
    return {
        name: [_checked(name, each) for each in index] if isinstance(index, list) else _checked(name, index)
        for name, index in slices.items()
    }


def _checked(name: str, index: Any) -> Index:
    parts = index if isinstance(index, tuple) else (index,)
    try:
        bounds = [[None if at is None else operator.index(at) for at in (p.start, p.stop, p.step)] for p in parts]
    except (AttributeError, TypeError):
        bounds = None
    if bounds is None or not all(isinstance(part, slice) for part in parts):
        raise InvalidType(f"field {name!r}: an index is a slice of whole numbers, or a tuple of them, not {index!r}")
    if any(step == 0 for _, _, step in bounds):
        raise InvalidArgument(f"field {name!r}: a slice's step cannot be zero")
    return tuple(slice(*each) for each in bounds)


def one_a_row(name: str, index: Index | list[Index], count: int) -> list[Index]:
    if isinstance(index, list) and len(index) != count:
        raise InvalidArgument(f"field {name!r}: {len(index)} slices were given for {count} rows")
    return index if isinstance(index, list) else [index] * count


class Wanted:
    """What each row wants of its cell in one field."""

    def __init__(self, cells: Cells, index: Index | list[Index] = ()) -> None:
        self.cells, self._picks = cells, range(len(cells.sizes)) if cells.picks is None else cells.picks
        form, self._shapes = _layout(cells)
        indices = one_a_row(cells.name, index, len(self._picks))
        boxes = [_box(cells.name, self._shapes[pick], each) for pick, each in zip(self._picks, indices)]
        self.form = _sliced_form(form, boxes, index)
        self.pieces: list[tuple[Box, ...]] = [(box,) for box in boxes]  # a row is its pieces, joined on the token axis

    def lengths(self) -> list[int]:
        return [self._shape(pieces)[self.form.length_axis] for pieces in self.pieces]

    def keep(self, chunks: Sequence[Sequence[slice]]) -> None:
        """Narrows each row to these chunks of its tokens."""
        axis = self.form.length_axis
        self.pieces = [
            tuple((*box[:axis], box[axis][chunk], *box[axis + 1 :]) for chunk in each)
            for (box,), each in zip(self.pieces, chunks)
        ]
        self.form = replace(self.form, shape=(*self.form.shape[:axis], VARIES, *self.form.shape[axis + 1 :]))

    def tokens(self) -> list[list[range]]:
        """Where each row's tokens lie in its whole cell."""
        axis = self.cells.form.length_axis
        return [[box[axis] for box in pieces if box] for pieces in self.pieces]

    def windows(self) -> list[Window]:
        starts, windows = list(accumulate(self.cells.sizes, initial=0)), list[Window]()
        for pick, pieces in self._distinct():
            for box in filter(all, pieces):
                window = _window(starts[pick], self._shapes[pick], self._itemsize(pick), box)
                last = windows[-1] if windows else None
                if last and not (last.steps or window.steps) and last.offset + last.run == window.offset:
                    windows[-1] = Window(last.offset, last.run + window.run)
                else:
                    windows.append(window)
        return windows

    def restore(self, buffer: Array) -> Cells:
        """Rearranges the bytes of `windows` in place, and describes the cells that they then are."""
        distinct, form = self._distinct(), self.form
        shapes = [self._shape(pieces) for _, pieces in distinct]
        sizes = [math.prod(shape) * self._itemsize(pick) for (pick, _), shape in zip(distinct, shapes)]
        for (pick, pieces), cell in zip(distinct, cut(buffer, sizes)):
            _rearrange(cell, pieces, self._itemsize(pick), form.length_axis)
        dims = [extent for shape in shapes for extent, declared in zip(shape, form.shape) if declared == VARIES]
        result = Cells(self.cells.name, form, sizes, dims)
        if form.kind == MIXED and (forms := self.cells.forms):
            result.forms = [replace(forms[pick], shape=shape) for (pick, _), shape in zip(distinct, shapes)]
        if len(distinct) < len(self.pieces):
            result.picks = [distinct[each] for each in zip(self._picks, self.pieces)]
        return result

    def _distinct(self) -> dict[tuple[int, tuple[Box, ...]], int]:
        """Rows that want the same part of the same cell have it sent once."""
        return {each: position for position, each in enumerate(dict.fromkeys(zip(self._picks, self.pieces)))}

    def _itemsize(self, pick: int) -> int:
        return self.cells.sizes[pick] // max(1, math.prod(self._shapes[pick]))

    def _shape(self, pieces: tuple[Box, ...]) -> tuple[int, ...]:
        shape, axis = list(map(len, pieces[0])), self.form.length_axis
        for box in pieces[1:]:
            shape[axis] += len(box[axis])
        return tuple(shape)


def _layout(cells: Cells) -> tuple[Form, list[tuple[int, ...]]]:
    """The field's form, and the shape of each distinct cell."""
    forms = (cells.forms or []) if cells.form.kind == MIXED else [cells.form]
    if any(form.kind not in (TENSOR, ARRAY) for form in forms):
        raise InvalidType(f"field {cells.name!r} holds objects, and only tensors and arrays can be sliced")
    if cells.form.kind == MIXED:
        return cells.form, [form.shape for form in forms]
    form, dims = true_extents(cells)
    return form, cell_shapes(form, dims, len(cells.sizes))


def _box(name: str, shape: tuple[int, ...], index: Index) -> Box:
    if len(index) > len(shape) and shape != (0,):  # a cell that has yet to be written has no rank of its own
        raise InvalidArgument(f"field {name!r}: an index for {len(index)} axes cannot slice a cell of shape {shape}")
    return tuple(range(extent)[part or slice(None)] for extent, part in zip_longest(shape, index[: len(shape)]))


def _sliced_form(form: Form, boxes: list[Box], index: Index | list[Index]) -> Form:
    """An axis that varied still does, so that the container does not depend on which rows are read."""
    if not isinstance(index, list):
        parts = zip(form.shape, (*index, *[slice(None)] * len(form.shape)))
        return replace(form, shape=tuple(size if size == VARIES else len(range(size)[part]) for size, part in parts))
    extents = [{len(box[axis]) for box in boxes} or {size} for axis, size in enumerate(form.shape)]
    shape = tuple(
        each.pop() if len(each) == 1 and size != VARIES else VARIES for each, size in zip(extents, form.shape)
    )
    return replace(form, shape=shape, listed=True)


def _window(offset: int, shape: tuple[int, ...], itemsize: int, box: Box) -> Window:
    """The box's elements in ascending order, in as few steps as will do."""
    run, stride, steps = itemsize, itemsize, list[tuple[int, int]]()
    for extent, wanted in zip(reversed(shape), reversed(box)):
        offset += min(wanted[0], wanted[-1]) * stride
        count, gap, stride = len(wanted), abs(wanted.step) * stride, stride * extent
        if count == 1:
            continue
        if not steps and gap == run:
            run *= count
        elif steps and gap == math.prod(steps[0]):
            steps[0] = count * steps[0][0], steps[0][1]
        else:
            steps.insert(0, (count, gap))
    return Window(offset, run, tuple(steps))


def _rearrange(cell: Array, pieces: tuple[Box, ...], itemsize: int, axis: int) -> None:
    """The pieces arrive one after another, each in ascending order."""
    if not len(cell) or not ((axis and len(pieces) > 1) or any(each.step < 0 for box in pieces for each in box)):
        return
    flat, shapes = cell.view((np.void, itemsize)), [tuple(map(len, box)) for box in pieces]
    arrays = [
        np.flip(piece.reshape(shape), tuple(at for at, each in enumerate(box) if each.step < 0))
        for piece, shape, box in zip(cut(flat, list(map(math.prod, shapes))), shapes, pieces)
    ]
    flat[:] = np.concatenate(arrays, axis).ravel()
