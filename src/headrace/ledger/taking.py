"""One take: filter, order, amount and split. `attempt` runs on arrival, and whenever the partition changes."""

from __future__ import annotations

from headrace.errors import InvalidArgument
from headrace.ledger import dealing, rules
from headrace.ledger.granting import describe_rows, finish, grant
from headrace.ledger.lookup import find_rows, find_task, require_distinct, require_field_room
from headrace.ledger.partition import Partition
from headrace.ledger.picking import measure, pick, tidy
from headrace.ledger.records import Caller
from headrace.ledger.views import OUT, READY, Query, View
from headrace.protocol.commands import Take
from headrace.protocol.replies import Ended, Granted
from headrace.scheduling.where import compile_where

MAX_IDLE_VIEWS = 8  # of one task; each costs a little on every write


def check(take: Take) -> None:
    """Refuses terms that contradict each other, whatever the partition holds."""
    ranks, order, whole = take.ranks, take.order, take.whole_groups or take.groups is not None
    chooser = "rows=" if take.rows is not None else "a sampler" if take.sampler else None
    problem = None
    if take.task is None and not take.peek:
        problem = "a take needs a task"
    elif len(set(take.fields)) < len(take.fields):
        problem = f"fields has a name twice: {list(take.fields)}"
    elif take.partial and not set(take.partial) <= set(take.fields):
        problem = f"partial names `{min(set(take.partial) - set(take.fields))}`, which is not among the fields"
    elif order and (order.tag is None) != (order.by in ("oldest", "random")):
        problem = f"the order {order.by!r} {'needs a' if order.tag is None else 'takes no'} tag"
    elif take.on_stale != "drop" and take.max_staleness is None:
        problem = f"on_stale={take.on_stale!r} needs max_staleness"
    elif take.on_stale == "wait" and order and order.by in ("random", "priority"):
        problem = "on_stale='wait' hands out the oldest stamps first, so it cannot draw at random"
    elif chooser and (
        ranks or take.max_tokens or take.micro_tokens or take.groups or (whole and take.rows is not None)
    ):
        problem = f"{chooser} chooses the rows, so ranks, groups and token budgets do not apply"
    elif ranks is None and take.index is not None:
        problem = "index counts the batches of ranks, so it needs ranks="
    elif ranks and ranks.rank >= ranks.size:
        problem = f"there is no rank {ranks.rank} among {ranks.size}"
    elif ranks and (take.peek or take.until == "step"):
        problem = "ranks must all see the same end, so they cannot stop at the end of a step"
    elif ranks and (take.groups or take.batch_size or ranks.size) < ranks.size:
        problem = f"a global batch of {take.groups or take.batch_size} cannot be split over {ranks.size} ranks"
    if problem:
        raise InvalidArgument(problem)
    if take.where:
        compile_where(take.where)


