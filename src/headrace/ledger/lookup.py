"""Finds what a command names, or says clearly that it is not there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from headrace import settings
from headrace.errors import InvalidArgument, LeaseLost, NotFound, StaleHandle
from headrace.ledger.partition import Partition
from headrace.ledger.records import Lease, Row, Task
from headrace.ledger.state import State

_NUMBER = re.compile(r"\d+")


def near(name: str, names: Iterable[str]) -> str:
    """A hint to end a message with, if some other name is close. `train_15` is no misspelling of `train_14`."""
    stem = _NUMBER.sub("0", name)
    matches = get_close_matches(name, [other for other in names if _NUMBER.sub("0", other) != stem], n=1)
    return f" (did you mean `{matches[0]}`?)" if matches else ""


def no_partition(state: State, name: str) -> str:
    return f"there is no partition `{name}`{near(name, state.partitions)}"


def find_partition(state: State, name: str, refs: Sequence[int | str] = ()) -> Partition:
    partition = state.partitions.get(name)
    if partition is not None:
        return partition
    if refs and isinstance(refs[0], int):
        raise StaleHandle(f"row {refs[0]} is gone: {no_partition(state, name)}")
    raise NotFound((f"key {refs[0]!r} not found: " if refs else "") + no_partition(state, name))


def find_rows(partition: Partition, refs: Sequence[int | str], missing_ok: bool = False) -> list[Row]:
    by_id, by_key = partition.rows.get, partition.keys.get
    found = [by_key(ref) if type(ref) is str else by_id(ref) for ref in refs]  # type: ignore[arg-type]
    rows = [row for row in found if row is not None]
    if len(rows) < len(refs) and not missing_ok:
        raise missing_row(partition, refs[found.index(None)], len(refs) - len(rows))
    return rows


def missing_row(partition: Partition, ref: int | str, count: int = 1) -> NotFound:
    others = f", nor are {count - 1} more of those asked for" if count > 1 else ""
    lost = "; it was lost with its store" if ref in partition.lost else ""
    if isinstance(ref, str):
        return NotFound(f"key {ref!r} not found in `{partition.name}`{others}{lost}")
    if not 0 <= ref < partition.state.next_row:
        return NotFound(f"row {ref} is not in `{partition.name}`{others}: no row has had that id")
    return StaleHandle(f"row {ref} is not in `{partition.name}`{others}{lost or '; it was removed, or never there'}")


def require_distinct(rows: Sequence[Row]) -> None:
    if len(set(rows)) < len(rows):
        seen: set[Row] = set()
        twice = next(row for row in rows if row in seen or seen.add(row))  # type: ignore[func-returns-value]
        raise InvalidArgument(f"{twice.label} is named twice in one call")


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


def require_field_room(partition: Partition, names: Sequence[str]) -> None:
    limit = settings.MAX_FIELDS
    if len(partition.fields) + len(names) > limit and len({*partition.fields, *names}) > limit:
        raise InvalidArgument(f"`{partition.name}` would have more than {limit} fields, which is the limit")


def find_lease(state: State, serial: int, ids: Sequence[int]) -> tuple[Lease, list[Row | None]]:
    """The lease, and its rows of these ids; None for a masked row."""
    lease = state.leases.get(serial)
    if lease is None:
        first = next((f"row {row}" for row in ids if row >= 0), "this batch")
        raise LeaseLost(
            f"the lease on {first} has ended: it was finished, released or timed out, its connection was lost, "
            "or the partition was cleared or loaded"
        )
    rows = list(map(lease.rows.get, ids))
    for wanted, row in zip(ids, rows) if None in rows else ():
        if row is None and wanted >= 0:
            raise LeaseLost(f"row {wanted} has been committed, released or dropped already")
    require_distinct([row for row in rows if row is not None])
    return lease, rows
