"""Cuts a set of marked rows into slices, in such a way that writers cannot keep it from ever emptying."""

from __future__ import annotations

import math

from headrace.ledger.table.rows import RowSet, pop_slice

RESUME_SECONDS = 10.0  # work that has lain for longer was given up, so all that is marked counts as new work


class Pace:
    """A slice also takes as many rows as were marked since the last one. Its cost follows those writes."""

    def __init__(self) -> None:
        self._left, self._until = 0, -math.inf

    def next_slice(self, marked: RowSet, now: float) -> RowSet:
        rows = pop_slice(marked, max(0, len(marked) - self._left) if now < self._until else 0)
        self._left, self._until = len(marked), now + RESUME_SECONDS if marked else -math.inf
        return rows

    def go_on(self, now: float) -> None:
        """The set is empty, but the work that it feeds is not done."""
        self._left, self._until = 0, now + RESUME_SECONDS
