"""How far producers and tasks have come in a partition."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.client import lowlevel
from headrace.client.drivers import Operation, importing
from headrace.client.session import Session
from headrace.compat.transfer_queue.address import Rules
from headrace.compat.transfer_queue.picking import call_hook, describe
from headrace.protocol.replies import Table
from headrace.protocol.status import PartitionStatus

Flags = tuple[Any, Any]  # two tensors, or two Nones


def status(session: Session, partition: str) -> Operation[PartitionStatus]:
    return lowlevel.status(session, partition, explain=False)


def reserved(rules: Rules, found: PartitionStatus) -> int:
    """Rows that TQ_PRE_ALLOC_SAMPLE_NUM promises and that have not come yet. They are a count, not rows."""
    return max(0, rules.reserved_rows - found.rows_put)


def all_produced(found: PartitionStatus, fields: Iterable[str]) -> bool:
    return all(found.fields.get(name) == found.rows for name in fields)


def done(found: PartitionStatus, task_name: str) -> bool:
    task = found.tasks.get(task_name)
    return not (found.rows if task is None else task.waiting + task.ready + task.leased)


def stream_drained(found: PartitionStatus, task_name: str) -> bool:
    return found.sealed and done(found, task_name)


def window_drained(
    session: Session, rules: Rules, partition: str, task: str, window_id: int, window_quota: int | None
) -> Operation[bool]:
    """With a sampler that knows no windows, the whole partition is one."""
    found = yield from status(session, partition)
    drained = stream_drained(found, task)
    if not rules.has_sampler_process or not (found.rows_put or found.sealed):
        return drained
    arguments = partition, task, window_id, window_quota, found.sealed, drained
    answer = yield from call_hook(session, "is_window_drained", *arguments)
    return drained if answer is None else bool(answer)


def completed(session: Session, partition: str) -> Operation[bool]:
    found = yield from status(session, partition)
    if not found.sealed or found.rows in (0, *found.fields.values()):
        return found.sealed
    table = yield from describe(session, partition, None, shapes=False)
    return table is not None and all(ready for ready, _, _ in table.states)


def produced_flags(session: Session, rules: Rules, partition: str, fields: tuple[str, ...]) -> Operation[Flags]:
    table = yield from describe(session, partition, None, shapes=False)
    if table is None or not fields or not table.fields.keys() >= set(fields):
        return None, None
    columns = [position for position, name in enumerate(table.fields) if name in fields]
    by_state = [[column in ready for column in columns] for ready, _, _ in table.states]
    return (yield from _flags(session, rules, partition, table, [*by_state, [False] * len(columns)]))


def consumed_flags(session: Session, rules: Rules, partition: str, task: str) -> Operation[Flags]:
    table = yield from describe(session, partition, None, shapes=False)
    if table is None:
        return None, None
    by_state = [any(table.tasks[each] == task for each in finished) for _, _, finished in table.states]
    return (yield from _flags(session, rules, partition, table, [*by_state, False]))


def _flags(session: Session, rules: Rules, partition: str, table: Table, by_state: list[Any]) -> Operation[Flags]:
    """The last of `by_state` is for reserved rows, which are numbered on from the last real one."""
    yield from importing("torch")
    import torch

    extra = reserved(rules, (yield from status(session, partition))) if len(table.rows) < rules.reserved_rows else 0
    first = table.rows[-1] + 1 if table.rows else 0
    indexes = np.array([*table.rows, *range(first, first + extra)], np.int64)
    return torch.from_numpy(indexes), torch.from_numpy(np.array(by_state, np.int8)[table.state_of + [-1] * extra])
