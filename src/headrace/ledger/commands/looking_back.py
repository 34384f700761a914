"""Lets a read see the rows that have gone, by making a table that has them beside those that are here."""

from __future__ import annotations

from headrace.ledger.commands.lookup import Refs
from headrace.ledger.state import State
from headrace.ledger.table.archive import Archive
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.rows import Rows, RowSet, in_order
from headrace.ledger.table.table import Table


def view(state: State, name: str, refs: Refs | None, with_cells: bool) -> Table:
    """It has only the rows that `refs` names, if that is given, and serves only for one read."""
    state.settle_past()
    archive, live = state.past.archives[name], state.partitions.get(name) or Table(state, name, 0)
    table = Table(state, name, live.instance)
    table.sealed, table.lost = live.sealed, live.lost
    wanted = archive.rows | live.rows
    if refs is None:
        table.by_key = archive.by_key | live.by_key
    else:
        keys = [ref for ref in refs if isinstance(ref, str)]
        table.by_key = {key: row for key in keys if (row := live.by_key.get(key, archive.by_key.get(key))) is not None}
        wanted &= RowSet([*table.by_key.values(), *(ref for ref in refs if isinstance(ref, int) and ref >= 0)])
    for source, groups in ((archive, archive.groups), (live, live.groups.by_row)):
        table.copy_rows(source, rows := in_order(wanted & source.rows))
        table.groups.by_row.copy_from(groups, rows)
    for task, done in [*((task.name, task.done) for task in live.tasks.values()), *archive.done.items()]:
        table.task(task).done |= done & wanted
    if with_cells:
        _copy_cells(table, live, archive)
    return table


def _copy_cells(table: Table, live: Table, archive: Archive) -> None:
    sources: list[CellMap] = [*live.fields.values(), *archive.fields.values()]
    for source in sources:
        table.field(source.name).copy_from(source, in_order(table.rows & (source.ready | source.open)))
    for field in table.fields.values():
        field.forget(in_order(field.lost_rows()))
        for _, chunk, positions in field.stretches():
            field.forms.add(chunk.form, chunk.span(positions.start, len(positions))[1])
            field.shared |= chunk.sharers is not None


def fates(state: State, name: str, rows: Rows) -> list[tuple[float, str] | None]:
    archive = state.past.archives.get(name) or Archive()
    return [fate and (fate.when, fate.why) for fate in archive.fates.values(rows)]
