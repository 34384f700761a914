"""Judges the ledger's replies against the promises, from what a client could know."""

from collections import defaultdict
from dataclasses import dataclass, field

from headrace.ledger import facts
from headrace.protocol import commands as do
from headrace.protocol.replies import Done, Granted


@dataclass
class Row:
    partition: str
    group: object
    cells: dict
    first_cells: dict
    stamps: dict  # the oldest of each field
    open: set = field(default_factory=set)
    finishes: dict = field(default_factory=lambda: defaultdict(int))


@dataclass
class Hold:
    session: int
    take: do.Take
    version: int
    rows: set
    ends_by: float


class Auditor:
    """It learns from the facts only what rules decide by themselves: which rows go, and which start again."""

    def __init__(self, shelves, settings):
        self.shelves, self.settings = shelves, settings
        self.rows, self.holds, self.next_id = {}, {}, 0
        self.versions = defaultdict(int)
        self.shares = {}
        self.grants = self.commits = 0

    def added(self, partition, done, new, columns, version):
        assert not done.count or done.first >= self.next_id, "an id was used twice"
        assert done.count == new.count * new.repeat, "a put was not whole"
        for offset in range(done.count):
            cells = {name: column[offset // new.repeat] for name, column in columns.items()}
            group = new.groups[offset] if new.groups else None
            self.rows[done.first + offset] = Row(partition, group, cells, dict(cells), dict.fromkeys(cells, version))
        self.next_id = max(self.next_id, done.first + done.count)

    def wrote(self, ids, columns, version, append=False):
        for position, row in ((position, self.rows[i]) for position, i in enumerate(ids) if i is not None):
            for name, column in columns.items():
                before = row.stamps.get(name) if append else None
                row.cells[name] = (row.cells.get(name, ()) if append else ()) + column[position]
                row.stamps[name] = min((stamp for stamp in (before, version) if stamp is not None), default=None)
                (row.open.add if append else row.open.discard)(name)

    def answered(self, session, command, values, reply, now):
        """For the first answer to a call."""
        if isinstance(reply, Granted) and reply.lease:
            self._granted(session, command, reply, now)
        elif not isinstance(reply, Done):
            return
        elif isinstance(command, do.Put):
            self.added(command.partition, reply, command.rows, values[0], command.rows.version)
        elif isinstance(command, do.Update):
            self.wrote(command.rows, values[0], command.version)
        elif isinstance(command, do.Commit):
            self._committed(command, values, reply)
        elif isinstance(command, (do.Release, do.Drop)) and command.lease in self.holds:
            self.holds[command.lease].rows -= set(command.rows)
        elif isinstance(command, do.Advance):
            self.versions[command.partition] = reply.count

    def _granted(self, session, take, granted, now):
        self.grants += 1
        real = [i for position, i in enumerate(granted.rows) if position not in granted.masked]
        assert len(set(real)) == len(real), "a row is twice in one batch"
        again = False
        if take.ranks:
            seat = (take.partition, granted.instance, take.task, granted.index, take.ranks.rank)
            again = seat in self.shares
            assert self.shares.setdefault(seat, len(granted.rows)) == len(granted.rows), "peers got different batches"
        else:
            assert len(real) <= (take.batch_size or len(real)), "a batch is too large"
        self.holds[granted.lease] = Hold(session, take, granted.version, set(real), now + (take.lease_timeout or 1e18))
        if again or not granted.plan or not all(granted.plan.homes.values()):
            return
        columns, limit = self.shelves.read(granted.plan), (self.settings[take.partition].uses or {}).get(take.task, 1)
        for position, i in ((position, i) for position, i in enumerate(granted.rows) if i in real):
            row = self.rows[i]
            assert row.partition == take.partition, "a row came from another partition"
            assert row.finishes[take.task] < limit, f"row {i} was handed out after `{take.task}` had finished it"
            for name in take.fields:
                assert name in take.partial or name not in row.open, f"an open cell of row {i} was handed out"
                assert columns[name][position] == row.cells.get(name, () if name in take.partial else None), (
                    "wrong value"
                )
            stamps = [stamp for stamp in row.stamps.values() if stamp is not None]
            if take.max_staleness is not None and stamps:
                assert granted.version - min(stamps) <= take.max_staleness, f"row {i} is too stale"
            for serial, other in self.holds.items():
                if serial != granted.lease and other.take.task == take.task and other.ends_by > now:
                    assert i not in other.rows or other.take.ranks, f"row {i} is leased twice"

    def _committed(self, command, values, done):
        hold = self.holds.get(command.lease)
        assert hold is not None, "a commit was accepted from a worker that had lost its lease"
        self.commits += 1
        task, version = hold.take.task, hold.version if command.version is None else command.version
        ids = [i if i >= 0 and i not in done.rows else None for i in command.rows]
        self.wrote(ids, values[0], version, append=command.done is not None)
        limit = (self.settings[command.partition].uses or {}).get(task, 1)
        for i, finished in zip(ids, command.done or [True] * len(ids)):
            if i is not None and finished:
                row = self.rows[i]
                row.finishes[task] += 1
                assert row.finishes[task] <= limit, f"`{task}` finished row {i} twice"
                row.open -= row.open if command.done else {*hold.take.partial, *hold.take.writes}
        hold.rows -= set(command.rows)
        if done.count:
            self.added(command.partition, done, command.emit, values[1], version)

    def decided(self, fact):
        if isinstance(fact, facts.Removed) and fact.reason is None:
            self._freed(fact)
        if isinstance(fact, (facts.Regenerated, facts.SetAside)):
            for hold in self.holds.values():
                hold.rows -= set(fact.rows)
        if isinstance(fact, facts.Regenerated):
            for row in map(self.rows.get, fact.rows):
                row.cells = {name: cell for name, cell in row.cells.items() if name in row.first_cells}
                row.stamps = {name: stamp for name, stamp in row.stamps.items() if name in row.first_cells}
                row.open &= row.first_cells.keys()
                row.finishes.clear()
        elif isinstance(fact, facts.Unfinished):
            for i in fact.rows:
                self.rows[i].finishes.pop(fact.task, None)
        elif isinstance(fact, (facts.Dissolved, facts.Loaded)):
            self.shares.clear()

    def _freed(self, fact):
        for hold in self.holds.values():
            hold.rows -= set(fact.rows)

    def revoke(self, condition):
        self.holds = {serial: hold for serial, hold in self.holds.items() if not condition(serial, hold)}
