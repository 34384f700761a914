"""Commands that look at rows and change nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import Any

from headrace.errors import NotFound, StaleHandle
from headrace.ledger.commands.lookup import find_partition, find_rows, near
from headrace.ledger.state import Partition, State
from headrace.ledger.table.feed import Feed
from headrace.ledger.table.locating import locate
from headrace.ledger.table.rows import Rows, RowSet, compact, in_order
from headrace.protocol import commands
from headrace.protocol.replies import Changes, Done, Listing, Numbers, Plan, Table, Updated
from headrace.scheduling.where import Filter, compile_where


def _readable(state: State, command: commands.Get | commands.Segments) -> tuple[Partition, Rows]:
    """Rows that were removed stay readable for those who still have a lease on them."""
    partition = find_partition(state, command.partition, command.rows)
    among = partition.rows | partition.removed if command.lease in state.leases and partition.removed else None
    return partition, find_rows(partition, command.rows, among=among)


def _no_field(partition: Partition, name: str) -> NotFound:
    return NotFound(f"there is no field `{name}` in `{partition.name}`{near(name, partition.fields)}")


def get(state: State, command: commands.Get) -> Plan:
    if not command.rows and command.partition not in state.partitions:
        return Plan([], [])
    partition, rows = _readable(state, command)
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
    partition = find_partition(state, command.partition, command.rows or ())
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
        partition.keys_of(rows),
        partition.tags.encoded(rows),
        partition.groups.labels(rows),
        partition.stamps.by_row.values(rows),
        {field.name: field.form for field in fields},
        list(partition.tasks),
        states,
        state_of,
        locate(partition.fields, rows, on_all).fields,
        partition.sealed,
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


def _matching(partition: Partition, rows: Rows, matches: Filter | None) -> Rows:
    return rows if matches is None else compact(list(compress(rows, map(matches, partition.tags.read(rows)))))


def list_rows(state: State, command: commands.List) -> Listing:
    matches, listing = compile_where(command.where), {}
    for name in state.partitions if command.partition is None else state.partitions.keys() & {command.partition}:
        partition = state.partitions[name]
        some_lack_keys = command.keyed_only and len(partition.by_key) < len(partition.rows)
        rows = compact(list(partition.by_key.values())) if some_lack_keys else in_order(partition.rows)
        rows = _matching(partition, rows, matches)
        listing[name] = dict(zip(map(partition.keys.get, rows, rows), partition.tags.encoded_each(rows)))
    return Listing(listing)


def changed(state: State, command: commands.Changed) -> Changes:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return Changes()
    feed = partition.feed = partition.feed or Feed(partition.instance, state.now)
    ids = feed.since(command.cursor)
    rows = in_order(partition.rows if ids is None else ids & partition.rows)
    removed = None if ids is None else list(ids - partition.rows)
    keys, tags = partition.keys_of(rows), partition.tags.encoded(rows)
    return Changes(feed.cursor, partition.changes, list(rows), keys, tags, removed)


def count(state: State, command: commands.Count) -> Done:
    matches, partition = compile_where(command.where), state.partitions.get(command.partition)
    if partition is None or matches is None:
        return Done(len(partition.rows) if partition else 0)
    return Done(len(_matching(partition, in_order(partition.rows), matches)))
