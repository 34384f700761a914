"""Says in plain words what a wait is waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from headrace.ledger.lookup import near, no_partition
from headrace.ledger.partition import Partition
from headrace.ledger.records import Group, Lease, Row, Task
from headrace.ledger.state import State
from headrace.ledger.views import FILTERED, PENDING, View
from headrace.protocol.commands import ReserveSpace, Take, Watch

SAMPLE = 20_000  # units looked at, so that explaining a huge backlog stays quick


def _many(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def take(state: State, command: Take, view: View | None, session: int | None = None, waiting: bool = True) -> str:
    who = command.task or "a wait"
    if view is None:
        return f"{who} waits, but {no_partition(state, command.partition)}"
    partition = view.partition
    count = len(view.ready) if command.groups else view.rows
    ready = f"{_many(count, 'row') if command.max_tokens else count} {'is' if count == 1 else 'are'} ready"
    otherwise = "is at work" if view.task.leases else "has no worker"
    verb = "waits for" if waiting else "last polled for" if command.poll else f"{otherwise}; it last asked for"
    clauses = [f"{who} {verb} {_amount(command)} and {ready}"]
    if command.rows is not None:
        named = [partition.keys.get(ref) if isinstance(ref, str) else partition.rows.get(ref) for ref in command.rows]
        clauses += [f"key {ref!r} has not been put" for ref, row in zip(command.rows, named) if row is None][:3]
        present = [row for row in named if row is not None]
        clauses += _missing_fields(view, present) + _missing_tags(view, present) + _filtered(view, present)
    else:
        clauses += _pending(view)
    clauses += _held_back(view, command)
    clauses += _leased(view.task, state, session)
    if partition.aside:
        clauses.append(f"{_many(len(partition.aside), 'row')} set aside after too many tries")
    if not partition.sealed and not _has_enough(view, command):
        idle = "nothing has been put" if not partition.rows_put else "more rows may come"
        clauses.append(f"`{partition.name}` is not sealed, and {idle}")
        if not partition.rows_put and (hint := near(partition.name, state.partitions)):
            clauses[-1] += hint
    for name in partition.settings.emitters or ():
        if name != view.task.name and (left := partition.unfinished(partition.task(name))):
            clauses.append(f"`{name}` may still emit rows from {left} more")
    return "; ".join(clauses)


def _has_enough(view: View, command: Take) -> bool:
    """Whether the rows that are here already could fill the batch, so that puts and the seal are beside the point."""
    if command.batch_size is None and command.groups is None:
        return False
    if command.rows is not None or command.ranks or command.sampler or view.where or view.partition.settings.ratio:
        return False
    groups = view.partition.groups.by_id if view.query.whole_groups else {}
    whole = [groups.get(unit) for unit in islice(view.pending, SAMPLE)]
    sizes = [len(group.rows) if group else 1 for group in whole if group is None or group.closed]
    rows = max(command.batch_size or 0, command.min_ready)
    return view.rows + sum(sizes) >= rows and len(view.ready) + len(sizes) >= (command.groups or 0)


def _amount(command: Take) -> str:
    if command.rows is not None:
        return _many(len(command.rows), "named row")
    limits = [
        _many(count, noun)
        for count, noun in ((command.batch_size, "row"), (command.groups, "group"), (command.max_tokens, "token"))
        if count
    ]
    return " or ".join(limits) or "any row"


def _pending(view: View) -> list[str]:
    partition, units = view.partition, list(islice(view.pending, SAMPLE))
    groups = [partition.groups.by_id[u] for u in units if view.query.whole_groups and u in partition.groups.by_id]
    whole = {group.id for group in groups}
    rows = [row for group in groups for row in group.rows] + [partition.rows[u] for u in units if u not in whole]
    clauses = _missing_fields(view, rows) + _missing_tags(view, rows)
    if clauses and len(view.pending) > SAMPLE:
        clauses[0] = f"of the first {len(rows)} that are not, {clauses[0]}"
    if unclosed := [group for group in groups if not group.closed]:
        verb = "is" if len(unclosed) == 1 else "are"
        clauses.append(f"{_many(len(unclosed), 'group')} {verb} incomplete ({_shortfall(partition, unclosed[0])})")
    if growing := sum(map(view.is_growing, groups)):
        clauses.append(f"{_many(growing, 'group')} may still grow by emitted rows")
    return clauses + _filtered(view, islice(partition.rows.values(), SAMPLE))


def _filtered(view: View, rows: Iterable[Row]) -> list[str]:
    count = sum(view.judge(row) == FILTERED for row in rows) if view.where else 0
    return [f"{count} {'does' if count == 1 else 'do'} not match the filter"] if count else []


def _missing_tags(view: View, rows: list[Row]) -> list[str]:
    rows = [row for row in rows if view.judge(row) == PENDING and not view.need & ~row.ready]
    clauses = []
    for name in view.take.where or ():
        if lacking := [row for row in rows if name not in row.tags]:
            due = (task for task in view.partition.tasks.values() if task.bit & view.may_tag(lacking[0]))
            setters = " or ".join(f"`{task.name}`" for task in due)
            verb = "lacks" if len(lacking) == 1 else "lack"
            clauses.append(f"{len(lacking)} {verb} the tag `{name}`, which {setters} may still set")
    return clauses


def _shortfall(partition: Partition, group: Group) -> str:
    name, size = repr(group.name) if group.name is not None else "the last", partition.settings.group_size
    return (
        f"{name} has {group.arrived} of {size} rows" if size else f"{name} is open, with {_many(group.arrived, 'row')}"
    )


def _missing_fields(view: View, rows: list[Row]) -> list[str]:
    partition, clauses, upstream = view.partition, [], []
    rows = [row for row in rows if view.judge(row) == PENDING]
    for name in view.query.fields:
        field = partition.field(name)
        lacking = [row for row in rows if not row.ready & field.bit]
        if not lacking:
            continue
        clause = f"{len(lacking)} {'lacks' if len(lacking) == 1 else 'lack'} `{name}`"
        leases = _leases_on(partition, lacking, view.task, name)
        if unfinished := sum(row.id in field.open for row in lacking):
            clause += f" ({unfinished} partly written)"
        writers = _writers(view, name)
        declared = any(name in each.take.writes for task in writers for each in task.views.values())
        hint = "" if declared else near(name, partition.written)
        if field.form is None and (hint or not leases):
            clause += f", which nothing has written yet{hint}"
        if leases:
            held = len({row.id for row in lacking}.intersection(chain.from_iterable(lease.rows for lease in leases)))
            some = "" if held == len(lacking) else f"{held} of them "
            clause += f", {some}{_describe_leases(partition.state, leases)}"
        clauses.append(clause)
        upstream += [_stalled(partition, task) for task in writers if any(not row.done & task.bit for row in lacking)]
    return clauses + list(dict.fromkeys(filter(None, upstream)))[:3]


def _writers(view: View, field: str) -> list[Task]:
    """The other tasks that declare that they write the field; failing those, all that might."""
    takes = {
        task: [each.take for each in task.views.values() if not each.query.peek]
        for task in view.partition.tasks.values()
        if task is not view.task
    }
    declared = [task for task, own in takes.items() if any(field in take.writes for take in own)]
    return declared or [task for task, own in takes.items() if not any(t.writes or field in t.fields for t in own)]


def _stalled(partition: Partition, task: Task) -> str:
    """What keeps a task from the rows that another waits for."""
    if task is partition.generator and (closed := _closed_gate(partition)):
        return f"`{task.name}` is held because {closed}"
    if task.leases or any(view.waiters for view in task.views.values()):
        return ""
    return f"`{task.name}` has no worker"


def _leases_on(partition: Partition, rows: list[Row], asker: Task, field: str) -> list[Lease]:
    holders = {task.held.get(row.id) for task in partition.tasks.values() if task is not asker for row in rows}
    leases = [holder for holder in holders if isinstance(holder, Lease)]
    return [lease for lease in leases if field in lease.terms.writes or not lease.terms.writes]


def _describe_leases(state: State, leases: list[Lease]) -> str:
    oldest = min(leases, key=lambda lease: (lease.began, lease.terms.lease))
    others = len({lease.session for lease in leases}) - 1
    text = f"leased for {state.now - oldest.began:.0f} s by {state.worker(oldest.session)} ({oldest.task.name})"
    return f"{text} and {_many(others, 'other worker')}" if others else text


def _closed_gate(partition: Partition) -> str:
    gate, groups = partition.settings.gate, partition.groups
    if gate is None or groups.capacity() > 0:
        return ""
    if gate.max_running is not None and len(groups.running) >= gate.max_running:
        return f"the gate is closed: {_many(len(groups.running), 'group')} running, which is max_running"
    return (
        f"the gate is closed until the version advances from {partition.version}, "
        f"with {_many(groups.accepted(), 'group')} accepted and {len(groups.running)} running"
    )


def _held_back(view: View, command: Take) -> list[str]:
    partition, groups, clauses = view.partition, view.partition.groups, []
    ratio = partition.settings.ratio
    if view.gated and (closed := _closed_gate(partition)):
        clauses.append(closed)
    if view.rationed and groups.closer() and groups.free_places() > 0:
        clauses.append(f"`{groups.closer()}` has left this step, so a dropped group is replaced only if it comes back")
    elif view.rationed and groups.quota_left() <= 0:
        clauses.append(f"version {partition.version} has its quota of {_many(partition.settings.quota or 0, 'group')}")
    if ratio and ratio.task == view.task.name and view.rows and not partition.sealed:
        clauses.append(f"its ratio allows {ratio.samples_per_insert:g} samples a row, from {ratio.min_rows} rows on")
    if view.rows < command.min_ready:
        clauses.append(f"min_ready is {command.min_ready}")
    if view.watches_leases and view.rows and view.pending_by_stamp:
        clauses.append(f"on_stale='wait' holds the batch for unfinished work of version {min(view.pending_by_stamp)}")
    return clauses


def _leased(task: Task, state: State, session: int | None) -> list[str]:
    holders = Counter(islice(task.held.values(), SAMPLE))
    leases = [holder for holder in holders if isinstance(holder, Lease) and holder.session != session]
    clauses = []
    if leases:
        clauses.append(f"{sum(holders[lease] for lease in leases)} more {_describe_leases(state, leases)}")
    absent = [
        f"rank {rank} has not fetched batch {deal.index}"
        for dealer in task.dealers.values()
        for deal in islice(dealer.deals.values(), SAMPLE)
        for rank, share in enumerate(deal.shares)
        if share.left and not share.had
    ]
    return clauses + absent[:3]


def idle_task(partition: Partition, task: Task) -> str:
    """For a task that has no take to explain."""
    if partition.sealed and not partition.unfinished(task):
        return f"{task.name} has finished every row"
    return f"no worker has asked for rows of {task.name}; {_many(partition.unfinished(task), 'row')} to do"


def admit(state: State, command: ReserveSpace, obstacle: str) -> str:
    text = f"a put of {_many(command.rows, 'row')} to `{command.partition}` waits because {obstacle}"
    largest = max(state.partitions.values(), key=lambda p: sum(f.nbytes for f in p.written.values()), default=None)
    if largest is None or "full" not in obstacle:
        return text
    text += f"; `{largest.name}` holds most"
    if not largest.settings.tasks:
        return f"{text}, and declares no tasks, so its rows stay until they are deleted"
    slowest = max(map(largest.task, largest.settings.tasks), key=largest.unfinished)
    return f"{text}, and `{slowest.name}` has {largest.unfinished(slowest)} of its rows still to finish"


def watch(state: State, command: Watch) -> str:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return no_partition(state, command.partition)
    if command.version is not None and partition.version < command.version:
        return f"`{partition.name}` is at version {partition.version}, not yet {command.version}"
    if command.finished_by is not None:
        left = partition.unfinished(partition.task(command.finished_by))
        unsealed = "" if partition.sealed else f", and `{partition.name}` is not sealed"
        return f"`{command.finished_by}` has {_many(left, 'row')} to finish{unsealed}"
    return f"nothing has changed in `{partition.name}`"
