"""Remembers how keys have moved on, so that `why` can tell a key that is left behind from one that waits its turn.

Say that key `a` has had `status="running"` since 10:00. Key `b` got that tag at 10:01, and has since changed it or been
removed. Then `b` has passed `a`. Had `b` been there since 9:59, it would only have been ahead of `a` in the queue.
"""

from __future__ import annotations

from headrace.ledger.table.rows import Rows, RunMap, compact
from headrace.ledger.table.tags import TagColumn
from headrace.protocol.tags import PLAIN_TYPES, Tags

MAX_STATES = 256
ROWS_PER_CALL = 64  # that are looked at; the rows of one call are mostly alike

# A tag's name and the hash of its value, which may be large; or None and the hash of the names of all a row's tags.
_State = tuple[str | None, int]


class Moves:
    """It is never saved, so after a restart or a load all tags count as new."""

    def __init__(self, now: float) -> None:
        self._began = int(now)
        self.latest = now  # when a key last changed its tags or was removed
        self.tagged = RunMap[int]()  # the second in which each key got the tags that it has
        self._left: dict[_State, int] = {}  # for each state, the latest `tagged` of the keys that have left it

    def since(self, row: int) -> int:
        return max(self.tagged.get(row) or 0, self._began)

    def arrive(self, rows: Rows, now: float) -> None:
        self.tagged.set(rows, int(now))

    def retag(self, changes: list[tuple[int, Tags, Tags]], now: float) -> None:
        """For each row, its old and new tags. Writing the same tags again is no move."""
        changes = [change for change in changes if change[1] != change[2]]
        for row, old, new in changes[:: 1 + len(changes) // ROWS_PER_CALL]:
            if old.keys() != new.keys():
                self._leave((None, hash(frozenset(old))), row, now)
            for name, value in old.items():
                if value != new.get(name) and type(value) in PLAIN_TYPES:
                    self._leave((name, hash(value)), row, now)
        self.arrive(compact([change[0] for change in changes]), now)

    def remove(self, rows: Rows, tags: TagColumn, now: float) -> None:
        some = rows[:: -1 - len(rows) // ROWS_PER_CALL]
        for row, own in zip(some, tags.read(some)):
            self._leave((None, hash(frozenset(own))), row, now)

    def _leave(self, state: _State, row: int, now: float) -> None:
        left = self._left
        left[state], self.latest = max(left.pop(state, 0), self.since(row)), now
        if len(left) > MAX_STATES:
            del left[next(iter(left))]  # the one that was left longest ago

    def passed(self, rows: Rows, column: TagColumn) -> list[int]:
        """Those of the rows that another key has passed."""
        get, found = self._left.get, []
        changing = {name for name, _ in self._left if name is not None}  # most tags never change
        for row, tags in zip(rows, column.read(rows)):
            latest = get((None, hash(frozenset(tags))), -1)
            for name in changing if len(changing) < len(tags) else tags:
                if name in tags and type(value := tags[name]) in PLAIN_TYPES:
                    latest = max(latest, get((name, hash(value)), -1))
            if latest >= self.since(row):
                found.append(row)
        return found
