"""The rows that one task has yet to take, sorted by whether they have one set of fields."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, Protocol

from headrace.ledger.ready.pace import Pace
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import RowSet, in_order
from headrace.ledger.table.table import Table
from headrace.protocol.tags import PLAIN_TYPES, visible
from headrace.scheduling.paged import PagedDict


class Follower(Protocol):
    """An index that is built on a backlog."""

    marked: RowSet | None  # rows for it to look at again; None if it has no state of its own
    equals: tuple[str, frozenset[Any]] | None  # it wants only rows whose tag has one of these values
    by_group: bool  # a row matters to it whenever another of its group changes
    sees_all: bool  # and so does any task's progress


class TagIndex:
    """The complete rows by their value of one tag, so that a row concerns only the filters that name its value."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.followers: dict[Any, dict[Follower, None]] = {}
        self.rows_with: dict[Any, RowSet] = {}
        self.tagged = RowSet()
        self._values = PagedDict[Any]()

    def update(self, table: Table, rows: RowSet, complete: RowSet) -> dict[Any, list[int]]:
        """Returns the rows by each value that they had or now have."""
        touched = defaultdict(list)
        for row in rows & self.tagged:
            if row in self._values:
                touched[value := self._values.pop(row)].append(row)
                self.rows_with[value].remove(row)
                if not self.rows_with[value]:
                    del self.rows_with[value]
        self.tagged -= rows
        fit = in_order(rows & complete)
        for row, tags in zip(fit, table.tags.read(fit)):
            if self.tag in tags:
                self.tagged.add(row)
                if type(value := visible(tags[self.tag])) in PLAIN_TYPES and value == value:
                    self._values[row] = value
                    touched[value].append(row)
                    (self.rows_with.get(value) or self.rows_with.setdefault(value, RowSet())).add(row)
        return touched


class Backlog:
    def __init__(self, table: Table, task: Task, fields: tuple[str, ...]) -> None:
        self.table, self.task, self.fields = table, task, fields
        self.complete = RowSet()  # they have all the fields
        self.lacking = RowSet()  # they may still get them
        self.replaced = RowSet()  # they never will, since emitted rows stand in for them
        self.newly_replaced = RowSet()  # those, or their groups, have changed
        self.marked = table.rows.copy()
        self.stirred: dict[Any, None] = {}  # followers that may have changed since their waiters last looked
        self.log: RowSet | None = None  # all the changed rows, while some waiter wants to know
        self.followers: dict[Follower, None] = {}
        self.tag_indexes: dict[str, TagIndex] = {}
        self._unfiltered: dict[Follower, None] = {}
        self._by_group = self._sees_all = self._stateful = 0
        self.unrouted = RowSet()  # sorted, but their followers have yet to hear of it
        self.pace = Pace()
        self.wake: Callable[[], None] | None = None  # while it sleeps; see `Indexes.sleep`

    @property
    def follows_groups(self) -> bool:
        return bool(self._by_group)

    @property
    def follows_other_tasks(self) -> bool:
        return bool(self._sees_all or (self._by_group and self.table.emitted_by))

    def add(self, follower: Follower) -> None:
        self.followers[follower] = None
        self._count(follower, 1)
        if follower.equals is None:
            self._unfiltered[follower] = None
            known: Collection[RowSet] = (self.complete, self.lacking) if follower.sees_all else (self.complete,)
        else:
            tag, values = follower.equals
            if tag not in self.tag_indexes:
                self.tag_indexes[tag] = TagIndex(tag)
                self.unrouted |= self.complete
            index = self.tag_indexes[tag]
            for value in values:
                index.followers.setdefault(value, {})[follower] = None
            known = [index.rows_with[value] for value in values if value in index.rows_with]
        for rows in known if follower.marked is not None else ():
            follower.marked |= rows  # type: ignore[operator]
        self.newly_replaced |= self.replaced

    def remove(self, follower: Follower) -> None:
        del self.followers[follower]
        self.stirred.pop(follower, None)
        self._count(follower, -1)
        if follower.equals is None:
            del self._unfiltered[follower]
            return
        index = self.tag_indexes[follower.equals[0]]
        for value in follower.equals[1]:
            del index.followers[value][follower]
            if not index.followers[value]:
                del index.followers[value]
        if not index.followers:
            del self.tag_indexes[index.tag]

    def _count(self, follower: Follower, step: int) -> None:
        self._by_group += step * follower.by_group
        self._sees_all += step * follower.sees_all
        self._stateful += step * (follower.marked is not None)

    def catch_up(self) -> bool:
        """Does one slice of work, and returns whether that was all."""
        if self.wake is not None:
            self.wake()
        if self.marked:
            rows, self.marked = self.marked, RowSet()
            if self._sort(rows) or self._by_group or self._sees_all:
                if self._stateful:
                    self.unrouted |= rows
                else:
                    self.stirred.update(self._unfiltered)
        if self.unrouted:
            self._route(self.pace.next_slice(self.unrouted, self.table.context.now))
        return not self.unrouted

    def _sort(self, rows: RowSet) -> bool:
        """Returns whether any of the rows is complete, or was. Whole sets at a time, so it is quick at any size."""
        table = self.table
        due = table.due(self.task, rows)
        fit = table.having(self.fields, due)
        lacking = due - fit
        if table.replaced:
            replaced = lacking & table.replaced.get(None, RowSet())
            for name in table.replaced.keys() & self.fields:
                missing = lacking & table.replaced[name]
                replaced |= missing - table.having([name or ""], missing)
            lacking -= replaced
            for each in (self.replaced, self.newly_replaced):
                each -= rows
                each |= replaced
        matters = bool(fit) or self.complete.intersect(rows)
        self.complete -= rows
        self.complete |= fit
        self.lacking -= rows
        self.lacking |= lacking
        if self.log is not None:
            self.log |= rows
        return matters

    def _route(self, rows: RowSet) -> None:
        if self._by_group:
            for group in self.table.groups.of(in_order(rows)):
                rows |= RowSet(group.rows)
            self.newly_replaced |= rows & self.replaced
        for follower in self._unfiltered:
            self._mark(follower, rows)
        for index in self.tag_indexes.values():
            for value, own in index.update(self.table, rows, self.complete).items():
                for follower in index.followers.get(value, ()):
                    self._mark(follower, RowSet(own))

    def _mark(self, follower: Follower, rows: RowSet) -> None:
        self.stirred[follower] = None
        if follower.marked is not None:
            follower.marked |= rows
