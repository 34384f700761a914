"""Waits for a version, for a task to finish, or for any change."""

from __future__ import annotations

from collections.abc import Hashable

from headrace.errors import NotFound
from headrace.ledger.commands.lookup import find_task
from headrace.ledger.waiting.waiters import Line, Queues, Waiter, Waiters, discard
from headrace.protocol.commands import Watch
from headrace.protocol.replies import Watched

_Lines = dict[str, dict[Hashable, Line]]  # by partition, and by what they wait for


class Watches(Queues):
    def __init__(self, waiters: Waiters) -> None:
        super().__init__(waiters)
        self._for_versions: _Lines = {}
        self._for_others: _Lines = {}
        self._counter_changes = 0

    def attempt(self, waiter: Waiter) -> Watched | None:
        watch: Watch = waiter.command
        reply = self._look(watch)
        if reply is None and waiter.place is None:
            only_version = watch.finished_by is None and watch.changed_since is None
            counter = watch.settings and (watch.settings.versions or "")
            lines = self._for_versions if only_version else self._for_others
            waiter.place = lines, (need := (watch.version, watch.finished_by, watch.changed_since, counter))
            lines.setdefault(watch.partition, {}).setdefault(need, Line())[waiter] = None
        return reply

    def remove(self, waiter: Waiter) -> None:
        if waiter.place is not None:
            (lines, need), name = waiter.place, waiter.command.partition
            discard(lines[name], need, waiter)
            if not lines[name]:
                del lines[name]

    def wake(self, name: str) -> None:
        if name in self._for_others:
            self._retry(self._for_others[name])
        if self._counter_changes != self.state.counter_changes:
            self._counter_changes = self.state.counter_changes
            # All, because partitions can share a version, and one that was cleared is not told of its changes.
            for lines in [*self._for_versions.values(), *self._for_others.values()]:
                self._retry(lines)

    def _retry(self, lines: dict[Hashable, Line]) -> None:
        for line in list(lines.values()):
            self.waiters.retry_line(line)

    def _look(self, watch: Watch) -> Watched | None:
        partition = self.state.partitions.get(watch.partition)
        if partition is None and watch.settings is not None:  # it was there when the wait began
            if watch.finished_by is not None:
                raise NotFound(f"`{watch.partition}` was cleared before `{watch.finished_by}` had finished it")
            shared = self.state.counters.get(watch.settings.versions or "")
            if shared is not None and watch.version is not None and shared.value >= watch.version:
                return Watched(shared.value, 0)
        if partition is None:
            return Watched(0, 0) if watch.changed_since not in (None, 0) else None
        if watch.version is not None and partition.version < watch.version:
            return None
        if watch.finished_by is not None:
            task = find_task(partition, watch.finished_by)
            if not partition.sealed or partition.unfinished(task):
                return None
        return None if partition.changes == watch.changed_since else Watched(partition.version, partition.changes)
