"""The ways to record that rows go, which commands and policies share."""

from __future__ import annotations

from headrace.ledger.table import facts
from headrace.ledger.table.records import Group
from headrace.ledger.table.rows import Rows, RowSet, in_order
from headrace.ledger.table.table import Table


def remove(table: Table, rows: Rows, how: str) -> None:
    table.context.record(facts.Removed(table.name, rows, when=table.context.now, how=how))


def evict(table: Table, rows: Rows) -> None:
    table.context.record(facts.Removed(table.name, rows, "evicted", used=True, when=table.context.now))


def drop(table: Table, rows: Rows, reason: str, whole_groups: bool = True) -> int:
    """Returns how many rows went."""
    groups = [group.id for group in table.groups.of(rows)] if whole_groups else []
    rows = table.groups.whole(rows) if whole_groups else rows
    if rows:
        table.context.record(facts.Removed(table.name, rows, reason, groups, when=table.context.now))
    return len(rows)


def drop_groups(table: Table, groups: list[Group], reason: str) -> None:
    if groups:
        rows, ids = [row for group in groups for row in group.rows], [group.id for group in groups]
        table.context.record(facts.Removed(table.name, rows, reason, ids, when=table.context.now))


def free_finished(table: Table, rows: Rows) -> None:
    """Removes those of the rows that every declared task has finished."""
    if table.settings.tasks:
        finished = RowSet(rows)
        for name in reversed(table.settings.tasks):
            finished &= table.tasks[name].done
            if not finished:
                return
        if finished := finished - table.aside:
            remove(table, in_order(finished), "freed")
