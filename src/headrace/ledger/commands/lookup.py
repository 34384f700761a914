"""Finds what a command names, or says clearly that it is not there."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from headrace import settings
from headrace.errors import InvalidArgument, LeaseLost, NotFound, StaleHandle
from headrace.ledger.state import Partition, State
from headrace.ledger.table.records import Lease, Task
from headrace.ledger.table.rows import NO_ROW, Rows, RowSet, compact, has_run
from headrace.ledger.table.table import Table

_NUMBER = re.compile(r"\d+")

Refs = Sequence[int | str]  # ids and keys


def near(name: str, names: Iterable[str]) -> str:
    """A hint to end a message with, if some other name is close. `train_15` is no misspelling of `train_14`."""
    stem = _NUMBER.sub("0", name)
    matches = get_close_matches(name, [other for other in names if _NUMBER.sub("0", other) != stem], n=1)
    return f" (did you mean `{matches[0]}`?)" if matches else ""


def no_partition(state: State, name: str) -> str:
    return f"there is no partition `{name}`{near(name, state.partitions)}"


def find_partition(state: State, name: str, refs: Refs = ()) -> Partition:
    partition = state.partitions.get(name)
    if partition is not None:
        return partition
    if refs and isinstance(refs[0], int):
        raise StaleHandle(f"row {refs[0]} is gone: {no_partition(state, name)}")
    raise NotFound((f"key {refs[0]!r} not found: " if refs else "") + no_partition(state, name))


def resolve(partition: Table, refs: Refs, among: RowSet | None = None) -> list[int]:
    """The id of each, or NO_ROW."""
    by_key, present = partition.by_key.get, partition.rows if among is None else among
    return [
        by_key(ref, NO_ROW) if isinstance(ref, str) else ref if ref >= 0 and ref in present else NO_ROW for ref in refs
    ]


def find_rows(partition: Table, refs: Refs, missing_ok: bool = False, among: RowSet | None = None) -> Rows:
    if refs and isinstance(first := refs[0], int) and 0 <= first < partition.context.next_row:
        span = range(first, first + len(refs))  # as the rows of one put are, which then need no look at each
        if refs[-1] == span[-1] and has_run(among or partition.rows, first, span.stop) and refs == list(span):
            return span
    rows = resolve(partition, refs, among)
    if NO_ROW in rows:
        if not missing_ok:
            raise _missing_row(partition, refs[rows.index(NO_ROW)], rows.count(NO_ROW))
        rows = [row for row in rows if row >= 0]
    return compact(rows)


def _missing_row(partition: Table, ref: int | str, count: int) -> NotFound:
    others = f", nor are {count - 1} more of those asked for" if count > 1 else ""
    lost = "; it was lost with its store" if ref in partition.lost else ""
    if isinstance(ref, str):
        return NotFound(f"key {ref!r} not found in `{partition.name}`{others}{lost}")
    if not 0 <= ref < partition.context.next_row:
        return NotFound(f"row {ref} is not in `{partition.name}`{others}: no row has had that id")
    return StaleHandle(f"row {ref} is not in `{partition.name}`{others}{lost or '; it was removed, or never there'}")


def distinct(rows: Rows) -> Rows:
    return rows if type(rows) is range else compact(list(dict.fromkeys(rows)))


def require_distinct(partition: Partition, rows: Rows) -> None:
    if type(rows) is not range and len(set(rows)) < len(rows):
        raise InvalidArgument(f"{partition.label(Counter(rows).most_common(1)[0][0])} is named twice in one call")


def find_task(partition: Partition, name: str) -> Task:
    task, declared = partition.tasks.get(name), partition.settings.tasks
    if declared and name not in declared:
        raise InvalidArgument(
            f"task `{name}` is not declared in `{partition.name}`, whose tasks are {', '.join(declared)}"
            + near(name, declared)
        )
    if task is None and len(partition.tasks) >= settings.MAX_TASKS:
        raise InvalidArgument(f"`{partition.name}` has {settings.MAX_TASKS} tasks already, which is the limit")
    return task or partition.task(name)


def find_lease(state: State, serial: int, ids: list[int]) -> tuple[Partition, Lease, Rows]:
    """Also returns the ids without the negative ones, which stand for masked rows."""
    lease, rows = state.leases.get(serial), compact(ids)
    if rows and (rows[0] if type(rows) is range else min(rows)) < 0:
        rows = compact([row for row in ids if row >= 0])
    if lease is None:
        raise LeaseLost(
            f"the lease on {f'row {rows[0]}' if rows else 'this batch'} has ended: it was finished, released or timed "
            "out, its connection was lost, or the partition was cleared or loaded"
        )
    if not RowSet(rows) <= lease.rows:
        row = next(row for row in rows if row not in lease.rows)
        raise LeaseLost(f"row {row} has been committed, released or dropped already")
    partition = state.partitions[lease.terms.partition]
    require_distinct(partition, rows)
    return partition, lease, rows
