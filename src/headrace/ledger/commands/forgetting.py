"""Keeps the history within its bounds, by forgetting its oldest rows."""

from __future__ import annotations

from itertools import islice

from headrace.ledger.state import State
from headrace.ledger.table import facts
from headrace.ledger.table.rows import SLICE_ROWS

MAX_ROWS = 2_000_000  # their values are on disk, but the ledger has the rest of each in memory
MAX_ROUNDS = 8  # for one call


def enforce(state: State, max_tag_bytes: float) -> bool:
    """Does one slice of work, and returns whether that was all."""
    budget = SLICE_ROWS
    for _ in range(MAX_ROUNDS):
        if not state.past.history:
            return True
        if state.freeing or not budget:
            return False
        if not (count := min(_excess(state, max_tag_bytes), budget)):
            return True
        count = min(count, sum(len(entry.rows) for entry in islice(state.past.history, count)))
        state.record(facts.HistoryForgotten(count))
        budget -= count
    return False


def make_room(state: State) -> None:
    state.free_all()
    if rows := sum(len(entry.rows) for entry in state.past.history):
        state.record(facts.HistoryForgotten(1 + rows // 4))


def _excess(state: State, max_tag_bytes: float) -> int:
    """How many rows to forget before looking again."""
    past = state.past
    rows, tag_bytes = past.size()
    if not past.history_bytes or tag_bytes > max_tag_bytes:
        return rows
    found = max(0, rows - MAX_ROWS)
    for store in state.blobs.stores.values():
        if (over := store.kept_bytes - (past.history_bytes if store.has_disk else 0)) > 0:
            found = max(found, 1, over * rows // store.kept_bytes // 2)  # half, in case the oldest are the largest
    return found