def view_for(partition: Partition, take: Take) -> View:
    task = partition.nobody if take.task is None else find_task(partition, take.task)
    query, settings = Query.of(take), partition.settings
    if query.whole_groups and settings.group_size and take.batch_size and take.batch_size % settings.group_size:
        raise InvalidArgument(
            f"batch_size={take.batch_size} is not a multiple of the group size, {settings.group_size}, "
            "so whole groups can never fill it"
        )
    ranks, size = take.ranks, take.batch_size
    if ranks and size and query.whole_groups and not ranks.split_groups and settings.group_size:
        if (count := size // settings.group_size) < ranks.size:
            raise InvalidArgument(
                f"batch_size={size} holds {count} whole groups, which cannot be split over {ranks.size} ranks"
            )
    if size and settings.keep_rows and min(size, size if take.min_size is None else take.min_size) > settings.keep_rows:
        raise InvalidArgument(f"batch_size={size} can never be filled under keep_rows={settings.keep_rows}")
    if size and settings.ratio and settings.ratio.task == task.name and not take.peek:
        partition.last_take = size  # puts must go on until there are rows for it
    if settings.gate and task is partition.generator and not take.peek:
        if take.rows is not None or take.sampler or query.order.by in ("random", "priority"):
            raise InvalidArgument(f"the gate chooses the rows of `{task.name}`, so they cannot be named or drawn")
    require_field_room(partition, take.fields + take.writes)
    view = task.views.pop(query, None)
    if view is None:
        view = View(partition, task, query, take)
        partition.add_view(view)
        for idle in [old for old in task.views.values() if not old.waiters][:-MAX_IDLE_VIEWS]:
            partition.remove_view(idle)
    task.views[query] = view
    view.take = take
    view.has_choosers |= take.rows is not None or take.sampler is not None
    return view


def attempt(caller: Caller, take: Take, view: View) -> Granted | Ended | None:
    """None: keep waiting."""
    if take.ranks is not None:
        return dealing.attempt(caller, take, take.ranks, view)
    prepare(view, take)
    if take.rows is not None:
        return _named(caller, take, take.rows, view)
    if take.peek:
        return _peek(take, view)
    exhausted, step_over = view.exhausted(), view.step_exhausted()
    choice = pick(view, take, last_call=exhausted or step_over)
    if choice is None:
        if step_over and take.until == "step" and drained(view, caller, take):
            rules.close_step(view.partition, view.task)
            return Ended()
        return Ended() if exhausted and drained(view, caller, take) else None
    rows, micro = choice.rows, None
    if take.micro_tokens:
        micro = list(filter(None, dealing.split_by_tokens([rows], take, measure(view.partition, take))[0]))
    granted = (finish if take.finish and _can_undo_finish(view, take) else grant)(caller, take, view, rows)
    granted.chances, granted.micro = choice.chances, micro
    return granted


def _can_undo_finish(view: View, take: Take) -> bool:
    """Only a take that does not wait: one that has waited may have died meanwhile, unnoticed."""
    partition = view.partition
    counted = partition.all_done or partition.generator or partition.settings.ratio or view.task.max_uses > 1
    return take.poll and take.order is None and not counted


def prepare(view: View, take: Take) -> None:
    if "" in view.task.dealers and not take.peek and any(not d.keep for d in view.task.dealers[""].deals.values()):
        dealing.dissolve_if_abandoned(view, "")
    tidy(view, take)


def drained(view: View, caller: Caller, take: Take) -> bool:
    """Whether nothing is left but the caller's own leases."""
    return not view.rows and (take.alone or all(each.session == caller.session for each in view.task.held.values()))


def _peek(take: Take, view: View) -> Granted | None:
    """Counts what a take with these terms could have."""
    rows, units = view.rows, len(view.ready)
    if take.max_staleness is not None:
        stale = view.older_than(view.partition.version - take.max_staleness)
        rows, units = rows - sum(view.ready[unit][0] for unit in stale), units - len(stale)
    if (rows < (take.batch_size or 1) or units < (take.groups or 1)) and not view.exhausted() and not take.poll:
        return None
    granted = describe_rows(view.partition, take, [])
    granted.ready = units if take.groups else rows
    return granted


def _named(caller: Caller, take: Take, refs: list[int | str], view: View) -> Granted | Ended | None:
    """Waits for particular rows; with `min_size`, for some of them. Keys may be yet to come."""
    partition = view.partition
    if take.instance is not None:  # a stream, which has had some of them
        present = find_rows(partition, refs, missing_ok=True)
        to_come = not partition.sealed and take.min_size is not None and any(isinstance(ref, str) for ref in refs)
        if all(view.judge(row) == OUT for row in present) and not (to_come and len(present) < len(refs)):
            return Ended()
    else:
        find_rows(partition, [ref for ref in refs if isinstance(ref, int) or partition.sealed])
    rows = find_rows(partition, refs, missing_ok=True)
    require_distinct(rows)
    finished = [row for row in rows if row.done & view.task.bit]
    if finished and take.min_size is None:
        raise InvalidArgument(f"`{view.task.name}` has finished {finished[0].label} already")
    ready = [row for row in rows if row.id in view.ready and view.judge(row) == READY]
    if len(ready) < (len(refs) if take.min_size is None else take.min_size):
        return None
    if take.peek or not ready:
        granted = describe_rows(partition, take, ready)
        granted.ready = len(ready)
        return granted
    return grant(caller, take, view, ready)
