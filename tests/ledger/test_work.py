"""How much work a call causes. It is counted, never timed."""

import pytest

from headrace.ledger.ready import orders
from headrace.protocol import commands as do
from headrace.protocol.options import Order, PartitionSettings
from tests.ledger.bench import Bench


def put_groups(bench, count):
    rows = do.NewRows(8 * count, tags=[{"n": 1 + row % 8} for row in range(8 * count)])
    bench.call(do.Put(partition="p", settings=PartitionSettings(group_size=8, tasks=("update",)), rows=rows))


@pytest.mark.parametrize("by", ["highest", "priority"])
def test_a_row_that_goes_does_not_make_an_index_of_rows_place_its_group_again(by, monkeypatch):
    bench, take = Bench(), do.Take(partition="p", task="update", batch_size=4, order=Order(by, "n"))
    put_groups(bench, 8)
    batch = bench.call(take)
    bench.call(do.Commit(partition="p", lease=batch.lease, rows=batch.rows))
    placed, key = [], orders.key
    monkeypatch.setattr(orders, "key", lambda *arguments: placed.append(arguments) or key(*arguments))
    monkeypatch.setattr(bench.ledger, "validate", lambda: None)  # it builds each index afresh
    assert len(bench.call(take).rows) == 4
    assert not placed


def test_an_index_of_groups_hears_that_a_group_has_lost_the_row_that_held_it_back():
    bench = Bench()
    put_groups(bench, 1)
    caller = bench.caller(2)
    assert bench.call(do.Take(partition="p", task="update", groups=1, where={"n": {"<": 8}}), caller=caller) is None
    bench.call(do.Delete(partition="p", rows=[7]))
    assert bench.late[caller].rows == [*range(7)]
