"""Keeps the rows that one task takes near a multiple of the rows put, by making either side wait."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import msgspec

from headrace.errors import InvalidArgument
from headrace.ledger.policies.base import Policy
from headrace.ledger.ready.index import Query, ReadyIndex, Rule
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import Rows
from headrace.ledger.table.table import Table
from headrace.protocol.commands import Take
from headrace.protocol.options import PartitionSettings


class Ratio(Policy, Rule):
    name = "ratio"

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        assert table.settings.ratio is not None
        self._ratio = table.settings.ratio
        self._task = table.task(self._ratio.task)
        self._middle = self._ratio.samples_per_insert * self._ratio.min_rows
        self.sample_credit = 0.0  # samples earned by puts and not yet taken
        self._wanted = 1  # the rows that the task last asked for at once; a take that waits says so again

    @classmethod
    def check_settings(cls, settings: PartitionSettings) -> PartitionSettings:
        ratio = settings.ratio
        assert ratio is not None
        if settings.tasks and ratio.task not in settings.tasks:
            raise InvalidArgument(f"task `{ratio.task}` is not among the declared tasks, {', '.join(settings.tasks)}")
        if ratio.slack < max(1.0, ratio.samples_per_insert):
            raise InvalidArgument(
                "a ratio's slack must be at least 1 and samples_per_insert, or both sides could block"
            )
        if ((settings.uses or {}).get(ratio.task, 1) or math.inf) < ratio.samples_per_insert:
            raise InvalidArgument(f"a ratio of {ratio.samples_per_insert} needs uses= to allow `{ratio.task}` as many")
        return settings

    def rows_added(self, rows: range, emitter: str | None) -> None:
        self.sample_credit += len(rows) * self._ratio.samples_per_insert

    def rows_taken(self, task: Task, rows: Rows) -> None:
        self.sample_credit -= len(rows) if task is self._task else 0

    def rows_returned(self, task: Task, rows: Rows) -> None:
        self.sample_credit += len(rows) if task is self._task else 0

    def rows_wasted(self, rows: Rows) -> None:
        task = self._task
        taken = (task.uses.get(row, row in task.done) + (row in task.held) for row in rows)
        self.sample_credit -= sum(max(0.0, self._ratio.samples_per_insert - count) for count in taken)

    def check_take(self, task: Task, take: Take) -> None:
        if take.batch_size and task is self._task and not take.peek:
            self._wanted = take.batch_size  # puts must go on until there are rows for it

    def rule(self, task: Task, query: Query) -> Rule | None:
        return self if task is self._task and not query.peek else None

    def situation(self, task: Task) -> Hashable:
        return (self.sample_credit, self.table.unfinished(task)) if task is self._task else None

    def allows(self, index: ReadyIndex, take: Take, units: Rows, count: int) -> bool:
        if not self.table.sealed:
            self._wanted = count
        return self.table.sealed or self._affords(count, self._ratio.min_rows)

    def _affords(self, count: int, min_rows: int) -> bool:
        enough = self.table.unfinished(self._task) >= min_rows
        return enough and self.sample_credit - count >= self._middle - self._ratio.slack

    def blocks_put(self, rows: int) -> str | None:
        ratio = self._ratio
        # Always let rows in when the task could not take one more batch, or a large put would block both sides.
        fed = self._affords(self._wanted, max(ratio.min_rows, self._wanted))
        if fed and self.sample_credit + rows * ratio.samples_per_insert > self._middle + ratio.slack:
            return f"`{ratio.task}` is behind its ratio of {ratio.samples_per_insert:g} samples a row"
        return None

    def save(self, with_leases: bool) -> Any:
        return self.sample_credit + (0 if with_leases else len(self._task.held))

    def restore(self, saved: Any) -> None:
        self.sample_credit = msgspec.convert(saved, float)

    def why(self, index: ReadyIndex, take: Take) -> str:
        ratio = self._ratio
        if index.task is self._task and index.rows and not self.table.sealed:
            return f"its ratio allows {ratio.samples_per_insert:g} samples a row, from {ratio.min_rows} rows on"
        return ""
