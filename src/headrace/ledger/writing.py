"""Commands that write rows: put, update, and the ways to end a lease."""

from __future__ import annotations

from msgspec.structs import replace

from headrace.errors import DuplicateKey, InvalidArgument, StaleHandle
from headrace.ledger import checks, facts, rules
from headrace.ledger.groups import groups_of
from headrace.ledger.lookup import find_lease, find_partition, find_rows, require_distinct
from headrace.ledger.partition import Partition
from headrace.ledger.partitions import ensure, settings_for
from headrace.ledger.reading import group_name
from headrace.ledger.records import DELETED, PRESENT, Lease, Row, Share, Task
from headrace.ledger.room import Room, require_unsealed
from headrace.ledger.state import State
from headrace.protocol import commands
from headrace.protocol.commands import NewRows
from headrace.protocol.replies import Done, NoRoom, Opened


def put(room: Room, command: commands.Put) -> Done | NoRoom | Opened:
    state, new = room.state, command.rows
    settings, partition = settings_for(state, command), state.partitions.get(command.partition)
    count = new.count * new.repeat
    if partition is not None:
        require_unsealed(partition)
    checks.check_rows(partition, settings, new)
    checks.check_write(state, partition, command.write, new.count, command.any_dtype)
    if new.repeat == 1 and checks.lacks_judged_tag(settings, command.write, new.tags):
        return Opened(settings)
    if room.holds_back(partition, count, new.groups, new.repeat):
        return NoRoom(count)
    partition, first = ensure(state, command.partition, settings), state.next_row
    if count:
        _add(partition, facts.Added(partition.name, first, new, command.write))
    if command.seal:
        rules.seal(partition)
    return Done(count, first)


def _add(partition: Partition, fact: facts.Added) -> None:
    rules.admit(partition, fact)
    if partition.settings.drop_uniform is not None or fact.finished_by:
        rows = rules.added_by(partition, fact)
        rules.filter_uniform(partition, rows)
        rules.free_finished(partition, rows)
    rules.evict(partition)


def update(room: Room, command: commands.Update) -> Done | NoRoom | Opened:
    state, refs, write = room.state, command.rows, command.write
    settings, partition = settings_for(state, command), state.partitions.get(command.partition)
    known = partition.keys if partition else {}
    fresh = [ref for ref in refs if isinstance(ref, str) and ref not in known] if command.create else []
    if len(new_keys := set(fresh)) < len(fresh):
        raise DuplicateKey(f"key {next(key for key in fresh if fresh.count(key) > 1)!r} is given twice")
    existing = [ref for ref in refs if ref not in new_keys] if fresh else refs
    overwritten = find_rows(find_partition(state, command.partition, existing), existing) if existing else []
    require_distinct(overwritten)
    checks.check_tags(command.tags, len(refs))
    checks.check_write(state, partition, write, len(refs), command.any_dtype, overwritten)
    if checks.lacks_judged_tag(settings, write, command.tags):
        return Opened(settings)
    if fresh:
        if partition is not None:
            require_unsealed(partition)
        if room.holds_back(partition, len(fresh), None, 1):
            return NoRoom(len(fresh))
        partition = ensure(state, command.partition, settings)
        if not existing:
            new = NewRows(len(fresh), keys=fresh, tags=command.tags, version=command.version)
            _add(partition, facts.Added(partition.name, state.next_row, new, write))
            return Done(len(fresh))
        rules.admit(partition, facts.Added(partition.name, state.next_row, NewRows(len(fresh), keys=fresh), None))
    if partition is not None and refs:
        # A new row is missing here if it came late for a failed group.
        rows = [partition.keys.get(ref) if isinstance(ref, str) else partition.rows[ref] for ref in refs]
        _store(partition, rows, command, command.version, replace_tags=command.replace_tags)
        rules.filter_uniform(partition, [row for row in rows if row is not None])
        rules.evict(partition)
    return Done(len(fresh))


def _store(
    partition: Partition,
    rows: list[Row | None],
    command: commands.Update | commands.Commit,
    version: int | None,
    append: bool = False,
    replace_tags: bool = False,
) -> None:
    """Records the command's values and tags for those of its rows that are not None."""
    present = [row.id for row in rows if row is not None]
    if command.write is not None and command.write.columns and present:
        ids = present if len(present) == len(rows) else [row.id if row else -1 - i for i, row in enumerate(rows)]
        partition.state.record(facts.Wrote(partition.name, ids, command.write, version, append))
    if command.tags is not None and present:
        tags = [each for row, each in zip(rows, command.tags) if row is not None]
        partition.state.record(facts.Tagged(partition.name, present, tags, replace_tags))


