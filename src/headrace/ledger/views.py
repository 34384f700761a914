"""What is ready for one kind of take, kept up to date as rows change so that nothing rescans a partition.

A view's *unit* is a group if the take wants whole groups, else a row. A group's id is that of its first row.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from headrace.ledger.groups import groups_of
from headrace.ledger.records import Group, Row, Task
from headrace.protocol.commands import Take
from headrace.protocol.options import Order
from headrace.protocol.tags import visible
from headrace.scheduling.pools import Ordered, Pool, Uniform, Weighted
from headrace.scheduling.where import compile_undecided, compile_where

if TYPE_CHECKING:
    from headrace.ledger.partition import Partition
    from headrace.ledger.waiting import Waiter

OUT, FILTERED, PENDING, READY = range(4)
OLDEST = Order()
_ONE_ROW = (1, None, None)


class Query(Struct, frozen=True, gc=False):
    fields: tuple[str, ...]
    where: bytes
    whole_groups: bool
    stale: str | None  # None without a bound on staleness
    order: Order
    peek: bool

    @classmethod
    def of(cls, take: Take) -> Query:
        fields = tuple(name for name in take.fields if name not in take.partial) if take.partial else take.fields
        where = msgspec.msgpack.encode(take.where) if take.where else b""
        stale = None if take.max_staleness is None else take.on_stale
        whole = take.whole_groups or take.groups is not None
        return cls(fields, where, whole, stale, take.order or OLDEST, take.peek)


class View:
    def __init__(self, partition: Partition, task: Task, query: Query, take: Take) -> None:
        self.partition, self.task, self.query = partition, task, query
        self.settings = partition.settings
        self.take = take  # the latest, for explanations
        self.where = compile_where(take.where)
        self._undecided = compile_undecided(take.where or {})
        self.taggers = partition.task_bits(partition.earlier(task)) if self.where else 0  # may set tags that it tests
        self.feeders = _feeders(partition, task) if query.whole_groups else 0
        self.need = partition.bits(query.fields)
        generates = task is partition.generator and not query.peek
        self.gated = generates and partition.settings.gate is not None
        self.rationed = partition.settings.quota is not None and not generates and not query.peek
        self.watches_leases = query.stale == "wait"
        by = query.order.by
        self.pool: Pool = Uniform() if by == "random" else Weighted() if by == "priority" else Ordered()
        self.ready: dict[int, tuple[int, int | None, Any]] = {}  # unit: rows, stamp, key in the pool
        self.rows = 0
        self.pending: dict[int, int | None] = {}  # units that may still become ready, with their stamps
        self.passed: set[int] = set()  # rows for which emitted rows stand in
        self.ready_by_stamp: dict[int, set[int]] = {}
        self.pending_by_stamp: Counter[int] = Counter()
        self.changes = 0
        self.has_choosers = False  # whether some take has named its rows, or a sampler
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self._thresholds: Counter[int] = Counter()  # of the waiters
        self._keyed = self.gated or self.watches_leases or task.max_uses > 1 or by not in ("oldest", "random")
        self.plain = not (self._keyed or self.rationed or query.whole_groups or query.stale or self.where)
        self.refresh(partition.rows.values())
        for group in partition.groups.unclosed.values():
            self.refresh_group(group)

    def follows(self, other: Task) -> bool:
        """Whether another task's progress can change what is ready."""
        feeds = other.bit & self.feeders and other.name in self.partition.emitted_by
        return self.watches_leases or bool(other.bit & self.taggers or feeds)

    def refresh(self, rows: Collection[Row]) -> None:
        self.changes += 1
        if self.plain:
            self._refresh_plain(rows)
        elif self.query.whole_groups:
            for unit in {row.group or row: None for row in rows}:
                self._place(unit.id, *(self._judge_group(unit) if isinstance(unit, Group) else self._judge_one(unit)))
        else:
            if self._keeps_parents:
                rows = [*rows, *(row for group in groups_of(rows) for row in group.rows if row.heirs)]
            for row in rows:
                self._place(row.id, *self._judge_one(row))

    def withdraw(self, rows: list[Row]) -> None:
        """`refresh` for rows that the view's task has just taken or finished, which need no judging."""
        if not self.plain:
            return self.refresh(rows)
        self.changes += 1
        ready, pending, discard = self.ready, self.pending, self.pool.discard
        for row in rows:
            if ready.pop(row.id, None):
                discard(row.id)
            elif pending:
                pending.pop(row.id, None)
        self.rows = len(ready)
        return None

    def refresh_group(self, group: Group) -> None:
        """After the group itself has changed; it may have no rows left."""
        if self.query.whole_groups:
            self.changes += 1
            self._place(group.id, *self._judge_group(group))

    def _refresh_plain(self, rows: Iterable[Row]) -> None:
        """`_place` for the commonest take, at a third of the cost."""
        ready, pending, pool, judge = self.ready, self.pending, self.pool, self.judge
        for row in rows:
            unit, verdict = row.id, judge(row)
            if verdict == READY:
                if unit not in ready:
                    ready[unit] = _ONE_ROW
                    pool.add(unit, None)
            elif ready.pop(unit, None):
                pool.discard(unit)
            if verdict == PENDING:
                pending[unit] = None
            elif pending:
                pending.pop(unit, None)
        self.rows = len(ready)

    def judge(self, row: Row) -> int:
        if row.state or row.done & self.task.bit or row.id in self.task.held:
            return OUT
        missing = self.need & ~row.ready
        if missing:
            if not missing & row.heirs:
                return PENDING
            if not self.query.peek:
                self.passed.add(row.id)
            return OUT
        if self.where is None or self.where(row.tags):
            return READY
        return PENDING if self.taggers and self.may_tag(row) and self._undecided(row.tags) else FILTERED

    def may_tag(self, row: Row) -> int:
        """The bits of the earlier tasks that have yet to see this row."""
        return self.taggers & ~(row.done | self.partition.filter_ended)

    @property
    def _keeps_parents(self) -> bool:
        """To regenerate emitted rows takes their parent, so that must not be freed while they wait."""
        return self.query.stale == "regenerate" and bool(self.partition.emitted_by)

    def is_growing(self, group: Group) -> bool:
        """Whether a session has emitted rows for itself to go on from."""
        partition = self.partition
        feeders = self.feeders & partition.task_bits(partition.emitted_by) if partition.emitted_by else 0
        return bool(feeders) and any(row.origin.emitted and not row.state and feeders & ~row.done for row in group.rows)

    def passes_over(self, row: Row) -> bool:
        """Whether emitted rows stand in for this one."""
        if self._keeps_parents and row.group and any(self.judge(each) != OUT for each in row.group.rows):
            return False
        unfinished = not (row.state or row.done & self.task.bit or row.id in self.task.held)
        return unfinished and bool(self.need & ~row.ready & row.heirs)

    def _judge_one(self, row: Row) -> tuple[int, list[Row]]:
        verdict = self.judge(row)
        if verdict == READY and self.rationed and row.group is not None and row.group.enrolled is None:
            verdict = PENDING
        return verdict, [row]

    def _judge_group(self, group: Group) -> tuple[int, list[Row]]:
        if not group.closed and not self.watches_leases:
            return PENDING, []
        verdicts = list(map(self.judge, group.rows))
        if group.closed and not any(verdicts):
            return OUT, []
        members = [row for row, verdict in zip(group.rows, verdicts) if verdict != OUT]
        if PENDING in verdicts or not group.closed or self.is_growing(group):
            return PENDING, members
        if FILTERED in verdicts or not members:
            return OUT, []
        return PENDING if self.rationed and group.enrolled is None else READY, members

    def _place(self, unit: int, verdict: int, members: list[Row]) -> None:
        stamp = self._stamp(members, verdict) if self.query.stale and verdict >= PENDING else None
        entry = (len(members), stamp, self._key(members, stamp) if self._keyed else None) if verdict == READY else None
        old = self.ready.get(unit)
        if entry != old:
            if old is not None:
                self._withdraw(unit, old)
            if entry is not None:
                self.ready[unit] = entry
                self.rows += entry[0]
                self.pool.add(unit, entry[2])
                if stamp is not None:
                    self.ready_by_stamp.setdefault(stamp, set()).add(unit)
        if (was := self.pending.pop(unit, None)) is not None:
            self.pending_by_stamp[was] -= 1
            if not self.pending_by_stamp[was]:
                del self.pending_by_stamp[was]
        if verdict == PENDING:
            self.pending[unit] = stamp
            if stamp is not None:
                self.pending_by_stamp[stamp] += 1

    def _withdraw(self, unit: int, entry: tuple[int, int | None, Any]) -> None:
        del self.ready[unit]
        self.rows -= entry[0]
        self.pool.discard(unit)
        if entry[1] is not None:
            self.ready_by_stamp[entry[1]].remove(unit)
            if not self.ready_by_stamp[entry[1]]:
                del self.ready_by_stamp[entry[1]]

    def _stamp(self, members: list[Row], verdict: int) -> int | None:
        stamps = [row.stamp for row in members if row.stamp is not None]
        if verdict == PENDING and self.watches_leases:
            # Work in flight will carry the version at which its lease began.
            holders = (task.held.get(row.id) for task in self.partition.tasks.values() for row in members)
            stamps += [holder.version for holder in holders if holder is not None]
        return min(stamps, default=None)

    def _key(self, members: list[Row], stamp: int | None) -> Any:
        order, first = self.query.order, members[0]
        values = [_number(row.tags.get(order.tag)) for row in members] if order.tag else []
        numbers = [value for value in values if value is not None]
        if order.by == "random":
            return None
        if order.by == "priority":
            return min(max(max(numbers, default=0.0), 0.0), 1e15) ** order.exponent
        return (
            self.gated and not (first.group and first.group.started),  # work already paid for goes first
            stamp if self.watches_leases and stamp is not None else math.inf,
            self.task.uses.get(first.id, 0),
            -max(numbers, default=-math.inf) if order.by == "highest" else min(numbers, default=math.inf),
        )

    def members(self, unit: int) -> list[Row]:
        """The rows of a ready unit."""
        group = self.partition.groups.by_id.get(unit) if self.query.whole_groups else None
        if group is None:
            return [self.partition.rows[unit]]
        if self.ready[unit][0] == len(group.rows):
            return group.rows
        return [row for row in group.rows if self.judge(row) == READY]

    def add_waiter(self, waiter: Waiter) -> None:
        self.waiters[waiter] = None
        self._thresholds[self._threshold(waiter)] += 1

    def remove_waiter(self, waiter: Waiter) -> None:
        if self.waiters.pop(waiter, True) is None:
            self._thresholds -= Counter([self._threshold(waiter)])

    def _threshold(self, waiter: Waiter) -> int:
        """The fewest ready rows that could answer it."""
        take = waiter.command
        assert isinstance(take, Take)
        may_be_short = take.groups or take.max_tokens or take.min_size is not None or self.settings.max_tries
        return 1 if may_be_short or self.gated or self.query.stale else take.batch_size or 1

    def may_answer(self) -> bool:
        """False only if no take of this view could be answered, so that its waiters need no look."""
        partition = self.partition
        changed = partition.dismantled or self.settings is not partition.settings
        special = self.rationed or self.passed or self.task.dealers or self.has_choosers
        return bool(self.rows >= min(self._thresholds, default=1) or partition.sealed or changed or special)

    def older_than(self, version: int) -> list[int]:
        """The ready units whose oldest stamp is before this version."""
        return [unit for stamp, units in self.ready_by_stamp.items() if stamp < version for unit in units]

    def exhausted(self) -> bool:
        """Whether no other row can still become ready."""
        partition = self.partition
        if not partition.sealed or self.pending:
            return False
        emitters = partition.settings.emitters or ()
        return not any(partition.unfinished(partition.task(name)) for name in emitters if name != self.task.name)

    def step_exhausted(self) -> bool:
        """Whether the quota allows no other row before the next version."""
        groups = self.partition.groups
        if not self.rationed or groups.quota_left() > 0:
            return False
        if self.query.whole_groups:
            return not any(unit in self.pending for unit in groups.enrolled)
        return not any(row.id in self.pending for group in groups.enrolled.values() for row in group.rows)


def _feeders(partition: Partition, task: Task) -> int:
    """The tasks before this one that may emit rows."""
    settings = partition.settings
    names = {*(settings.emitters or ()), settings.generator or task.name} - {task.name}
    return partition.task_bits(sorted(names.intersection(partition.earlier(task)) if settings.tasks else names))


def _number(value: Any) -> float | None:
    value = visible(value)
    return value if isinstance(value, (int, float)) and not math.isnan(value) else None
