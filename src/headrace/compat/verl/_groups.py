"""verl's groups in one partition, kept current from the service's feed of changed rows.

A marker row `{uid}` has a group's status and step, and its trajectories are the rows `{uid}_{session}_{index}`.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from headrace.client import lowlevel
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.errors import InvalidArgument, NotFound, SamplerError, StaleHandle, Timeout
from headrace.protocol.replies import Changes

IN_FLIGHT, ENDED = ("pending", "running"), ("finished", "failure")


class Marker(NamedTuple):
    row: int
    status: str
    step: int


class Groups:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._cursor: lowlevel.Cursor | None = None
        self._changes = 0
        self._empty()

    def _empty(self) -> None:
        self.markers: dict[str, Marker] = {}
        self.trajectories: dict[str, dict[int, tuple[str, dict[str, Any]]]] = {}  # by uid and row: key and tags
        self.uniform: dict[str, float] = {}  # finished groups whose trajectories all have this reward
        self._uids: dict[int, str] = {}  # by row
        self._unchecked: set[str] = set()
        self._by_step: dict[str, defaultdict[int, set[str]]] = {each: defaultdict(set) for each in IN_FLIGHT + ENDED}

    # Following the service

    def refresh(self, metric: str | None) -> None:
        """With `metric`, also reads the rewards of groups that have newly finished."""
        while True:
            self._apply(self._fetch())
            with suppress(StaleHandle):  # another reader has removed some of them
                return self._find_uniform(metric) if metric and self._unchecked else None

    def _fetch(self) -> Changes:
        return run(lowlevel.changed_rows(self._partition._session, self._partition.name, self._cursor))

    def _apply(self, changes: Changes) -> None:
        if changes.removed is None:
            self._empty()
        for row in changes.removed or ():
            self._forget(row)
        for row, key, tags in zip(changes.rows, changes.keys, changes.tags):
            self._forget(row)
            if key is None:
                continue
            if tags.get("is_prompt"):
                self._mark(key, row, tags)
            else:
                uid = self._uids[row] = key.partition("_")[0]
                self.trajectories.setdefault(uid, {})[row] = key, tags
        self._cursor, self._changes = changes.cursor, changes.changes

    def _mark(self, uid: str, row: int, tags: dict[str, Any]) -> None:
        status, step = tags.get("status"), tags.get("global_steps")
        if status not in IN_FLIGHT + ENDED or step is None or not hasattr(step, "__index__"):
            raise InvalidArgument(f"prompt {uid!r} needs a known status and a whole global_steps, but has {tags}")
        self._uids[row], self.markers[uid] = uid, Marker(row, status, int(step))
        self._by_step[status][int(step)].add(uid)
        if status == "finished":
            self._unchecked.add(uid)

    def _forget(self, row: int) -> None:
        if (uid := self._uids.pop(row, None)) is None:
            return
        if (marker := self.markers.get(uid)) is not None and marker.row == row:
            steps = self._by_step[marker.status]
            steps[marker.step].remove(uid)
            if not steps[marker.step]:
                del steps[marker.step]
            del self.markers[uid]
            self._unchecked.discard(uid)
            self.uniform.pop(uid, None)
        else:
            del self.trajectories[uid][row]
            if not self.trajectories[uid]:
                del self.trajectories[uid]

    def wait_for_change(self, seconds: float) -> None:
        with suppress(Timeout):
            run(lowlevel.wait_for_change(self._partition._session, self._partition.name, self._changes, seconds))

    # Rewards

    def _find_uniform(self, metric: str) -> None:
        rows = [row for uid in self._unchecked for row in self.trajectories.get(uid, ())]
        by_row = dict(zip(rows, self._rewards(rows, metric)))
        by_uid: dict[str, list[Any]] = {
            uid: [by_row[row] for row in self.trajectories.get(uid, ())] for uid in self._unchecked
        }
        if lacking := sorted(uid for uid, rewards in by_uid.items() if not rewards or None in rewards):
            raise SamplerError(f"finished groups lack the metric {metric!r}, such as {lacking[:5]}")
        for uid, rewards in by_uid.items():
            # verl's test, rounding included, so that both buffers keep the same groups.
            if len(rewards) > 1 and np.std(rewards) == 0:
                self.uniform[uid] = rewards[0]
        self._unchecked.clear()

    def _rewards(self, rows: list[int], metric: str) -> list[float | None]:
        if not rows:
            return []
        try:
            if metric == "reward":
                return [float(scores.sum()) for scores in self._partition.get(rows, "rm_scores")["rm_scores"].unbind(0)]
            extras = self._partition.get(rows, "extra_fields", numpy=True)["extra_fields"]
        except StaleHandle:
            raise
        except NotFound as error:
            raise SamplerError(f"finished groups lack the metric {metric!r}: {error}") from None
        entries = [extra.get("reward_extra_info") if isinstance(extra, dict) else None for extra in extras]
        return [float(entry[metric]) if entry and metric in entry else None for entry in entries]

    # Questions, each in time that grows with the steps in the buffer and with its answer

    def count(self, statuses: Iterable[str]) -> int:
        return sum(len(uids) for status in statuses for uids in self._by_step[status].values())

    def having(self, statuses: Iterable[str], before: float = float("inf")) -> set[str]:
        steps = (each for status in statuses for each in self._by_step[status].items())
        return set().union(*(uids for step, uids in steps if step < before))

    def earliest(self, count: int) -> list[str]:
        """Ended groups, by step and then in order of submission."""
        chosen: list[str] = []
        for step in sorted({step for status in ENDED for step in self._by_step[status]}):
            if len(chosen) < count:
                uids = [uid for status in ENDED for uid in self._by_step[status].get(step, ())]
                chosen += heapq.nsmallest(count - len(chosen), uids, key=lambda uid: self.markers[uid].row)
        return chosen

    def remove(self, whole: Collection[str], markers: Collection[str] = ()) -> bool:
        """Deletes whole groups, and others' markers. False, with nothing deleted, if another reader came first."""
        rows = [self.markers[uid].row for uid in (*whole, *markers)]
        rows += [row for uid in whole for row in self.trajectories.get(uid, ())]
        try:
            self._partition.delete(rows)
        except StaleHandle:
            return False
        for row in rows:
            self._forget(row)
        return True
