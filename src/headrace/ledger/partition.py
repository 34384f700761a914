"""One table, and the elementary changes to it. Nothing here checks or decides; see `State.apply`."""

from __future__ import annotations

import math
from collections import Counter as Tally
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import TYPE_CHECKING

from headrace.ledger import facts
from headrace.ledger.feed import Feed
from headrace.ledger.fields import Field, make_chunk
from headrace.ledger.groups import Groups, groups_of, with_groups
from headrace.ledger.moves import Moves
from headrace.ledger.records import (
    DELETED,
    DROPPED,
    NO_TAGS,
    PRESENT,
    SET_ASIDE,
    Counter,
    Deal,
    Lease,
    Origin,
    Row,
    Share,
    Task,
)
from headrace.protocol.options import PartitionSettings

if TYPE_CHECKING:
    from headrace.ledger.state import State
    from headrace.ledger.views import View

MAX_LOST_NAMES = 1024
MAX_REASONS = 256


class Partition:
    def __init__(self, state: State, name: str, instance: int) -> None:
        self.state, self.name, self.instance = state, name, instance
        self.settings = PartitionSettings()
        self.counter = Counter(partitions={name: self})
        self.rows: dict[int, Row] = {}
        self.keys: dict[str, Row] = {}
        self.removed: dict[int, Row] = {}  # but still held, and so readable
        self.aside: dict[int, Row] = {}
        self.fields: dict[str, Field] = {}  # also those that were only asked for
        self.written: dict[str, Field] = {}  # in the order first written
        self.tasks: dict[str, Task] = {}
        self.nobody = Task("", 0)  # for waits that name no task
        self.generator: Task | None = None
        self.all_done = 0  # the declared tasks' bits
        self.filter_ended = 0  # bits of the tasks whose filtered streams have ended
        self.groups = Groups(self)
        self.views: list[View] = []
        self.followers: list[View] = []  # those of the views that other tasks' progress can change
        self.sealed = False
        self.dismantled = False
        self.emitted_by: set[str] = set()
        self.rows_put = 0
        self.owed = 0.0  # under a Ratio: samples earned by puts and not yet taken
        self.last_take = 1  # under a Ratio: the rows that its task last asked for at once
        self.changes = 0
        self.feed: Feed | None = None
        self.moves = Moves(state.now)
        self.dropped: Tally[str] = Tally()
        self.dropped_groups: Tally[str] = Tally()
        self.lost: deque[int | str] = deque(maxlen=MAX_LOST_NAMES)

    @property
    def version(self) -> int:
        return self.counter.value

    def field(self, name: str) -> Field:
        field = self.fields.get(name)
        if field is None:
            field = self.fields[name] = Field(name, 1 << len(self.fields), self.state.blobs)
        return field

    def bits(self, names: Iterable[str]) -> int:
        return sum({self.field(name).bit for name in names})

    def task(self, name: str) -> Task:
        task = self.tasks.get(name)
        if task is None:
            task = self.tasks[name] = Task(name, 1 << len(self.tasks))
        return task

    def task_bits(self, names: Iterable[str]) -> int:
        return sum({self.task(name).bit for name in names})

    def earlier(self, task: Task) -> tuple[str, ...]:
        """The tasks that are declared before this one."""
        declared = self.settings.tasks or ()
        return declared[: declared.index(task.name)] if task.name in declared else ()

    def unfinished(self, task: Task) -> int:
        return len(self.rows) - task.done_present - sum(not row.done & task.bit for row in self.aside.values())

    def find(self, ids: Iterable[int]) -> list[Row]:
        return list(map(self.rows.__getitem__, ids))

    def configure(self, settings: PartitionSettings) -> None:
        self.settings = settings
        self.views.clear()  # waiters make new ones, under the new settings
        self.followers.clear()
        for task in (self.nobody, *self.tasks.values()):
            task.views.clear()
        self.all_done = self.task_bits(settings.tasks or ())
        self.generator = self.task(settings.generator) if settings.generator else None
        for name, uses in (settings.uses or {}).items():
            self.task(name).max_uses = uses or math.inf
        if settings.versions is not None:
            self.counter = self.state.counters.setdefault(settings.versions, Counter())
            self.counter.partitions[self.name] = self

    def add_view(self, view: View) -> None:
        self.views.append(view)
        if view.watches_leases or view.taggers or view.feeders:
            self.followers.append(view)

    def remove_view(self, view: View) -> None:
        del view.task.views[view.query]
        self.views.remove(view)
        if view in self.followers:
            self.followers.remove(view)

    def refresh(self, rows: list[Row], task: Task | None = None) -> None:
        """Tells the views. With `task`, only that task's hold on the rows has changed."""
        for view in self.views if task is None else task.views.values():
            view.refresh(rows)
        if task is not None:
            self._tell_followers(rows, task)

    def _withdraw(self, rows: list[Row], task: Task) -> None:
        for view in task.views.values():
            view.withdraw(rows)
        self._tell_followers(rows, task)

    def _tell_followers(self, rows: list[Row], task: Task) -> None:
        for view in self.followers:
            if view.task is not task and view.follows(task):
                view.refresh(rows)

    def set_filter_ended(self, bits: int) -> None:
        changed, self.filter_ended = bits ^ self.filter_ended, bits
        for view in self.followers:
            if view.taggers & changed:
                view.refresh(self.rows.values())

    def _announce(self, rows: list[Row]) -> None:
        """These rows have come, gone or changed their tags."""
        if self.feed is not None:
            self.feed.note([row.id for row in rows], len(self.rows))

    # Rows and cells

    def add(self, fact: facts.Added) -> None:
        new, write = fact.rows, fact.write
        ids = list(range(fact.first, fact.first + new.count * new.repeat))
        ready = 0
        if write is not None:
            blob = self.state.blobs.add(write)
            for column in write.columns:
                field = self.written[column.name] = self.field(column.name)
                field.put(ids, make_chunk(column, new.count, blob, new.version), new.repeat)
                ready |= field.bit
        done = 0
        for task in map(self.task, fact.finished_by):
            done |= task.bit
            task.done_present += len(ids)
        origin = Origin(ready, new.version, fact.emitter is not None)
        second = self.moves.second(self.state.now)
        rows = [
            Row(row, key, tags, tags, origin, ready, done, new.version, None, PRESENT, 0, 0, 0, second)
            for row, key, tags in zip(ids, new.keys or repeat(None), new.tags or repeat(NO_TAGS))
        ]
        self.rows.update(zip(ids, rows))
        if new.keys:
            self.keys.update(zip(new.keys, rows))
        self.rows_put += len(rows)
        self._announce(rows)
        self.state.totals.rows_put += len(rows)
        if self.settings.ratio is not None:
            self.owed += len(rows) * self.settings.ratio.samples_per_insert
        if fact.emitter is not None:
            self.emitted_by.add(fact.emitter)
        late: dict[str, list[Row]] = {}
        if fact.group is None:
            late = self.groups.assign(rows, new.groups, new.repeat, fact.emitter is not None)
        else:
            self.groups.adopt(self.groups.by_id[fact.group], rows)
        if self.generator is not None and fact.emitter == self.generator.name:
            self.groups.inherit_credit([group for group in groups_of(rows) if group.id >= fact.first])
        self.refresh(rows)
        for reason, doomed in late.items():
            self.remove(doomed, reason)

    def write(self, fact: facts.Wrote) -> None:
        unused = [row for row in fact.rows if row < 0]
        rows = self.find([row for row in fact.rows if row >= 0] if unused else fact.rows)
        blob, bits, replaced = self.state.blobs.add(fact.write), 0, False
        for column in fact.write.columns:
            field = self.written[column.name] = self.field(column.name)
            chunk = make_chunk(column, len(fact.rows), blob, fact.version)
            if fact.append:
                field.append(fact.rows, chunk)
            else:
                replaced |= field.erase(fact.rows)
                field.put(fact.rows, chunk)
            if unused:
                field.erase(unused)
            bits |= field.bit
        version = fact.version
        for row in rows:
            row.ready = row.ready & ~bits if fact.append else row.ready | bits
            if replaced:
                self._restamp(row)
            elif version is not None and (row.stamp is None or version < row.stamp):
                row.stamp = version
        self.refresh(rows)

    def _restamp(self, row: Row) -> None:
        versions = (chunk.version for field in self.written.values() for chunk, _ in field.segments(row.id))
        row.stamp = min((version for version in versions if version is not None), default=None)

    def close_cells(self, rows: list[Row], names: list[str]) -> None:
        for field in map(self.field, names):
            for row in rows:
                if row.id in field.open:
                    field.open.remove(row.id)
                    row.ready |= field.bit
        self.refresh(rows)

    def erase(self, rows: list[Row], fields: Iterable[Field]) -> None:
        ids, bits = [row.id for row in rows], 0
        for field in fields:
            field.erase(ids)
            bits |= field.bit
        for row in rows:
            row.ready &= ~bits
            self._restamp(row)
        self.refresh(rows)

    def tag(self, fact: facts.Tagged) -> None:
        rows = self.find(fact.rows)
        tags = [new if fact.replace or not row.tags else {**row.tags, **new} for row, new in zip(rows, fact.tags)]
        self.moves.retag(rows, tags, self.state.now)
        self._announce(rows)
        self.refresh(rows)

    def remove(self, rows: list[Row], reason: str | None, failed_groups: Sequence[int] = ()) -> None:
        for group in [self.groups.by_id[group] for group in failed_groups]:
            self.groups.fail(group, reason or "")
            for view in () if group.rows else self.views:
                view.refresh_group(group)
        if reason is not None:
            self._count_drop(rows, reason, len(failed_groups))
        if self.keys:
            self.moves.remove(rows, self.state.now)
        for row in rows:
            row.state = DELETED if reason is None else DROPPED
            del self.rows[row.id]
            if row.key is not None:
                del self.keys[row.key]
            if row.holds:
                self.removed[row.id] = row
        self._erase_all([row.id for row in rows if not row.holds])
        self._announce(rows)
        for task in self.tasks.values():
            task.done_present -= sum(1 for row in rows if row.done & task.bit)
            if task.held or task.uses:
                for row in rows:
                    task.uses.pop(row.id, None)
                    self.unhold(task, row.id)
        if self.aside:
            for row in rows:
                self.aside.pop(row.id, None)
        if reason is not None:
            for group in groups_of(rows):
                if all(row.state > SET_ASIDE for row in group.rows):
                    self.groups.refund(group)
        self.groups.leave(rows)
        self.refresh(rows)

    def _count_drop(self, rows: list[Row], reason: str, groups: int) -> None:
        if reason == "lost":
            self.lost.extend(row.id if row.key is None else row.key for row in rows)
        reason = self.reason_label(reason)
        self.tally_drop(reason, len(rows))
        if groups:
            self.dropped_groups[reason] += groups
        if (ratio := self.settings.ratio) is not None:
            task = self.task(ratio.task)
            taken = (task.uses.get(row.id, bool(row.done & task.bit)) + (row.id in task.held) for row in rows)
            self.owed -= sum(max(0.0, ratio.samples_per_insert - count) for count in taken)

    def tally_drop(self, reason: str, rows: int) -> None:
        self.dropped[reason] += rows
        self.state.totals.drop(reason, rows)

    def reason_label(self, reason: str) -> str:
        """Free text must not grow the tallies without bound."""
        known = reason in self.dropped or reason in self.dropped_groups
        return reason if known or len(self.dropped) + len(self.dropped_groups) < MAX_REASONS else "other"

    def _erase_all(self, ids: list[int]) -> None:
        if ids:
            for field in self.written.values():
                field.erase(ids)

    def regenerate(self, rows: list[Row]) -> None:
        """Makes the rows as they were put, for every task to do again."""
        groups = groups_of(rows)
        self._count_drop(rows, "regenerated", len(groups))
        for group in groups:
            self.groups.refund(group)
        for row in rows:
            self.erase([row], [field for field in self.written.values() if not row.origin.fields & field.bit])
            row.tags, row.heirs, row.tagged = row.first_tags, 0, self.moves.second(self.state.now)
            for task in self.tasks.values():
                self.unhold(task, row.id)
        self._announce(rows)
        self.unfinish(rows, list(self.tasks.values()))

    def set_aside(self, rows: list[Row]) -> None:
        for row in rows:
            row.state = SET_ASIDE
            self.aside[row.id] = row
            for task in self.tasks.values():
                self.unhold(task, row.id)
        for group in groups_of(rows):
            self.groups.refund(group)
            self.groups.review(group)
        self.refresh(rows)

    # Tasks' progress

    def hold(self, task: Task, rows: list[Row], holder: Lease | Share) -> None:
        held = task.held
        for row in rows:
            held[row.id] = holder
        task.handed += len(rows)
        if self.settings.ratio is not None and self.settings.ratio.task == task.name:
            self.owed -= len(rows)
        if task is self.generator:
            for group in groups_of(rows):
                if not group.started:
                    self.groups.start(group)
            self.refresh(with_groups(rows), task)
        else:
            self._withdraw(rows, task)

    def unhold(self, task: Task, row: int) -> None:
        holder = task.held.pop(row, None)
        if isinstance(holder, Share):
            holder.left -= 1
            if not holder.left:
                self.retire(holder.deal)

    def hand_back(self, task: Task, rows: list[Row]) -> None:
        for row in rows:
            self.unhold(task, row.id)
        if self.settings.ratio is not None and self.settings.ratio.task == task.name:
            self.owed += len(rows)
        self.refresh(rows, task)

    def let_go(self, rows: Iterable[Row]) -> None:
        """A lease or share no longer needs to read these rows."""
        gone = []
        for row in rows:
            row.holds -= 1
            if row.state > SET_ASIDE and not row.holds:
                del self.removed[row.id]
                gone.append(row.id)
        self._erase_all(gone)

    def retire(self, deal: Deal, force: bool = False) -> None:
        """A global batch goes once every rank has finished its share, and every peer has had it."""
        waiting = any(share.left or (len(share.had) < deal.peers and not deal.keep) for share in deal.shares)
        if deal.retired or (waiting and not force):
            return
        deal.retired = True
        if force or not deal.keep:
            del deal.dealer.deals[deal.index]
        for share in deal.shares:
            self.let_go(share.rows)

    def finish(self, task: Task, rows: list[Row], skipped: str | None) -> None:
        if skipped == "tail":
            self.tally_drop(skipped, len(rows))
        elif skipped is None:
            task.finished += len(rows)
            self.state.totals.task(task.name).finished += len(rows)
        replayed = task.max_uses > 1 and skipped is None
        for row in rows:
            if task.held:
                self.unhold(task, row.id)
            row.tries = 0
            if replayed:
                task.uses[row.id] = task.uses.get(row.id, 0) + 1
            if not replayed or task.uses[row.id] >= task.max_uses:
                row.done |= task.bit
                task.done_present += 1
        if task is self.generator:
            for group in groups_of(rows):
                self.groups.review(group)
        if replayed:
            self.refresh(rows, task)
        else:
            self._withdraw(rows, task)

    def unfinish(self, rows: list[Row], tasks: list[Task]) -> None:
        for task in tasks:
            for row in rows:
                task.uses.pop(row.id, None)
                if row.done & task.bit:
                    row.done &= ~task.bit
                    task.done_present -= 1
            for dealer in task.dealers.values():
                dealer.ends.clear()
        for row in with_groups([row for row in rows if row.state == SET_ASIDE]):
            row.state, row.tries = PRESENT, 0
            self.aside.pop(row.id, None)
        for group in groups_of(rows):
            self.groups.review(group)
        self.refresh(with_groups(rows))
        self.set_filter_ended(self.filter_ended & ~sum(task.bit for task in tasks))

    def dismantle(self) -> None:
        self.dismantled = True
        self.groups.clear()
        for field in self.written.values():
            field.clear()
        del self.counter.partitions[self.name]
        # Frees the bulk at once; the few objects left in cycles wait for the collector.
        for index in (self.rows, self.keys, self.fields, self.written, self.tasks, self.views, self.followers):
            index.clear()
