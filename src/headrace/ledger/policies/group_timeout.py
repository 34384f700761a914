"""Gives every group a deadline: from its first lease by the generator or, without one, from its first row."""

from __future__ import annotations

from headrace.ledger.policies.base import Policy
from headrace.ledger.table.records import Group, Task
from headrace.ledger.table.rows import Rows


class GroupTimeout(Policy):
    """`by_id` has the groups that have been started, so that one which is reset later gets no second deadline."""

    name = "group_timeout"

    def rows_added(self, rows: range, emitter: str | None) -> None:
        new = [group for group in self.table.groups.of(rows) if group.id >= rows.start]
        if self.table.generator is None:
            self._set_deadlines(new)
        elif emitter == self.table.generator.name:
            self.by_id.update((group.id, 1) for group in new)

    def rows_taken(self, task: Task, rows: Rows) -> None:
        if task is self.table.generator:
            started = [group for group in self.table.groups.of(rows) if group.id not in self.by_id]
            self.by_id.update((group.id, 1) for group in started)
            self._set_deadlines(started)

    def group_changed(self, group: Group) -> None:
        if group.gone:
            self.by_id.pop(group.id, None)

    def group_wasted(self, group: Group) -> None:
        self.by_id.pop(group.id, None)

    def _set_deadlines(self, started: list[Group]) -> None:
        groups = self.table.groups
        for group in started:
            if not group.complete and group.id not in groups.deadlines:
                groups.set_deadline(group.id, self.table.settings.group_timeout or 0.0, "deadline")
