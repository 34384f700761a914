"""Holds the generator back after a rewind. What it made with the older weights would be stale after the replay."""

from __future__ import annotations

from headrace.ledger.policies.base import Policy
from headrace.ledger.ready.index import Query, ReadyIndex, Rule
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import Rows
from headrace.protocol.commands import Take
from headrace.protocol.options import PartitionSettings


class CatchingUp(Policy, Rule):
    """It needs no `situation`, since a partition makes new indexes at each step of its catching up."""

    name = "catching up"

    @classmethod
    def applies(cls, settings: PartitionSettings) -> bool:
        return settings.generator is not None

    def _awaited(self, task: Task) -> Task | None:
        """The task whose replay this one waits for."""
        if task is not self.table.generator or not self.table.is_catching_up:
            return None
        others = (each for each in self.table.tasks.values() if each is not task and each.replay)
        return next((each for each in others if each.replay[-1].bounded), None)

    def rule(self, task: Task, query: Query) -> Rule | None:
        return self if not query.peek and self._awaited(task) else None

    def allows(self, index: ReadyIndex, take: Take, units: Rows, count: int) -> bool:
        return False

    def why_task(self, task: Task) -> str:
        if (other := self._awaited(task)) is None:
            return ""
        return (
            f"after a rewind, nothing is generated until `{other.name}` has replayed its way from version "
            f"{self.table.version} to {self.table.peak}, since it would be stale by then"
        )
