import functools

import msgspec
import numpy as np
import pytest

from headrace.columns import ReadOptions, decode, encode
from headrace.protocol.cells import MIXED, VARIES, Cells, Column, Form, merge_forms


class Table:
    """Stands in for the ledger and store: cuts writes into cells, and joins chosen cells into reads."""

    def __init__(self):
        self.cells = {}  # field -> (its write's form, shape, bytes) of each row

    def put(self, columns):
        encoded = encode(columns)
        described = msgspec.msgpack.decode(msgspec.msgpack.encode(encoded.columns), type=list[Column])
        for column, parts in zip(described, encoded.parts, strict=True):
            assert all(part.format == "B" and part.ndim == 1 and part.contiguous and len(part) for part in parts)
            blob, dims, start = b"".join(parts), iter(column.dims), 0
            sizes = [column.sizes] * encoded.count if isinstance(column.sizes, int) else column.sizes
            assert (len(sizes), sum(sizes)) == (encoded.count, len(blob))
            cells = self.cells.setdefault(column.name, [])
            assert len({form.dtype for form in [column.form, *(cell[0] for cell in cells)]} - {""}) <= 1
            for size in sizes:
                shape = tuple(next(dims) if extent == VARIES else extent for extent in column.form.shape)
                cells.append((column.form, shape, blob[start : start + size]))
                start += size
        return self

    def get(self, rows=None, **options):
        fields, buffers = [], []
        for name, cells in self.cells.items():
            form = functools.reduce(merge_forms, [cell[0] for cell in cells])
            wanted = list(range(len(cells))) if rows is None else rows
            distinct = list(dict.fromkeys(wanted))
            chosen = [cells[row] for row in distinct]
            field = Cells(name, form, [len(data) for _, _, data in chosen])
            field.dims = [size for _, shape, _ in chosen for size, axis in zip(shape, form.shape) if axis == VARIES]
            if form.kind == MIXED:
                field.forms = [Form(own.kind, own.dtype, shape, own.listed) for own, shape, _ in chosen]
            if len(distinct) < len(wanted):
                field.picks = [distinct.index(row) for row in wanted]
            fields.append(field)
            buffers.append(aligned(b"".join(data for _, _, data in chosen)))
        return decode(fields, buffers, ReadOptions(**options))


def aligned(data):
    spare = np.empty(len(data) + 64, np.uint8)
    buffer = spare[-spare.ctypes.data % 64 :][: len(data)]
    buffer[:] = np.frombuffer(data, np.uint8)
    return buffer


@pytest.fixture
def table():
    return Table()


@pytest.fixture
def through():
    """Puts each column in turn as the field "x", and reads it."""

    def run(*columns, **options):
        table = Table()
        for column in columns:
            table.put({"x": column})
        return table.get(**options)["x"]

    return run


@pytest.fixture(params=["private", "public"])
def route(request, monkeypatch):
    from headrace.columns import nested, tensordicts

    assert nested._twins_work()
    for module in (nested, tensordicts):
        assert module.private_route_works()
        if request.param == "public":
            monkeypatch.setattr(module, "private_route_works", lambda: False)
