"""Takes whose index needs many slices of work, while other calls go on between the slices."""

import pytest

from headrace.ledger.table.rows import SLICE_ROWS
from headrace.ledger.waiting.waiters import CATCH_UP_SECONDS
from headrace.protocol import commands as do
from headrace.protocol.options import Order, PartitionSettings
from headrace.protocol.replies import Ended, Granted
from tests.ledger.bench import Bench, received

MANY = 16 * SLICE_ROWS


class Stepped(Bench):
    """It does long work only when it is told to."""

    def absorb(self, effects):
        self.late.update(received(effects))

    def work(self):
        self.absorb(self.ledger.work(self.now))

    def finish_work(self):
        while self.ledger.busy:
            self.work()

    def pass_time(self, seconds):
        self.now += seconds
        self.absorb(self.ledger.tick(self.now))

    def put(self, count, partition="p", **new):
        self.call(do.Put(partition=partition, settings=PartitionSettings(group_size=4), rows=do.NewRows(count, **new)))

    def start_take(self, partition="p", session=2, **terms):
        caller = self.caller(session)
        self.absorb(self.ledger.handle(caller, do.Take(partition=partition, task="update", **terms), self.now))
        return caller


@pytest.fixture
def bench():
    return Stepped()


WRITERS = {
    "puts": lambda bench: bench.put(MANY, tags=[{"n": 1}] * MANY),
    "tags": lambda bench: bench.call(do.Update(partition="p", rows=[*range(MANY)], tags=[{"n": 2}] * MANY)),
}
TERMS = {
    "groups": {"groups": 2},
    "priority": {"batch_size": 8, "order": Order("priority", "n")},
    "equal": {"batch_size": 8, "where": {"n": {"in": [1, 2]}}},
    "stale": {"batch_size": 8, "max_staleness": 1},
}


@pytest.mark.parametrize("waits_first", [False, True])
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_steady_writer_cannot_starve_a_take(bench, writer, terms, waits_first):
    bench.put(0 if waits_first else MANY, tags=None if waits_first else [{"n": 1}] * MANY)
    caller = bench.start_take(**TERMS[terms])
    if waits_first:
        WRITERS["puts"](bench)
    for _ in range(3 * MANY // SLICE_ROWS):
        if caller not in bench.late:
            WRITERS[writer](bench)
            bench.work()
    assert len(bench.late[caller].rows) == 8


def test_a_long_index_build_does_not_hold_up_another_partition(bench):
    bench.put(0, "quiet")
    quiet = bench.start_take("quiet", groups=2)
    bench.put(16 * MANY, "busy")
    busy = bench.start_take("busy", groups=2)
    bench.put(MANY, "quiet")
    while quiet not in bench.late:
        bench.work()
    assert busy not in bench.late


def two_takes_of_stale_rows(bench, count):
    bench.put(count)
    bench.call(do.Seal(partition="p"))
    bench.call(do.Advance(partition="p", to=5))
    callers = [bench.start_take(session=session, fields=("y",), batch_size=8, max_staleness=1) for session in (2, 3)]
    bench.finish_work()
    bench.call(do.Update(partition="p", rows=[*range(count)], write=bench.write({"y": [()] * count}), version=0))
    return callers


@pytest.mark.parametrize("slices", range(1, 8))
def test_every_worker_hears_of_the_end_after_stale_rows_are_dropped_in_slices(bench, slices):
    callers = two_takes_of_stale_rows(bench, slices * SLICE_ROWS)
    bench.finish_work()
    assert [bench.late.get(caller) for caller in callers] == [Ended(), Ended()]


@pytest.mark.parametrize("turns", range(16))
def test_the_second_worker_is_served_if_the_first_goes_away_meanwhile(bench, turns):
    first, second = two_takes_of_stale_rows(bench, 6 * SLICE_ROWS)
    for _ in range(turns):
        bench.work()
    bench.absorb(bench.ledger.cancel(first, bench.now))
    bench.finish_work()
    assert bench.late.get(second) == Ended()


def test_rows_that_came_before_the_deadline_are_handed_out(bench):
    bench.put(0)
    caller = bench.start_take(groups=2, timeout=1)
    bench.put(MANY)
    bench.pass_time(1.1)
    bench.finish_work()
    assert isinstance(bench.late[caller], Granted)


def test_a_take_that_finds_too_few_rows_after_its_deadline_times_out_at_once(bench):
    bench.put(MANY)
    caller = bench.start_take(groups=MANY, timeout=1)
    bench.pass_time(1.1)
    bench.finish_work()
    bench.pass_time(0)
    assert f"{MANY // 4} are ready" in bench.late[caller].message


def test_a_take_times_out_and_says_why_if_indexing_takes_too_long(bench):
    bench.put(MANY)
    caller = bench.start_take(groups=2, timeout=1)
    bench.pass_time(1 + CATCH_UP_SECONDS)
    assert (bench.late[caller].kind, "indexes the rows" in bench.late[caller].message) == ("Timeout", True)
