"""Commands that look at rows and change nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import Any

from headrace.errors import NotFound, StaleHandle
from headrace.ledger.commands import looking_back
from headrace.ledger.commands.lookup import Refs, find_partition, find_rows, near
from headrace.ledger.state import Partition, State
from headrace.ledger.table import table
from headrace.ledger.table.columns import RowColumns
from headrace.ledger.table.feed import Feed
from headrace.ledger.table.locating import locate
from headrace.ledger.table.rows import Rows, RowSet, compact, in_order
from headrace.protocol import commands
from headrace.protocol.replies import Changes, Done, Listing, Numbers, Plan, Table, Updated
from headrace.scheduling.where import Filter, compile_where


def _source(state: State, name: str, refs: Refs | None, history: bool, with_cells: bool = True) -> table.Table:
    if history and name in state.past.archives:
        return looking_back.view(state, name, refs, with_cells)
    return find_partition(state, name, refs or ())


def _has_source(state: State, name: str, history: bool) -> bool:
    return name in state.partitions or (history and name in state.past.archives)


def _readable(
    state: State, command: commands.Get | commands.Segments, history: bool = False
) -> tuple[table.Table, Rows]:
    """Rows that were removed stay readable for those who still have a lease on them."""
    partition = _source(state, command.partition, command.rows, history)
    among = partition.rows | partition.removed if command.lease in state.leases and partition.removed else None
    return partition, find_rows(partition, command.rows, among=among)


def _no_field(partition: table.Table, name: str) -> NotFound:
    return NotFound(f"there is no field `{name}` in `{partition.name}`{near(name, partition.fields)}")


def get(state: State, command: commands.Get) -> Plan:
    if not command.rows and command.partition not in state.partitions:
        return Plan([], [])
    partition, rows = _readable(state, command, command.history)
    wanted, fields = RowSet(rows), partition.fields
    names: Sequence[str] | None = command.fields
    if names is None:
        enough = wanted.issubset if command.common or not rows else wanted.intersect
        names = [name for name, field in fields.items() if enough(field.ready) or name in command.partial]
    elif command.common:
        names = [name for name in names if name in fields and wanted <= fields[name].ready]
    for name in names:
        if name in command.partial:
            continue
        if name not in fields:
            raise _no_field(partition, name)
        if not wanted <= fields[name].ready:
            row = next(row for row in rows if row not in fields[name].ready)
            how = "still open" if row in fields[name].open else "not written"
            raise NotFound(f"field `{name}` is {how} on {partition.label(row)} of `{partition.name}`")
    plan = locate(fields, rows, list(dict.fromkeys(names)), command.partial)
    if not all(plan.homes.values()):
        raise StaleHandle(f"some of these rows of `{partition.name}` were lost with their store")
    return plan


def segments(state: State, command: commands.Segments) -> Numbers:
    partition, rows = _readable(state, command)
    field, lease = partition.fields.get(command.field), state.leases.get(command.lease or 0)
    if field is None and not (lease and command.field in lease.terms.partial):
        raise _no_field(partition, command.field)
    each = [field.lengths(row) if field else [] for row in rows]
    return Numbers([[n for version, size in own for n in (-1 if version is None else version, size)] for own in each])


def describe(state: State, command: commands.Describe) -> Table:
    partition = _source(state, command.partition, command.rows, command.history)
    rows = in_order(partition.rows) if command.rows is None else find_rows(partition, command.rows, command.missing_ok)
    fields, wanted = partition.fields.values(), RowSet(rows)
    sets = [f.ready for f in fields], [f.open for f in fields], [task.done for task in partition.tasks.values()]
    classes = sorted(classify(wanted, chain(*sets)), key=RowSet.min)
    states: list[Any] = [
        [[at for at, each in enumerate(kind) if row in each] for kind in sets] for row in map(RowSet.min, classes)
    ]
    state_of = [0] * len(rows)
    if len(classes) > 1:
        numbers = {row: number for number, members in enumerate(classes) for row in members}
        state_of = list(map(numbers.__getitem__, rows))
    on_all = [field.name for field in fields if wanted <= field.ready] if command.shapes and rows else []
    return Table(
        list(rows),
        partition.keys.read(rows),
        partition.tags.encoded(rows),
        partition.groups.labels(rows),
        partition.stamps.by_row.values(rows),
        {field.name: field.form for field in fields},
        list(partition.tasks),
        states,
        state_of,
        locate(partition.fields, rows, on_all).fields,
        partition.sealed,
        looking_back.fates(state, command.partition, rows) if command.history else [],
    )


def updated(partition: Partition, command: commands.Update) -> Updated:
    wanted = RowSet(rows := find_rows(partition, command.rows, missing_ok=True))
    lacking = wanted.difference_cardinality  # `<=` would walk through each field's rows
    ready = [name for name, field in partition.fields.items() if not lacking(field.ready)] if rows else []
    return Updated(partition.tags.encoded(rows), ready)


def classify(rows: RowSet, sets: Iterable[RowSet]) -> list[RowSet]:
    """Splits the rows into classes, so that each of the sets has either all of a class or none of it."""
    classes = [rows] if rows else []
    for each in sets:
        if each.intersect(rows) and not rows <= each:
            classes = [part for members in classes for part in (members & each, members - each) if part]
    return classes


def _matching(partition: RowColumns, rows: Rows, matches: Filter | None) -> Rows:
    return rows if matches is None else compact(list(compress(rows, map(matches, partition.tags.read(rows)))))


def list_rows(state: State, command: commands.List) -> Listing:
    matches, listing = compile_where(command.where), {}
    every = {**state.partitions, **state.past.archives} if command.partition is None else [command.partition]
    for name in [name for name in every if _has_source(state, name, command.history)]:
        partition = _source(state, name, None, command.history, with_cells=False)
        some_lack_keys = command.keyed_only and len(partition.by_key) < len(partition.rows)
        rows = compact(sorted(partition.by_key.values())) if some_lack_keys else in_order(partition.rows)
        rows = _matching(partition, rows, matches)
        keys = partition.keys.read(rows)
        if command.history:  # a key names the newest row that has had it
            keys = [
                key if key is not None and partition.by_key.get(key) == row else None for key, row in zip(keys, rows)
            ]
        labels = [row if key is None else key for key, row in zip(keys, rows)] if None in keys else keys
        listing[name] = dict(zip(labels, partition.tags.encoded_each(rows)))
    return Listing(listing)


def changed(state: State, command: commands.Changed) -> Changes:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return Changes()
    feed = partition.feed = partition.feed or Feed(partition.instance, state.now)
    ids = feed.since(command.cursor)
    rows = in_order(partition.rows if ids is None else ids & partition.rows)
    removed = None if ids is None else list(ids - partition.rows)
    keys, tags = partition.keys.read(rows), partition.tags.encoded(rows)
    return Changes(feed.cursor, partition.changes, list(rows), keys, tags, removed)


def count(state: State, command: commands.Count) -> Done:
    matches, partition = compile_where(command.where), state.partitions.get(command.partition)
    if command.history:
        state.settle_past()
    sources = filter(None, [partition, state.past.archives.get(command.partition) if command.history else None])
    return Done(sum(len(_matching(each, in_order(each.rows), matches) if matches else each.rows) for each in sources))
