"""Says where the bytes of some rows lie, and how a client is to read them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from headrace.ledger.table.chunks import Cell, Chunk
from headrace.ledger.table.fields import Field, growing
from headrace.ledger.table.rows import Rows
from headrace.protocol.cells import MIXED, TENSOR, VARIES, Cells, Form
from headrace.protocol.replies import Plan

T = TypeVar("T")
NEVER_WRITTEN = Form(TENSOR, "int64", (VARIES,), listed=True)
_Homes = dict[int, list[int]]


def locate(fields: Mapping[str, Field], rows: Rows, names: Sequence[str], partial: Sequence[str] = ()) -> Plan:
    """A field in `partial` is read as it stands, and an absent cell of it is empty."""
    plan = Plan(list(rows), [])
    for name in names:
        field = fields.get(name)
        if field is None or not field.cells:
            cells, spans = Cells(name, NEVER_WRITTEN, [0] * len(rows), [0] * len(rows)), list[int]()
        else:
            form = field.form
            if name in partial and form.shape:
                form = growing(form)
            simple = not (name in partial or field.tails or form.kind == MIXED)
            cells, spans = (_locate_runs if simple else _locate_each)(field, rows, form, plan.homes)
        plan.fields.append(cells)
        plan.spans.append(spans)
    return plan


def _locate_runs(field: Field, rows: Rows, form: Form, homes: _Homes) -> tuple[Cells, list[int]]:
    found = Cells(field.name, form, [])
    spans: list[int] = []
    places = field.cells.runs(rows)
    if field.shared:
        cells = [(p.chunk, (row - p.base) // p.repeat) for start, stop, p in places if p for row in range(start, stop)]
        cells, found.picks = _distinct(cells, cells)
        stretches = _joined(cells)
    else:
        stretches = [(place.chunk, start - place.base, stop - start) for start, stop, place in places if place]
    sizes, dims, varying = found.sizes, found.dims, form.shape.count(VARIES)
    axes = slice(first := form.length_axis, first + varying)
    adjacent, last_blob = form.shape[axes].count(VARIES) == varying, None
    for chunk, position, count in stretches:
        blob = chunk.blob
        # Rows that were put one by one have a chunk for each cell, and a blob each, so there is nothing to cut or join.
        if chunk.count == 1 and blob is not last_blob and (nbytes := chunk.size) and adjacent and not chunk.dims:
            homes[blob.id], last_blob = blob.homes, blob
            spans += (blob.id, chunk.start, nbytes)
            sizes.append(nbytes)
            dims += chunk.form.shape[axes]
            continue
        if nbytes := _add_span(spans, homes, chunk, position, count):
            last_blob = blob
        sizes += chunk.sizes(position, count) if count > 1 else (nbytes,)
        if chunk.form.shape != form.shape:
            for each in range(position, position + count):
                dims += _varying(chunk.shape(each), form)
        elif chunk.dims:
            dims += chunk.dims[position * varying : (position + count) * varying]
    return _locate_each(field, rows, form, homes) if _may_hide_dtypes(field, spans) else (found, spans)


def _locate_each(field: Field, rows: Rows, form: Form, homes: _Homes) -> tuple[Cells, list[int]]:
    found, spans, forms = Cells(field.name, form, []), list[int](), list[Form]()
    cells = list(map(field.segments, rows))
    if field.shared:
        cells, found.picks = _distinct(cells, [each[0] if len(each) == 1 else row for row, each in zip(rows, cells)])
    for segments in cells:
        model = _model(segments) if segments else form if form.shape else NEVER_WRITTEN
        shapes = [chunk.shape(position) for chunk, position in segments]
        if len(shapes) == 1:
            shape = shapes[0]
        else:
            rest = shapes[0][1:] if shapes else tuple(max(extent, 0) for extent in model.shape[1:])
            shape = (sum(each[0] for each in shapes), *rest)
        found.sizes.append(sum(_add_span(spans, homes, chunk, position, 1) for chunk, position in segments))
        found.dims += _varying(shape, form)
        forms.append(Form(model.kind, model.dtype, shape))
    found.forms = forms if form.kind == MIXED or _may_hide_dtypes(field, spans) else None
    return found, spans


def _may_hide_dtypes(field: Field, spans: list[int]) -> bool:
    """Whether these cells are all empty, in a field where empty cells may have a dtype of their own."""
    return not spans and len(field.forms.live()) > 1


def _model(segments: list[Cell]) -> Form:
    """The form of the first segment that is not empty, which gives the cell its dtype."""
    return next((chunk.form for chunk, position in segments if chunk.span(position, 1)[1]), segments[0][0].form)


def _varying(shape: tuple[int, ...], form: Form) -> list[int]:
    return [extent for extent, declared in zip(shape, form.shape) if declared == VARIES]


def _distinct(items: list[T], identities: Sequence[Hashable]) -> tuple[list[T], list[int] | None]:
    """One item for each identity, and where each of the given items is among those."""
    chosen = dict(zip(identities, items))
    if len(chosen) == len(items):
        return items, None
    positions = {identity: position for position, identity in enumerate(chosen)}
    return list(chosen.values()), [positions[identity] for identity in identities]


def _joined(cells: list[Cell]) -> list[tuple[Chunk, int, int]]:
    """The chunk, first position and count of each stretch of consecutive cells."""
    found: list[tuple[Chunk, int, int]] = []
    for chunk, position in cells:
        if found and (last := found[-1])[0] is chunk and last[1] + last[2] == position:
            found[-1] = (chunk, last[1], last[2] + 1)
        else:
            found.append((chunk, position, 1))
    return found


def _add_span(spans: list[int], homes: _Homes, chunk: Chunk, position: int, count: int) -> int:
    offset, nbytes = chunk.span(position, count)
    if nbytes:
        blob = chunk.blob
        homes[blob.id] = blob.homes
        if spans and spans[-3] == blob.id and spans[-2] + spans[-1] == offset:
            spans[-1] += nbytes
        else:
            spans += (blob.id, offset, nbytes)
    return nbytes
