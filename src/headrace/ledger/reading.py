"""Commands that look at rows and change nothing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import Any

from headrace.errors import NotFound, StaleHandle
from headrace.ledger.feed import Feed
from headrace.ledger.fields import Field
from headrace.ledger.lookup import find_partition, find_rows, missing_row, near
from headrace.ledger.partition import Partition
from headrace.ledger.records import Row
from headrace.ledger.state import State
from headrace.protocol import commands
from headrace.protocol.replies import Changes, Done, Listing, Numbers, Plan, Table
from headrace.protocol.tags import Tags
from headrace.scheduling.where import compile_where


def group_name(row: Row) -> int | str | None:
    group = row.group
    return None if group is None else group.id if group.name is None else group.name


def locate(
    partition: Partition, rows: list[Row], names: Sequence[str], partial: Sequence[str] = (), shapes_only: bool = False
) -> Plan:
    plan = Plan([row.id for row in rows], [])
    for name in names:
        field = partition.fields.get(name) or Field(name, 0, partition.state.blobs)
        cells, spans = field.locate(plan.rows, plan.homes, name in partial)
        plan.fields.append(cells)
        plan.spans.append(spans)
    return Plan(plan.rows, plan.fields) if shapes_only else plan


def _readable(state: State, command: commands.Get | commands.Segments) -> tuple[Partition, list[Row]]:
    """Rows that were removed stay readable for those who still have a lease on them."""
    partition = find_partition(state, command.partition, command.rows)
    if command.lease not in state.leases:
        return partition, find_rows(partition, command.rows)
    rows = []
    for ref in command.rows:
        row = partition.keys.get(ref) if isinstance(ref, str) else partition.rows.get(ref) or partition.removed.get(ref)
        if row is None:
            raise missing_row(partition, ref)
        rows.append(row)
    return partition, rows


def get(state: State, command: commands.Get) -> Plan:
    if not command.rows and command.partition not in state.partitions:
        return Plan([], [])
    partition, rows = _readable(state, command)
    states = {row.ready for row in rows}
    on_all, written = reduce(and_, states, -1), partition.written
    names: Sequence[str] | None = command.fields
    if names is None:
        wanted = on_all if command.common or not rows else reduce(or_, states)
        names = [name for name, field in written.items() if field.bit & wanted or name in command.partial]
    elif command.common:
        names = [name for name in names if name in written and written[name].bit & on_all]
    for name in names:
        if name in command.partial:
            continue
        if name not in written:
            raise NotFound(f"there is no field `{name}` in `{partition.name}`{near(name, written)}")
        if not written[name].bit & on_all:
            row = next(row for row in rows if not row.ready & written[name].bit)
            how = "still open" if row.id in written[name].open else "not written"
            raise NotFound(f"field `{name}` is {how} on {row.label} of `{partition.name}`")
    plan = locate(partition, rows, list(dict.fromkeys(names)), command.partial)
    if not all(plan.homes.values()):
        raise StaleHandle(f"some of these rows of `{partition.name}` were lost with their store")
    return plan


def segments(state: State, command: commands.Segments) -> Numbers:
    partition, rows = _readable(state, command)
    field = partition.fields.get(command.field)
    if field is None:
        lease = state.leases.get(command.lease or 0)
        if lease is not None and command.field in lease.terms.partial:
            return Numbers([[] for _ in rows])
        raise NotFound(
            f"there is no field `{command.field}` in `{partition.name}`{near(command.field, partition.written)}"
        )
    return Numbers([field.stamps(row.id) for row in rows])


def describe(state: State, command: commands.Describe) -> Table:
    partition = find_partition(state, command.partition, command.rows or ())
    if command.rows is None:
        return table(partition, list(partition.rows.values()), command.shapes)
    return table(partition, find_rows(partition, command.rows, command.missing_ok), command.shapes)


def table(partition: Partition, rows: list[Row], shapes: bool) -> Table:
    fields, tasks = list(partition.written.values()), list(partition.tasks.values())
    with_open = [(position, field) for position, field in enumerate(fields) if field.open]
    states: dict[tuple[int, int, tuple[int, ...]], int] = {}
    state_of = []
    for row in rows:
        still_open = tuple(position for position, field in with_open if row.id in field.open) if with_open else ()
        state_of.append(states.setdefault((row.ready, row.done, still_open), len(states)))
    on_all = reduce(and_, (ready for ready, _, _ in states), -1) if shapes and rows else 0
    return Table(
        [row.id for row in rows],
        [row.key for row in rows],
        [row.tags for row in rows],
        list(map(group_name, rows)),
        [row.stamp for row in rows],
        {field.name: field.form for field in fields if field.form},
        [task.name for task in tasks],
        [
            (
                [position for position, field in enumerate(fields) if ready & field.bit],
                list(still_open),
                [position for position, task in enumerate(tasks) if done & task.bit],
            )
            for ready, done, still_open in states
        ],
        state_of,
        locate(partition, rows, [f.name for f in fields if f.bit & on_all], shapes_only=True).fields if on_all else [],
        partition.sealed,
    )


def list_rows(state: State, command: commands.List) -> Listing:
    matches = compile_where(command.where)
    listing: dict[str, dict[Any, Tags]] = {}
    for name in state.partitions if command.partition is None else state.partitions.keys() & {command.partition}:
        partition = state.partitions[name]
        rows = (partition.keys if command.keyed_only else partition.rows).values()
        chosen = rows if matches is None else [row for row in rows if matches(row.tags)]
        listing[name] = {row.id if row.key is None else row.key: row.tags for row in chosen}
    return Listing(listing)


def changed(state: State, command: commands.Changed) -> Changes:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return Changes()
    feed = partition.feed = partition.feed or Feed(partition.instance, state.now)
    ids = feed.since(command.cursor)
    rows = list(partition.rows.values()) if ids is None else find_rows(partition, ids, missing_ok=True)
    return Changes(
        feed.cursor,
        partition.changes,
        [row.id for row in rows],
        [row.key for row in rows],
        [row.tags for row in rows],
        None if ids is None else [row for row in ids if row not in partition.rows],
    )


def count(state: State, command: commands.Count) -> Done:
    matches, partition = compile_where(command.where), state.partitions.get(command.partition)
    rows = partition.rows if partition else {}
    return Done(len(rows) if matches is None else sum(1 for row in rows.values() if matches(row.tags)))
