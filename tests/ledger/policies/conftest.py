"""Every test here runs twice: as it reads, and with a restart from a snapshot before each call."""

import pytest

from headrace.ledger import Ledger
from headrace.protocol import commands
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Done, Failed, NoRoom
from tests.ledger.bench import Bench, store_status


class Partition:
    """One partition of a bare ledger. Row ids count from 0, and a call that would wait times out at once."""

    def __init__(self, restarts, **settings):
        self.bench, self._restarts = Bench(), restarts
        self.call(commands.Open, settings=PartitionSettings(**settings))

    def restart(self):
        bench, old = self.bench, self.bench.ledger
        bench.ledger = new = Ledger(now=bench.now)
        new.restore(old.snapshot().finish())
        new.resume(bench.now)
        bench.absorb(new.store_joined(store_status(1), list(old.state.blobs.by_id), bench.now))
        for session in old.state.sessions:
            bench.absorb(new.attach(session, "worker", bench.now))

    def call(self, kind, **arguments):
        if self._restarts:
            self.restart()
        caller = self.bench.caller(1)
        reply = self.bench.call(kind(partition="p", **arguments), caller=caller)
        if reply is None:
            self.pass_time(0)
            reply = self.bench.late.pop(caller)
        if isinstance(reply, Failed):
            raise reply.error()
        return reply

    def pass_time(self, seconds):
        self.bench.now += seconds
        self.bench.absorb(self.bench.ledger.tick(self.bench.now))

    def write(self, field, count):
        return self.bench.write({field: [(1,)] * count})

    def put(self, count, **new):
        """Returns whether the rows went in."""
        reply = self.call(commands.Put, rows=commands.NewRows(count, **new))
        assert isinstance(reply, (Done, NoRoom))
        return isinstance(reply, Done)

    def take(self, task, batch_size=None, **terms):
        return self.call(commands.Take, task=task, batch_size=batch_size, timeout=0, **terms)

    def blocked(self, task, batch_size=None, **terms):
        """Asserts that the take would have to wait, and returns the reason."""
        with pytest.raises(TimeoutError) as caught:
            self.take(task, batch_size, **terms)
        return str(caught.value)

    def commit(self, batch, field=None, **options):
        """Returns the batch's rows."""
        write = field and self.write(field, len(batch.rows))
        self.call(commands.Commit, lease=batch.lease, rows=batch.rows, write=write, **options)
        return batch.rows

    def release(self, batch, failed=False):
        self.call(commands.Release, lease=batch.lease, rows=batch.rows, failed=failed)
        return batch.rows

    def drop(self, batch):
        self.call(commands.Drop, lease=batch.lease, rows=batch.rows, reason="bad")

    def advance(self, to=None):
        self.call(commands.Advance, to=to)

    def rows(self):
        return self.call(commands.Describe).rows

    def status(self):
        return self.call(commands.Status).status.partitions["p"]


@pytest.fixture(params=[False, True], ids=["live", "restarting"])
def partition(request):
    return lambda **settings: Partition(request.param, **settings)
