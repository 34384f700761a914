"""A table's indexes. They are only caches: none is saved, and no outcome depends on which of them exist."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from headrace.ledger.ready.backlog import Backlog
from headrace.ledger.ready.index import Query, ReadyIndex, Rule
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import Rows, RowSet
from headrace.ledger.table.table import Table
from headrace.protocol.commands import Take

MAX_IDLE = 8  # indexes of one task that nobody waits on


@dataclass
class _Sleepers:
    """Backlogs that wait for the same fields."""

    missed: RowSet = field(default_factory=RowSet)
    on_wake: dict[Backlog, Callable[[], None]] = field(default_factory=dict)


class Indexes:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._all: dict[Query, ReadyIndex] = {}  # least recently used first, as in `_idle`
        self._idle: dict[Task, dict[ReadyIndex, None]] = {}
        self._backlogs: dict[Task, dict[tuple[str, ...], Backlog]] = {}
        self._awake: dict[Backlog, None] = {}
        self._asleep: dict[tuple[str, ...], _Sleepers] = {}
        self._nosy: list[Backlog] = []  # those that may follow groups, or other tasks' progress
        table.changed, table.left_behind = self._mark, self._mark_left_behind

    def __iter__(self) -> Iterator[ReadyIndex]:
        return iter(self._all.values())

    def __reversed__(self) -> Iterator[ReadyIndex]:
        return reversed(self._all.values())

    def _mark(self, rows: RowSet, task: Task | None) -> None:
        if task is None:
            table = self._table
            for fields, sleepers in list(self._asleep.items()):
                sleepers.missed |= rows
                if table.sealed or table.replaced or table.having(fields, rows):
                    self._wake(*sleepers.on_wake)
            for backlog in self._awake:
                backlog.marked |= rows
            return
        for backlog in self._backlogs[task].values() if task in self._backlogs else ():
            if backlog.wake is not None:
                backlog.wake()
            backlog.marked |= rows
        for backlog in self._nosy:
            if backlog.follows_other_tasks:
                backlog.marked |= rows

    def _mark_left_behind(self, rows: Rows) -> None:
        """A backlog cannot find these by itself, since a row that has gone no longer tells its group."""
        for backlog in self._nosy:
            if backlog.follows_groups:
                backlog.marked.update(rows)

    def sleep(self, backlog: Backlog, on_wake: Callable[[], None]) -> None:
        """For one that has no complete row. Until it may have, a change costs it nothing, however many tasks wait."""
        del self._awake[backlog]
        self._asleep.setdefault(backlog.fields, _Sleepers()).on_wake[backlog] = on_wake
        backlog.wake = partial(self._wake, backlog)

    def _wake(self, *backlogs: Backlog) -> None:
        for backlog in backlogs:
            sleepers = self._asleep[backlog.fields]
            backlog.marked |= sleepers.missed
            backlog.wake = self._awake[backlog] = None
            sleepers.on_wake.pop(backlog)()
            if not sleepers.on_wake:
                del self._asleep[backlog.fields]

    def find(self, query: Query, take: Take) -> ReadyIndex | None:
        index = self._all.pop(query, None)
        if index is not None:
            self._all[query], index.take = index, take
            if not index.waiters:
                idle = self._idle[index.task]
                idle[index] = idle.pop(index)
        return index

    def create(self, task: Task, query: Query, take: Take, rules: Sequence[Rule]) -> ReadyIndex:
        backlogs = self._backlogs.setdefault(task, {})
        if query.fields not in backlogs:
            backlogs[query.fields] = Backlog(self._table, task, query.fields)
            self._awake[backlogs[query.fields]] = None
        backlog = backlogs[query.fields]
        index = self._all[query] = ReadyIndex(backlog, query, take, rules)
        backlog.add(index)
        if (index.by_group or index.sees_all) and backlog not in self._nosy:
            self._nosy.append(backlog)
        self._rest(index)
        return index

    def add_waiter(self, index: ReadyIndex) -> None:
        index.waiters += 1
        self._idle.get(index.task, {}).pop(index, None)

    def remove_waiter(self, index: ReadyIndex) -> None:
        index.waiters -= 1
        if not index.waiters and not index.discarded:
            self._rest(index)

    def _rest(self, index: ReadyIndex) -> None:
        idle = self._idle.setdefault(index.task, {})
        idle[index] = None
        if len(idle) > MAX_IDLE:
            del idle[oldest := next(iter(idle))], self._all[oldest.query]
            oldest.discarded, backlog = True, oldest.backlog
            backlog.remove(oldest)
            if not backlog.followers:
                del self._backlogs[backlog.task][backlog.fields], self._awake[backlog]
                self._nosy = [each for each in self._nosy if each is not backlog]

    def discard_all(self) -> None:
        """Their waiters then make new ones."""
        self._wake(*[backlog for sleepers in self._asleep.values() for backlog in sleepers.on_wake])
        for index in self._all.values():
            index.discarded = True
        for each in (self._all, self._idle, self._backlogs, self._awake, self._nosy):
            each.clear()

    def catch_up(self) -> Iterator[None]:
        """Brings every index up to date, and yields between slices."""
        for index in list(self._all.values()):
            while not index.discarded and not index.catch_up():
                yield
