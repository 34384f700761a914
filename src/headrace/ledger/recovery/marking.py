"""The commands on marks, and the rewind of everything."""

from __future__ import annotations

from headrace.errors import InvalidArgument, NotFound, StaleHandle
from headrace.ledger.commands.lookup import near
from headrace.ledger.recovery import loading
from headrace.ledger.recovery.counting import recount
from headrace.ledger.recovery.reading import Reader
from headrace.ledger.recovery.restoring import restore_partitions
from headrace.ledger.recovery.saving import Saving
from headrace.ledger.recovery.snapshot import LOST_BLOB, Snapshot
from headrace.ledger.recovery.undoing import Undo
from headrace.ledger.state import Partition, State
from headrace.ledger.table import dropping, facts
from headrace.ledger.table.entries import Departed, Had, Progressed
from headrace.ledger.table.past import Mark
from headrace.ledger.table.records import Task
from headrace.ledger.table.rows import Rows, in_order
from headrace.protocol import commands
from headrace.protocol.replies import Done

MAX_MARKS = 1024


def mark(state: State, command: commands.Mark) -> Done:
    if len(state.past.marks) >= MAX_MARKS and command.name not in state.past.marks:
        raise InvalidArgument(f"there are {MAX_MARKS} marks already, which is the limit; unmark some")
    state.recorded.append(fact := facts.Marked(command.name))
    apply(state, fact)
    return Done()


def unmark(state: State, command: commands.Unmark) -> Done:
    _find(state, command.name)
    state.record(facts.Unmarked(command.name))
    return Done()


def rewind(state: State, command: commands.Rewind) -> Done:
    name, tasks = command.name, None if command.tasks is None else list(dict.fromkeys(command.tasks))
    image = loading.decode(_find(state, name).image())
    state.free_all()
    if tasks is not None:
        _check_tasks(state, image, tasks)
    if _has_lost_bytes(state, image) if tasks is None else Undo(state, name, tasks).needs_lost_bytes():
        raise StaleHandle(f"cannot rewind to `{name}`: some of the rows that it needs were lost with their store")
    state.recorded.append(fact := facts.Rewound(name, tasks, state.now))
    _rewind(state, fact, image)
    for partition in state.partitions.values() if tasks else ():
        dropping.free_finished(partition, in_order(partition.rows))
    return Done()


def apply(state: State, fact: facts.Marked | facts.Rewound) -> None:
    """These two facts need more than `State.apply` can reach."""
    if isinstance(fact, facts.Rewound):
        state.free_all()
        return _rewind(state, fact, loading.decode(state.past.marks[fact.name].image()))
    if fact.name in state.past.marks:
        state.unmark(fact.name)
    saving = Saving(state, 0, "image")
    tasks = [(each, each.tasks[name]) for each in state.partitions.values() for name in sorted(each.tasks)]
    in_flight = [batch for partition, task in tasks for batch in _in_flight(partition, task) if batch.rows]
    return state.past.add_mark(fact.name, Mark(saving.pieces, in_flight, encoding=iter(saving)))


def _find(state: State, name: str) -> Mark:
    marks = state.past.marks
    if name not in marks:
        latest = ", ".join(f"`{each}`" for each in list(marks)[-3:])
        raise NotFound(f"there is no mark `{name}`{near(name, marks) or (f'; the latest: {latest}' if marks else '')}")
    return marks[name]


def _check_tasks(state: State, image: Snapshot, tasks: list[str]) -> None:
    if not tasks:
        raise InvalidArgument("tasks must name one or more tasks; leave it out to rewind everything")
    known = {name for partition in state.partitions.values() for name in partition.tasks}
    known.update(task.name for partition in image.partitions for task in partition.tasks)
    known.update(entry.task for entry in state.past.log if isinstance(entry, (Had, Progressed)) and entry.task)
    known.update(name for archive in state.past.archives.values() for name in archive.settings.tasks or ())
    for name in tasks:
        if name not in known:
            raise NotFound(f"no partition has had a task `{name}`{near(name, known)}")


def _has_lost_bytes(state: State, image: Snapshot) -> bool:
    blobs = {chunk.blob for each in image.partitions for field in each.fields for chunk in field.chunks}
    return any(blob == LOST_BLOB or state.blobs.by_id[blob].is_lost for blob in blobs - {0})


def _in_flight(partition: Partition, task: Task) -> list[Had]:
    def batch(shards: list[Rows], version: int) -> Had:
        rows = [row for shard in shards for row in shard]
        return Had(partition.name, rows, task.name, list(map(len, shards)), version, None, True, False)

    own = [batch([each.owned(each.terms.rows)], each.version) for each in task.leases.values() if each.shard is None]
    reserved = [each.shards for series in task.series.values() for each in series.batches.values()]
    return own + [batch([task.held_by(s, s.plan.rows) for s in shards], shards[0].version) for shards in reserved]


def _rewind(state: State, fact: facts.Rewound, image: Snapshot) -> None:
    past, own = state.past, state.past.marks[fact.name]
    if fact.tasks is None:
        _rewind_all(state, fact.name, image, own.shift)
    else:
        Undo(state, fact.name, fact.tasks).carry_out(image, fact.when)
    # So that a later rewind, to this mark or to an older one, has each of these batches only once.
    returned = [each for each in own.in_flight if fact.tasks is None or each.task in fact.tasks]
    past.log.extend(Progressed(each.partition, each.rows, each.task, "returned") for each in returned)
    past.tidy()


def _rewind_all(state: State, name: str, image: Snapshot, shift: int) -> None:
    past = state.past
    with loading.replacing_partitions(state) as old:
        for table in old:
            if (archive := past.archives.get(table.name)) and (pinned := table.removed & archive.rows):
                for field in table.fields.values():
                    archive.field(field.name).copy_from(field, in_order(pinned))
        for entry in past.cut_after(name):
            if isinstance(entry, Departed):
                past.archives[entry.partition].remove(entry.rows, None)
        reader = Reader(state.next_row, state.blobs.by_id, shift)
        for cells in past.cell_maps():
            reader.reuse(cells)
        restore_partitions(state, image, reader)
        recount(state)
