"""The status records."""

from __future__ import annotations

from itertools import islice

from headrace.errors import NotFound
from headrace.ledger import contents, explain
from headrace.ledger.lookup import find_partition, find_rows, near
from headrace.ledger.partition import MAX_LOST_NAMES, Partition
from headrace.ledger.records import Task
from headrace.ledger.views import View
from headrace.ledger.waiting import Waits
from headrace.protocol import commands
from headrace.protocol.replies import Events, Report, Texts
from headrace.protocol.status import Event, GateStatus, PartitionStatus, ServiceStatus, TaskStatus


def status(waits: Waits, command: commands.Status) -> Report:
    state = waits.state
    names = state.partitions if command.partition is None else state.partitions.keys() & {command.partition}
    return Report(
        ServiceStatus(
            time=state.now,
            uptime_seconds=state.now - state.started,
            clients=sum(session.attached for session in state.sessions.values()),
            waiting_puts=len(waits.admits),
            partitions={name: _partition(waits, state.partitions[name], command.explain) for name in names},
            stores=list(state.blobs.stores.values()),
        ),
        contents.describe(state.partitions[name] for name in names) if command.contents else {},
    )


def _partition(waits: Waits, partition: Partition, explained: bool) -> PartitionStatus:
    groups, gate = partition.groups, None
    if partition.settings.gate is not None:
        accepted, capacity = (min(int(count), 2**63 - 1) for count in (groups.accepted(), groups.capacity()))
        gate = GateStatus(running=len(groups.running), accepted=accepted, capacity=capacity)
    return PartitionStatus(
        name=partition.name,
        rows=len(partition.rows),
        rows_put=partition.rows_put,
        nbytes=sum(field.nbytes for field in partition.written.values()),
        groups=len(groups.by_id),
        complete_groups=groups.complete,
        version=partition.version,
        sealed=partition.sealed,
        fields={
            name: len(field.cells) - len(field.open) - sum(1 for r in partition.removed.values() if r.ready & field.bit)
            for name, field in partition.written.items()
        },
        tasks={name: _task(waits, partition, task, explained) for name, task in partition.tasks.items()},
        dropped=dict(partition.dropped),
        dropped_groups=dict(partition.dropped_groups),
        lost=list(partition.lost),
        set_aside=list(islice(partition.aside, MAX_LOST_NAMES)),
        gate=gate,
    )


def _latest_view(task: Task) -> View | None:
    return next((view for view in reversed(task.views.values()) if not view.query.peek), None)


def _task(waits: Waits, partition: Partition, task: Task, explained: bool) -> TaskStatus:
    view, now = _latest_view(task), waits.state.now
    ready = view.rows if view else 0
    waiters = [waiter for each in task.views.values() for waiter in each.waiters]
    return TaskStatus(
        waiting=partition.unfinished(task) - ready - len(task.held),
        ready=ready,
        leased=len(task.held),
        finished=task.finished,
        workers=len({lease.session for lease in task.leases.values()} | {w.caller.session for w in waiters}),
        waiters=len(waiters),
        busy_seconds=task.busy_seconds + sum(now - lease.began for lease in task.leases.values()),
        wait_seconds=task.wait_seconds + sum(now - waiter.began for waiter in waiters),
        max_staleness_seen=task.max_staleness_seen,
        why=_why(waits, partition, task) if explained else "",
    )


def _why(waits: Waits, partition: Partition, task: Task) -> str:
    waiters = [waiter for view in task.views.values() for waiter in view.waiters]
    if waiters:
        return waits.why(min(waiters, key=lambda waiter: waiter.began))
    view = _latest_view(task)
    if view is None or (partition.sealed and not partition.unfinished(task)):
        text = explain.idle_task(partition, task)
    else:
        text = explain.take(waits.state, view.take, view, waiting=False)
    return "; ".join(filter(None, [text, waits.why_puts_wait(partition.name)]))


def why(waits: Waits, command: commands.Why) -> Texts:
    for waiter in waits.by_partition.get(command.partition, ()):
        if isinstance(waiter.command, commands.Take) and waiter.command.task == command.task:
            return Texts([waits.why(waiter)])
    partition = find_partition(waits.state, command.partition)
    task = partition.tasks.get(command.task)
    if task is None and command.task in partition.keys:
        return Texts([contents.why_key(partition, partition.keys[command.task])])
    if task is None and partition.keys and not partition.tasks:
        raise NotFound(f"there is no task or key `{command.task}` in `{partition.name}`")
    if task is None:
        raise NotFound(f"there is no task `{command.task}` in `{partition.name}`{near(command.task, partition.tasks)}")
    return Texts([_why(waits, partition, task)])


def history(waits: Waits, command: commands.History) -> Events:
    state, row = waits.state, command.row
    forgotten = state.noted - len(state.history)
    after = command.after if command.after <= state.noted else 0  # a restart begins the count again
    events = list(islice(state.history, max(0, after - forgotten), None))
    ongoing = _ongoing(waits) if command.ongoing else []
    if command.partition is not None:
        events, ongoing = ([e for e in some if e.partition == command.partition] for some in (events, ongoing))
    if isinstance(row, str):
        row = find_rows(find_partition(state, command.partition or "", [row]), [row])[0].id
    if row is not None:
        events = [e for e in events if (0 <= row - e.rows[0] < e.count if e.count else row in e.rows)]
    if not command.ids:
        events = [
            Event(e.time, e.what, e.partition, [], e.count or len(e.rows), e.task, e.worker, e.detail, e.began)
            for e in events
        ]
    return Events(events, ongoing, state.noted, max(0, forgotten - after))


def _ongoing(waits: Waits) -> list[Event]:
    state, now = waits.state, waits.state.now
    held = [
        Event(now, "holding", x.partition.name, [], len(x.rows), x.task.name, state.worker(x.session), "", x.began)
        for x in state.leases.values()
    ]
    return held + [event for waiter in waits.all.values() if (event := waits.event(waiter, ended=False))]
