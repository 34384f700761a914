"""Says in plain words what a wait is waiting for."""

from __future__ import annotations

from headrace.ledger.commands.lookup import no_partition
from headrace.ledger.diagnostics.explain_take import TakeExplanation
from headrace.ledger.policies.base import many
from headrace.ledger.state import Partition, State
from headrace.ledger.table.records import Task
from headrace.ledger.waiting.waiters import Waiter
from headrace.ledger.waiting.waits import Waits
from headrace.protocol.commands import CallSampler, ReserveSpace, Watch
from headrace.settings import format_bytes


def waiter(waits: Waits, waiting: Waiter) -> str:
    command, state = waiting.command, waits.state
    if isinstance(command, ReserveSpace):
        obstacle = waits.puts.budget.obstacle(command, waiting.caller, waiting.arrival)
        return _put(state, command, obstacle.why if obstacle else "an earlier put goes first")
    if isinstance(command, Watch):
        return _watch(state, command)
    if isinstance(command, CallSampler):
        return waits.samplers.why(waiting)
    if (call := waiting.call) is None:
        text = f"{command.task or 'a wait'} waits, but {no_partition(state, command.partition)}"
    elif waiting in waits.behind:
        text = f"{command.task or 'a wait'} waits while the ledger indexes the rows of `{command.partition}` for it"
    else:
        text = TakeExplanation(state, call.partition, call.index, command).text(waiting.caller.session)
    return "; ".join(filter(None, [text, waits.samplers.why(waiting), blocked_puts(waits, command.partition)]))


def blocked_puts(waits: Waits, partition: str) -> str:
    own = waits.puts.by_partition.get(partition)
    return waiter(waits, next(iter(own.waiters))) if own else ""


def idle_task(partition: Partition, task: Task) -> str:
    """For a task that has no take to explain."""
    if partition.sealed and not partition.unfinished(task):
        text = f"{task.name} has finished every row"
    else:
        text = f"no worker has asked for rows of {task.name}; {many(partition.unfinished(task), 'row')} to do"
    return "; ".join(filter(None, [text, *(policy.why_task(task) for policy in partition.policies)]))


def _put(state: State, command: ReserveSpace, obstacle: str) -> str:
    text = f"a put of {many(command.rows, 'row')} to `{command.partition}` waits because {obstacle}"
    if "full" not in obstacle:
        return text
    kept = sum(
        store.kept_bytes for store in map(state.blobs.stores.get, command.stores) if store and not store.has_disk
    )
    if kept and state.past.marks:
        oldest, amount = next(iter(state.past.marks)), format_bytes(kept)
        return f"{text}; the mark `{oldest}` keeps {amount} of rows that have gone, until you unmark or move it"
    if not state.partitions:
        return text
    largest = max(state.partitions.values(), key=lambda p: p.tags.nbytes + sum(f.nbytes for f in p.fields.values()))
    text += f"; `{largest.name}` holds most"
    if not largest.settings.tasks:
        return f"{text}, and declares no tasks, so its rows stay until they are deleted"
    slowest = max(map(largest.task, largest.settings.tasks), key=largest.unfinished)
    return f"{text}, and `{slowest.name}` has {largest.unfinished(slowest)} of its rows still to finish"


def _watch(state: State, command: Watch) -> str:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return no_partition(state, command.partition)
    if command.version is not None and partition.version < command.version:
        return f"`{partition.name}` is at version {partition.version}, not yet {command.version}"
    if command.finished_by is not None:
        left = partition.unfinished(partition.task(command.finished_by))
        unsealed = "" if partition.sealed else f", and `{partition.name}` is not sealed"
        return f"`{command.finished_by}` has {many(left, 'row')} to finish{unsealed}"
    return f"nothing has changed in `{partition.name}`"
