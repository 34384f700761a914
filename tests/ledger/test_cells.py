"""Cells that were put one row at a time, as trainers put them."""

import math

import pytest

from headrace.protocol import commands as do
from headrace.protocol.cells import TENSOR, VARIES, Column, Form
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


@pytest.mark.parametrize(
    ("shapes", "dims"),
    [
        ([(1, 2), (3, 2), (0, 2)], [1, 3, 0]),
        ([(2, 1), (2, 3)], [1, 3]),
        ([(1, 2, 3), (3, 2, 1)], [1, 3, 3, 1]),
        ([(2, 2), (2, 2)], []),
    ],
)
def test_a_read_gives_each_cell_its_extent_on_the_axes_that_vary(shapes, dims):
    bench = Bench()
    for shape in shapes:
        write = bench.write({"x": [(7,) * math.prod(shape)]})
        write.columns = [Column("x", Form(TENSOR, "uint8", shape, True), math.prod(shape))]
        bench.call(do.Put(partition="p", rows=do.NewRows(1), write=write))
    plan = bench.call(do.Get(partition="p", rows=[*range(len(shapes))]))
    assert (plan.fields[0].sizes, plan.fields[0].dims) == (list(map(math.prod, shapes)), dims)
    assert len(bench.shelves.bytes_of(plan.spans[0], plan.homes)) == sum(plan.fields[0].sizes)


def test_a_blob_that_stays_is_trimmed_by_its_dead_cells_and_one_that_goes_is_only_freed():
    bench = Bench()
    put_row(bench, x=(1, 1), y=(2,))
    put_row(bench, x=(3,), y=(4, 4))
    bench.call(do.Update(partition="p", rows=[1, 0], write=bench.write({"z": [(5,), (6, 6)], "empty": [(), ()]})))
    effects = bench.ledger.handle(bench.caller(1), do.Delete(partition="p", rows=[0]), bench.now)
    assert (effects.garbage[1].blobs, effects.garbage[1].ranges) == ([1], {3: [1, 2]})


@pytest.mark.parametrize("rows", [[0, 1, 2], [3, 4], [-1, 0], [2**64 - 1], [0, "key", 2]])
def test_consecutive_ids_are_refused_if_one_is_missing(rows):
    bench = Bench()
    bench.call(do.Put(partition="p", rows=do.NewRows(4)))
    bench.call(do.Delete(partition="p", rows=[1]))
    assert bench.call(do.Get(partition="p", rows=rows)).kind in ("NotFound", "StaleHandle")
