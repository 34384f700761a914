"""Cases that the simulation, which saves in slices while calls go on, reaches too rarely."""

import pytest

from headrace.ledger import Ledger
from headrace.protocol import commands as do
from tests.ledger.bench import Bench


def test_a_later_emit_does_not_get_into_a_snapshot_that_has_begun():
    bench = Bench()
    bench.call(do.Put(partition="p", rows=do.NewRows(1, groups=["a"])))
    bench.call(do.CloseGroups(partition="p", groups=["a"]))
    batch = bench.call(do.Take(partition="p", task="agent"))
    at_once, slow = bench.ledger.snapshot().finish(), bench.ledger.snapshot()
    bench.call(do.Commit(partition="p", lease=batch.lease, rows=batch.rows, emit=do.NewRows(2, groups=["a", "a"])))
    assert slow.finish() == at_once


@pytest.mark.parametrize("restart", [False, True])
def test_an_emit_does_not_bring_back_a_group_that_was_dropped_before_the_snapshot(restart):
    bench = Bench()
    bench.call(do.Put(partition="p", rows=do.NewRows(2, groups=["dropped", "kept"])))
    batch = bench.call(do.Take(partition="p", task="agent"))
    bench.call(do.CloseGroups(partition="p", groups=["dropped", "kept"]))
    bench.call(do.FailGroups(partition="p", groups=["dropped"], reason="too slow"))
    if restart:
        snapshot, bench.ledger = bench.ledger.snapshot().finish(), Ledger()
        bench.ledger.restore(snapshot)
    bench.call(do.Commit(partition="p", lease=batch.lease, rows=batch.rows, emit=do.NewRows(2, groups=batch.groups)))
    assert bench.call(do.Describe(partition="p")).groups == ["kept", "kept"]
