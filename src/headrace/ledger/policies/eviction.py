"""Evicts the oldest groups beyond `keep_rows`, whether they have been consumed or not. A replay keeps its rows."""

from __future__ import annotations

from headrace.errors import InvalidArgument
from headrace.ledger.policies.base import Policy
from headrace.ledger.table import dropping
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import Rows, compact, in_order
from headrace.protocol.commands import Take


class Eviction(Policy):
    name = "keep_rows"

    @property
    def _limit(self) -> int:
        return self.table.settings.keep_rows or 0

    def check_take(self, task: Task, take: Take) -> None:
        size = take.batch_size
        if size and min(size, size if take.min_size is None else take.min_size) > self._limit:
            raise InvalidArgument(f"batch_size={size} can never be filled under keep_rows={self._limit}")

    def enforce(self, rows: Rows) -> None:
        table = self.table
        spared = table.rows_to_replay()
        if len(rest := table.rows - spared if spared else table.rows) > self._limit:
            oldest = table.groups.whole(in_order(rest, len(rest) - self._limit))
            # An open group fails, so that its late rows do not start a new one.
            dropping.drop_groups(table, [group for group in table.groups.of(oldest) if not group.closed], "evicted")
            if closed := compact([row for row in oldest if row in table.rows]):
                dropping.evict(table, closed)
