"""A partition's groups, with the gate and the quota that count them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from headrace.ledger.records import PRESENT, SET_ASIDE, Group, Row
from headrace.scheduling.pools import Ordered

if TYPE_CHECKING:
    from headrace.ledger.partition import Partition

MAX_FORBIDDEN = 65536


class Groups:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self.by_id: dict[int, Group] = {}
        self.by_name: dict[int | str | None, Group] = {}  # None: the one that fills in order of arrival
        self.unclosed: dict[int, Group] = {}
        # Late rows of a failed group must not start a new one: the reason, and how many are still to come.
        self.forbidden: dict[int | str | None, tuple[str, float]] = {}
        self.complete = 0
        self.running: set[int] = set()
        self.admitted: int | None = None  # started and not dropped since; None before the first
        self.candidates = Ordered()  # for the quota: complete, and not yet enrolled
        self.enrolled: dict[int, Group] = {}
        self.step = (0, 0)  # a version, and the groups enrolled during it
        self.closed_step: tuple[int, str] | None = None  # a version, and the first task to be told of its end

    # Membership

    def find(self, name: int | str | None) -> Group | None:
        """By what a batch calls the group: its name, or else its number."""
        numbered = self.by_id.get(name) if isinstance(name, int) else None
        return self.by_name.get(name) or (numbered if numbered and numbered.name is None else None)

    def assign(
        self, rows: list[Row], names: list[int | str] | None, repeat: int, emitted: bool
    ) -> dict[str, list[Row]]:
        """Puts new rows into groups. Returns, by reason, those whose group has failed."""
        settings, late = self._partition.settings, dict[str, list[Row]]()
        size = settings.group_size
        if names is None and (own := self.own_size(repeat)):
            for start in range(0, len(rows), own):
                self.join(self._create(rows[start], None), rows[start : start + own], close=True)
        elif names is not None or size is not None:
            for name, members in _stretches(rows, names):
                if emitted and name not in self.by_name and (numbered := self.find(name)):
                    self.adopt(numbered, members)
                    continue
                while members:
                    members = self._place(name, members, size or math.inf, late)
        return late

    def own_size(self, repeat: int) -> int | None:
        """The size of the groups that unnamed rows form among themselves, if they do not fill up with later ones."""
        settings = self._partition.settings
        size = settings.group_size
        if size is not None:
            return size if repeat % size == 0 else None
        return repeat if repeat > 1 or settings.generator is not None else None

    def _place(self, name: int | str | None, rows: list[Row], size: float, late: dict[str, list[Row]]) -> list[Row]:
        """Places as many of the rows as one group takes, and returns the rest."""
        if name in self.forbidden:
            reason, expected = self.forbidden.pop(name)
            count = int(min(len(rows), expected))
            late.setdefault(reason, []).extend(rows[:count])
            if expected > count:
                self.forbidden[name] = (reason, expected - count)
            return rows[count:]
        group = self.by_name.get(name)
        if group is None:
            group = self.by_name[name] = self._create(rows[0], name)
        count = len(rows) if group.closed else int(min(len(rows), size - group.arrived))
        self.join(group, rows[:count], close=group.arrived + count >= size)
        return rows[count:]

    def _create(self, first: Row, name: int | str | None) -> Group:
        group = self.by_id[first.id] = self.unclosed[first.id] = Group(first.id, name, [])
        settings = self._partition.settings
        if settings.group_timeout is not None and settings.generator is None:
            self.set_deadline(group, settings.group_timeout, "deadline")
        return group

    def join(self, group: Group, rows: list[Row], close: bool) -> None:
        group.arrived += len(rows)
        self.adopt(group, rows)
        if close:
            self.close(group)

    def adopt(self, group: Group, rows: list[Row]) -> None:
        """Alone, this is for emitted rows, which do not count towards the group's size."""
        for row in rows:
            row.group = group
        group.rows += rows
        self.review(group)

    def close(self, group: Group) -> None:
        group.closed = True
        self.unclosed.pop(group.id, None)
        if self.by_name.get(None) is group:
            del self.by_name[None]
        self.review(group)

    def leave(self, rows: list[Row]) -> None:
        for group in groups_of(rows):
            group.rows = [row for row in group.rows if row.state <= SET_ASIDE]
            self.review(group)

    def fail(self, group: Group, reason: str) -> None:
        """Its rows are about to go."""
        if not group.closed:
            size = self._partition.settings.group_size
            self.forbid(group.name, reason, size - group.arrived if size else math.inf)
        self.refund(group)
        self.close(group)

    def forbid(self, name: int | str | None, reason: str, expected: float) -> None:
        self.forbidden[name] = (reason, expected)
        if len(self.forbidden) > MAX_FORBIDDEN:
            del self.forbidden[next(iter(self.forbidden))]

    def clear(self) -> None:
        for group in self.by_id.values():
            group.rows = []
            self._cancel_deadline(group)

    # Progress

    def review(self, group: Group) -> None:
        """Brings every index up to date with the group."""
        generator = self._partition.generator
        complete = group.closed and (generator is None or all(row.done & generator.bit for row in group.rows))
        if group.closed and not group.rows:
            if group.started and not group.complete:
                self.refund(group)  # deleted before it was generated
            self._forget(group)
            return
        self.complete += complete - group.complete
        group.complete = complete
        if complete:
            self._cancel_deadline(group)
        if generator is None:
            return
        if group.started and not complete:
            self.running.add(group.id)
        else:
            self.running.discard(group.id)
        if self._partition.settings.quota is not None:
            self.candidates.discard(group.id)
            if complete and group.enrolled is None and group.rows[0].state == PRESENT:
                self.candidates.add(group.id, None)

    def _forget(self, group: Group) -> None:
        if self.by_id.pop(group.id, None) is None:
            return
        if self.by_name.get(group.name) is group:
            del self.by_name[group.name]
        self.complete -= group.complete
        self.running.discard(group.id)
        self.candidates.discard(group.id)
        self.enrolled.pop(group.id, None)
        self._cancel_deadline(group)

    def start(self, group: Group) -> None:
        settings = self._partition.settings
        self.admitted = self._spent() + 1
        group.started = True
        if settings.group_timeout is not None and group.deadline is None:
            self.set_deadline(group, settings.group_timeout, "deadline")
        self.review(group)

    def inherit_credit(self, groups: list[Group]) -> None:
        """For groups that the generator has emitted: their prompts paid, and a drop must return that."""
        for group in groups:
            group.started = True
            self.review(group)

    def refund(self, group: Group) -> None:
        """Returns the group's credit at the gate and its place in the quota."""
        if group.started:
            group.started = False
            self.admitted = max(0, self._spent() - 1)  # one prompt may have emitted several groups
            self.running.discard(group.id)
        if group.enrolled is not None:
            if group.enrolled == self.step[0]:
                self.step = (self.step[0], self.step[1] - 1)
            group.enrolled = None
            del self.enrolled[group.id]
        self._cancel_deadline(group)

    def set_deadline(self, group: Group, seconds: float, reason: str) -> None:
        group.deadline = (seconds, reason)
        state = self._partition.state
        state.timers.set(("group", self._partition.name, group.id), state.now + seconds)

    def _cancel_deadline(self, group: Group) -> None:
        if group.deadline is not None:
            group.deadline = None
            self._partition.state.timers.cancel(("group", self._partition.name, group.id))

    # The gate and the quota

    def _spent(self) -> int:
        if self.admitted is not None:
            return self.admitted
        # A run that resumes at version v has used the credit of the versions before it.
        gate = self._partition.settings.gate
        return self._partition.version * gate.groups_per_version if gate else 0

    def accepted(self) -> int:
        return self._spent() - len(self.running)

    def capacity(self) -> float:
        """How many more groups the generating task may start."""
        gate = self._partition.settings.gate
        if gate is None:
            return math.inf
        ahead = (gate.max_staleness + self._partition.version + 1) * gate.groups_per_version - self._spent()
        return ahead if gate.max_running is None else min(ahead, gate.max_running - len(self.running))

    def closer(self) -> str | None:
        """The first task to have left this step."""
        return self.closed_step[1] if self.closed_step and self.closed_step[0] == self._partition.version else None

    def quota_left(self) -> int:
        return 0 if self.closer() else self.free_places()

    def free_places(self) -> int:
        version, count = self.step
        return (self._partition.settings.quota or 0) - (count if version == self._partition.version else 0)

    def enroll(self, group: Group) -> None:
        version = group.enrolled = self._partition.version
        self.step = (version, self.step[1] + 1 if self.step[0] == version else 1)
        self.enrolled[group.id] = group
        self.candidates.discard(group.id)


def groups_of(rows: Iterable[Row]) -> list[Group]:
    return list({row.group: None for row in rows if row.group is not None})


def with_groups(rows: list[Row]) -> list[Row]:
    """The rows and all that share a group with one of them."""
    return [row for row in rows if row.group is None] + [row for group in groups_of(rows) for row in group.rows]


def _stretches(rows: list[Row], names: list[int | str] | None) -> Iterable[tuple[int | str | None, list[Row]]]:
    if names is None:
        # In slices, or cutting group after group off one long list would be quadratic.
        return ((None, rows[start : start + 256]) for start in range(0, len(rows), 256))
    members: dict[int | str | None, list[Row]] = {}
    for name, row in zip(names, rows):
        members.setdefault(name, []).append(row)
    return members.items()
