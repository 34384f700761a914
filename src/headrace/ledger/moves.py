"""Remembers how keys have moved on, so that `why` can tell a key that is left behind from one that waits its turn.

Say that key `a` has had `status="running"` since 10:00. Key `b` got that tag at 10:01, and has since changed it or been
removed. Then `b` has passed `a`. Had `b` been there since 9:59, it would only have been ahead of `a` in the queue.
"""

from __future__ import annotations

from collections.abc import Sequence

from headrace.ledger.records import Row
from headrace.protocol.tags import PLAIN_TYPES, Tags

MAX_STATES = 256
ROWS_PER_CALL = 64  # that are looked at; the rows of one call are mostly alike

# A tag's name and the hash of its value, which may be large; or None and the hash of the names of all a row's tags.
_State = tuple[str | None, int]


class Moves:
    """It is never saved, so after a restart or a load all tags count as new."""

    def __init__(self, now: float) -> None:
        self._began = self._second = int(now)
        self.latest = now  # when a key last changed its tags or was removed
        self._left: dict[_State, int] = {}  # for each state, the latest `tagged` of the keys that have left it

    def second(self, now: float) -> int:
        """The same object all through a second, so that a row's `tagged` takes no memory of its own."""
        if now >= self._second + 1:
            self._second = int(now)
        return self._second

    def since(self, row: Row) -> int:
        """When the row got the tags that it has."""
        return max(row.tagged, self._began)

    def retag(self, rows: Sequence[Row], tags: Sequence[Tags], now: float) -> None:
        """Gives the rows these tags. Writing the same tags again is no move."""
        second, step, changed = self.second(now), 1 + len(rows) // ROWS_PER_CALL, 0
        for row, new in zip(rows, tags):
            old, row.tags = row.tags, new
            if row.key is None or new == old:
                continue
            if not changed % step:
                if old.keys() != new.keys():
                    self._leave((None, hash(frozenset(old))), row, now)
                for name, value in old.items():
                    if value != new.get(name) and type(value) in PLAIN_TYPES:
                        self._leave((name, hash(value)), row, now)
            row.tagged, changed = second, changed + 1

    def remove(self, rows: Sequence[Row], now: float) -> None:
        for row in rows[:: -1 - len(rows) // ROWS_PER_CALL]:
            if row.key is not None:
                self._leave((None, hash(frozenset(row.tags))), row, now)

    def _leave(self, state: _State, row: Row, now: float) -> None:
        left = self._left
        left[state], self.latest = max(left.pop(state, self._began), row.tagged), now
        if len(left) > MAX_STATES:
            del left[next(iter(left))]  # the one that was left longest ago

    def passed(self, rows: Sequence[Row]) -> list[Row]:
        """Those of the rows that another key has passed."""
        get, began = self._left.get, self._began
        changing = {name for name, _ in self._left if name is not None}  # most tags never change
        found = []
        for row in rows:
            tags = row.tags
            latest = get((None, hash(frozenset(tags))), -1)
            for name in changing if len(changing) < len(tags) else tags:
                if name in tags and type(value := tags[name]) in PLAIN_TYPES:
                    latest = max(latest, get((name, hash(value)), -1))
            if latest >= row.tagged and latest >= began:
                found.append(row)
        return found
