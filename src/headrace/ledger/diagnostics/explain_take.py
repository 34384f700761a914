"""Says what keeps a take from its rows, and which worker or stage that is down to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from headrace.ledger.commands import replay
from headrace.ledger.commands.lookup import near, resolve
from headrace.ledger.policies.base import many
from headrace.ledger.ready.index import ReadyIndex
from headrace.ledger.state import Partition, State
from headrace.ledger.table.records import Group, Lease, Task
from headrace.ledger.table.rows import RowSet, in_order
from headrace.protocol.commands import Take

# Whole sets are counted at once. Where rows or indexes need a look each, only so many get one.
SAMPLE_ROWS, SAMPLE_INDEXES = 20_000, 256


def _agreeing(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


class TakeExplanation:
    def __init__(self, state: State, partition: Partition, index: ReadyIndex, take: Take) -> None:
        self._state, self._partition, self._index, self._take = state, partition, index, take
        self._indexes = list(islice(reversed(partition.indexes), SAMPLE_INDEXES))

    def text(self, session: int | None) -> str:
        """`session` is the waiter's. Without one, this is about the task's latest take."""
        return "; ".join(filter(None, self._clauses(session)))

    def _clauses(self, session: int | None) -> Iterator[str]:
        partition, index, take = self._partition, self._index, self._take
        count = len(index.units if take.groups else index.rows)
        ready = f"{many(count, 'row') if take.max_tokens else count} {'is' if count == 1 else 'are'} ready"
        otherwise = f"{'is at work' if index.task.leases else 'has no worker'}; it last asked for"
        verb = "waits for" if session is not None else "last polled for" if take.poll else otherwise
        yield f"{take.task or 'a wait'} {verb} {self._amount()} and {ready}"
        if take.rows is None and not (take.peek or take.sampler) and (replayed := replay.find(partition, index)[1]):
            yield replayed.why and f"it is replaying its batches after a rewind, and the next must wait: {replayed.why}"
        rows = partition.rows
        if take.rows is not None:
            named = resolve(partition, take.rows)
            yield from islice((f"key {ref!r} has not been put" for ref, row in zip(take.rows, named) if row < 0), 3)
            rows = RowSet([row for row in named if row >= 0])
        yield from self._missing_fields(rows & index.backlog.lacking)
        undecided = RowSet(islice(index.undecided(rows), SAMPLE_ROWS))
        yield from self._missing_tags(undecided)
        yield from self._incomplete_groups() if index.query.whole_groups else ()
        if take.where and (filtered := len((rows & index.backlog.complete) - index.matching - undecided)):
            yield f"{_agreeing(filtered, 'does', 'do')} not match the filter"
        yield from (policy.why(index, take) for policy in partition.policies)
        if len(index.rows) < take.min_ready:
            yield f"min_ready is {take.min_ready}"
        yield from self._held(session)
        if partition.aside:
            yield f"{many(len(partition.aside), 'row')} set aside after too many tries"
        if not partition.sealed and not self._has_enough():
            hint = "" if partition.rows_put else near(partition.name, self._state.partitions)
            idle = "more rows may come" if partition.rows_put else "nothing has been put"
            yield f"`{partition.name}` is not sealed, and {idle}{hint}"
        for name in partition.settings.emitters or ():
            if name != index.task.name and (left := partition.unfinished(partition.task(name))):
                yield f"`{name}` may still emit rows from {left} more"

    def _amount(self) -> str:
        take = self._take
        if take.rows is not None:
            return many(len(take.rows), "named row")
        limits = ((take.batch_size, "row"), (take.groups, "group"), (take.max_tokens, "token"))
        return " or ".join(many(count, noun) for count, noun in limits if count) or "any row"

    def _has_enough(self) -> bool:
        """Whether the rows that are here could fill the batch, so that puts and the seal are beside the point."""
        partition, index, take = self._partition, self._index, self._take
        unsized = take.batch_size is None and take.groups is None
        if unsized or take.rows is not None or take.ranks or take.sampler or take.where or partition.settings.ratio:
            return False
        due = (index.backlog.complete | index.backlog.lacking) & partition.rows
        rows = units = len(due)
        if index.query.whole_groups:
            loose, groups = partition.groups.split(in_order(due, SAMPLE_ROWS))
            rows -= sum(len(group.rows) for group in groups if not group.closed)
            units = len(loose) + sum(group.closed for group in groups)
        return rows >= max(take.batch_size or 0, take.min_ready) and units >= (take.groups or 0)

    def _missing_fields(self, rows: RowSet) -> Iterator[str]:
        partition, upstream = self._partition, list[str]()
        for name in self._index.query.fields:
            field = partition.fields.get(name)
            if not (lacking := rows - field.ready if field else rows):
                continue
            clause = f"{_agreeing(len(lacking), 'lacks', 'lack')} `{name}`"
            if field and (unfinished := len(lacking & field.open)):
                clause += f" ({unfinished} partly written)"
            writers, declared = self._writers(name)
            leases, hint = self._leases_on(lacking, name), "" if declared else near(name, partition.fields)
            if field is None and (hint or not leases):
                clause += f", which nothing has written yet{hint}"
            if leases:
                held = len(lacking & RowSet.union(*[lease.rows for lease in leases]))
                clause += f", {'' if held == len(lacking) else f'{held} of them '}{self._describe(leases)}"
            yield clause
            upstream += [self._stalled(task) for task in writers if not lacking <= task.done]
        yield from list(dict.fromkeys(filter(None, upstream)))[:3]

    def _writers(self, field: str) -> tuple[list[Task], bool]:
        """The other tasks that declare that they write the field; failing those, all that might."""
        takes = {task: list[Take]() for task in self._partition.tasks.values() if task is not self._index.task}
        for index in self._indexes:
            if index.task in takes and not index.query.peek:
                takes[index.task].append(index.take)
        if declared := [task for task, own in takes.items() if any(field in take.writes for take in own)]:
            return declared, True
        return [task for task, own in takes.items() if not any(t.writes or field in t.fields for t in own)], False

    def _stalled(self, task: Task) -> str:
        """What keeps a task from the rows that another waits for."""
        if why := next(filter(None, (policy.why_task(task) for policy in self._partition.policies)), ""):
            return f"`{task.name}` is held because {why}"
        at_work = task.leases or any(index.waiters for index in self._indexes if index.task is task)
        return "" if at_work else f"`{task.name}` has no worker"

    def _leases_on(self, rows: RowSet, field: str) -> list[Lease]:
        others = (task for task in self._partition.tasks.values() if task is not self._index.task)
        holders = (each for task in others for each in task.holders.distinct(in_order(rows & task.held, SAMPLE_ROWS)))
        return [x for x in holders if isinstance(x, Lease) and (field in x.terms.writes or not x.terms.writes)]

    def _describe(self, leases: Iterable[Lease]) -> str:
        state, oldest = self._state, min(leases, key=lambda lease: (lease.began, lease.terms.lease))
        others = len({lease.session for lease in leases}) - 1
        text = f"leased for {state.now - oldest.began:.0f} s by {state.worker(oldest.session)} ({oldest.task.name})"
        return f"{text} and {many(others, 'other worker')}" if others else text

    def _missing_tags(self, undecided: RowSet) -> Iterator[str]:
        rows = in_order(undecided)
        tags = self._partition.tags.read(rows)
        for name in self._take.where or ():
            if lacking := [row for row, own in zip(rows, tags) if name not in own]:
                setters = " or ".join(f"`{task.name}`" for task in self._index.taggers() if lacking[0] not in task.done)
                yield f"{_agreeing(len(lacking), 'lacks', 'lack')} the tag `{name}`, which {setters} may still set"

    def _incomplete_groups(self) -> Iterator[str]:
        groups = self._partition.groups
        if groups.unclosed:
            shortfall = _shortfall(next(iter(groups.unclosed.values())), groups.size)
            yield f"{_agreeing(len(groups.unclosed), 'group is', 'groups are')} incomplete ({shortfall})"
        if self._partition.emitted_by:
            waiting = groups.of(in_order(self._index.backlog.lacking | self._index.matching, SAMPLE_ROWS))
            if growing := sum(map(self._index.is_growing, waiting)):
                yield f"{many(growing, 'group')} may still grow by emitted rows"

    def _held(self, session: int | None) -> Iterator[str]:
        task, held = self._index.task, Counter[Lease]()
        for start, stop, holder in islice(task.holders, SAMPLE_ROWS):
            if isinstance(holder, Lease) and holder.session != session:
                held[holder] += stop - start
        if held:
            yield f"{held.total()} more {self._describe(held)}"
        shards = (shard for each in task.series.values() for batch in each.batches.values() for shard in batch.shards)
        absent = (shard for shard in islice(shards, SAMPLE_ROWS) if shard.left and not shard.fetched_by)
        yield from (f"rank {shard.rank} has not fetched batch {shard.batch.index}" for shard in islice(absent, 3))


def _shortfall(group: Group, size: int | None) -> str:
    name = repr(group.name) if group.name is not None else "the last"
    return (
        f"{name} has {group.arrived} of {size} rows" if size else f"{name} is open, with {many(group.arrived, 'row')}"
    )
