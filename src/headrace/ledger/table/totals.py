"""Counts that outlive partitions. They only grow, for as long as the process lives."""

from __future__ import annotations

from dataclasses import dataclass, field

MAX_NAMES = 64  # of tasks, and of reasons; later ones count as "other"


@dataclass(slots=True)
class TaskTotals:
    name: str
    finished: int = 0
    busy_seconds: float = 0.0
    wait_seconds: float = 0.0


@dataclass
class Totals:
    rows_put: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    tasks: dict[str, TaskTotals] = field(default_factory=dict)

    def task(self, name: str) -> TaskTotals:
        known = self.tasks.get(name)
        if known is None:
            name = name if len(self.tasks) < MAX_NAMES else "other"
            known = self.tasks.setdefault(name, TaskTotals(name))
        return known

    def drop(self, reason: str, rows: int) -> None:
        reason = reason if reason in self.dropped or len(self.dropped) < MAX_NAMES else "other"
        self.dropped[reason] = self.dropped.get(reason, 0) + rows