def commit(state: State, command: commands.Commit) -> Done | Opened:
    current = state.partitions.get(command.partition)
    if command.implicit and (current is None or current.instance != command.instance):
        return Done()  # the loop cleared its own partition
    lease, named = find_lease(state, command.lease, command.rows)
    partition, task = lease.partition, lease.task
    given = [row for row in named if row is not None]
    owned = [row if row is not None and lease.owns(row) else None for row in named]
    skipped = [row.id for row, mine in zip(named, owned) if row is not None and mine is None]
    if command.implicit and lease.share is not None and lease.share.deal.peers > 1:
        owned = _left_by_peers(lease, lease.share, owned)
    done = [row for row, flag in zip(owned, command.done or owned) if row is not None and flag]
    _check_commit(lease, command, given, owned, done)
    if checks.lacks_judged_tag(partition.settings, command.write, command.tags) or (
        command.emit is not None and checks.lacks_judged_tag(partition.settings, command.emit_write, command.emit.tags)
    ):
        return Opened(partition.settings)

    version = lease.version if command.version is None else command.version
    _store(partition, owned, command, version, append=command.done is not None)
    _close_cells(lease, done, extends=task.extends or command.done is not None)
    first, emitted = state.next_row, 0
    if command.emit is not None and (parents := [row for row in owned if row is not None]):
        _emit(lease, command, replace(command.emit, version=version), parents, done)
        emitted = state.next_row - first
        _drop_fruitless(lease, command, command.emit, given, first)
    if done := [row for row in done if lease.owns(row)]:
        state.record(facts.Finished(partition.name, task.name, rules.ids(done)))
    state.record(facts.Unleased(command.lease, rules.ids(given), "committed" if command.done is None else "extended"))
    if command.tags is not None:
        rules.filter_uniform(partition, [row for row in owned if row is not None and row.state == PRESENT])
    rules.free_finished(partition, done)
    return Done(emitted, first, skipped)


def _left_by_peers(lease: Lease, share: Share, rows: list[Row | None]) -> list[Row | None]:
    """A peer that merely moves on must not finish the rows under the peer that is to commit them."""
    if len(share.had) < share.deal.peers:
        return [None] * len(rows)
    others = [each for each in lease.task.leases.values() if each.share is share and each is not lease]
    return [None if row is None or any(row.id in each.rows for each in others) else row for row in rows]


def _check_commit(
    lease: Lease, command: commands.Commit, given: list[Row], owned: list[Row | None], done: list[Row]
) -> None:
    partition, count = lease.partition, len(command.rows)
    if given and not command.implicit and lease.share is None and all(row.state == DELETED for row in given):
        raise StaleHandle(f"{given[0].label} was deleted from `{partition.name}`, and so was the rest of this batch")
    checks.check_tags(command.tags, count)
    checks.check_write(
        partition.state, partition, command.write, count, overwritten=owned if command.done is None else ()
    )
    if command.done is not None and len(command.done) != count:
        raise InvalidArgument(f"done has {len(command.done)} entries for {count} rows")
    if command.done is not None and command.write is not None:
        checks.check_append(partition, command.write)
        judged = partition.settings.drop_uniform
        if any(column.name == judged for column in command.write.columns):
            raise InvalidArgument(
                f"drop_uniform cannot judge `{judged}` in pieces: commit it whole, or give it as a tag"
            )
    if command.emit is not None:
        size = partition.settings.group_size
        own_groups = size is not None and command.emit.count % size == 0  # in order, as a put's would be
        if (
            command.emit.count
            and command.emit.groups is None
            and not own_groups
            and len(groups := groups_of(given)) > 1
        ):
            raise InvalidArgument(
                f"this batch has rows of {len(groups)} groups, so emit must say which one each new row joins: "
                "pass Rows(groups=...) with entries of batch.groups, or commit one group at a time"
            )
        checks.check_rows(partition, partition.settings, command.emit, emitted=True)
        checks.check_write(partition.state, partition, command.emit_write, command.emit.count)
        if command.write and command.emit_write:
            checks.check_agree(command.write, command.emit_write)
    if lease.terms.writes and done:
        written = {column.name for write in (command.write, command.emit_write) if write for column in write.columns}
        for name in lease.terms.writes:
            field = partition.field(name)
            if name not in written and not all(row.id in field.open for row in done):
                raise InvalidArgument(
                    f"`{lease.task.name}` declared that it writes `{name}`, but finishes {done[0].label} without it"
                )


