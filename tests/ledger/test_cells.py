"""Cells that were put one row at a time, as trainers put them."""

import pytest

from headrace.protocol import commands as do
from headrace.protocol.cells import TENSOR, VARIES, Form
from tests.ledger.bench import Bench


def put_row(bench, listed=True, **cells):
    """A single cell has no axis that varies."""
    write = bench.write({name: [cell] for name, cell in cells.items()})
    for column in write.columns:
        column.form, column.sizes, column.dims = Form(TENSOR, "uint8", (*column.dims,), listed), column.sizes[0], []
    bench.call(do.Put(partition="p", rows=do.NewRows(1), write=write))


@pytest.mark.parametrize("listed", [(False, False, False), (True, True, True), (False, False, True)])
def test_a_field_widens_to_cover_its_cells_and_the_invariants_agree(listed):
    bench = Bench()
    for length, each in enumerate(listed, 1):
        put_row(bench, each, x=(7,) * length)
    assert bench.call(do.Describe(partition="p")).fields == {"x": Form(TENSOR, "uint8", (VARIES,), any(listed))}