def _close_cells(lease: Lease, rows: list[Row], extends: bool) -> None:
    fields, declared = lease.partition.written.values(), lease.terms.partial + lease.terms.writes
    names = [f.name for f in fields if f.open and (extends or f.name in declared)]
    if names and rows:
        lease.partition.state.record(facts.CellsClosed(lease.partition.name, rules.ids(rows), names))


def _emit(lease: Lease, command: commands.Commit, new: NewRows, parents: list[Row], done: list[Row]) -> None:
    partition, task = lease.partition, lease.task
    groups = groups_of(parents)
    group = groups[0].id if new.groups is None and len(groups) == 1 and all(row.group for row in parents) else None
    emitted = [column.name for column in command.emit_write.columns] if command.emit_write else []
    if done:
        wrote = command.write is not None and command.write.columns
        partition.state.record(facts.Succeeded(partition.name, rules.ids(done), emitted if wrote else None))
    if not new.count:
        return  # the parents are passed over all the same, or the next stage would wait for them for ever
    finished_by = [] if command.emit_again else [*_behind(partition, task, parents, emitted), task.name]
    first = partition.state.next_row
    _add(partition, facts.Added(partition.name, first, new, command.emit_write, task.name, finished_by, group))


def _behind(partition: Partition, emitter: Task, parents: list[Row], emitted: list[str]) -> list[str]:
    """The stages that new rows have no need to pass. A later one gets them even if it has had their parents."""
    earlier, new_fields = partition.earlier(emitter), partition.bits(emitted)
    prompt_fields = 0 if parents[0].origin.emitted else parents[0].origin.fields

    def reads_prompts(task: Task) -> bool:
        needs = [view.need for view in task.views.values()]
        return bool(needs) and all(need & prompt_fields and not need & new_fields for need in needs)

    through = (t for t in partition.tasks.values() if t is not emitter and all(row.done & t.bit for row in parents))
    return [task.name for task in through if task.name in earlier or reads_prompts(task)]


def _drop_fruitless(lease: Lease, command: commands.Commit, new: NewRows, given: list[Row], first: int) -> None:
    """After an emit: new rows whose group was dropped meanwhile, and a generator's prompts that yielded nothing."""
    partition, names = lease.partition, new.groups or []
    gone = {group_name(row) for row in given if row.group is not None and row.group.id not in partition.groups.by_id}
    late = [partition.rows.get(first + position) for position, name in enumerate(names) if name in gone]
    rules.drop(partition, [row for row in late if row is not None], "orphaned")
    if lease.task is partition.generator and command.write is None and command.done is None:
        fruitful = set(names)
        if (fruitful or not new.count) and fruitful <= set(map(group_name, given)):
            # Their credit must come back, or the gate would stay closed with nothing to train on.
            barren = [row for row in given if lease.owns(row) and group_name(row) not in fruitful]
            rules.drop(partition, barren, "empty", whole_groups=False)


def release(state: State, command: commands.Release) -> Done:
    lease = state.leases.get(command.lease)
    if lease is None:
        return Done()  # the rows are back already
    rows = [lease.rows[row] for row in dict.fromkeys(command.rows) if row in lease.rows]
    rules.give_back(lease, rows, "failed" if command.failed else "released")
    return Done(len(rows))


def drop(state: State, command: commands.Drop) -> Done:
    lease, named = find_lease(state, command.lease, command.rows)
    rows = [row for row in named if row is not None]
    count = rules.drop(lease.partition, [row for row in rows if lease.owns(row)], command.reason, command.whole_group)
    state.record(facts.Unleased(command.lease, rules.ids(rows), "dropped"))
    if not command.whole_group:  # what is left of a group may now have all its values
        rules.filter_uniform(lease.partition, rows)
    return Done(count)
