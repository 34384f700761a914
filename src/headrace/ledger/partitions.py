"""Commands on a partition as a whole, and on its groups."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from headrace.errors import InvalidArgument, NotFound
from headrace.ledger import facts, rules
from headrace.ledger.lookup import find_partition, find_rows, find_task, require_field_room
from headrace.ledger.partition import Partition
from headrace.ledger.state import State
from headrace.protocol import commands
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Done, Opened

UNSTATED = PartitionSettings()


def settings_for(state: State, command: commands.Creating) -> PartitionSettings:
    """The settings that the partition will have once the command has run."""
    partition, stated = state.partitions.get(command.partition), command.settings or UNSTATED
    if partition is None:
        return _checked(stated)
    if stated in (UNSTATED, partition.settings) or (partition.rows_put and not isinstance(command, commands.Open)):
        return partition.settings
    # Until the first row, a process that knows the settings may come after one that only knew the name.
    additions = {}
    for name, value in asdict(stated).items():
        existing = getattr(partition.settings, name)
        same = set(value) == set(existing) if isinstance(value, tuple) and existing else value == existing
        if value is None or same:
            continue
        if existing is not None or partition.rows_put:
            raise InvalidArgument(f"`{partition.name}` exists with {name}={existing!r}, which contradicts {value!r}")
        additions[name] = value
    return _checked(replace(partition.settings, **additions))


def _checked(settings: PartitionSettings) -> PartitionSettings:
    tasks, ratio = settings.tasks, settings.ratio
    if tasks is not None and (not tasks or len(set(tasks)) < len(tasks)):
        raise InvalidArgument(f"tasks must be one or more distinct names, not {list(tasks)}")
    if settings.generator is None and (settings.gate or settings.quota):
        if not tasks:
            raise InvalidArgument(
                "a gate or a quota needs generator=, the task that generates, or tasks= with it first"
            )
        settings = replace(settings, generator=tasks[0])
    named = [settings.generator, ratio.task if ratio else None, *(settings.emitters or ()), *(settings.uses or ())]
    for name in named:
        if tasks and name is not None and name not in tasks:
            raise InvalidArgument(f"task `{name}` is not among the declared tasks, {', '.join(tasks)}")
    if ratio and ratio.slack < max(1.0, ratio.samples_per_insert):
        raise InvalidArgument("a ratio's slack must be at least 1 and samples_per_insert, or both sides could block")
    if ratio and ((settings.uses or {}).get(ratio.task, 1) or float("inf")) < ratio.samples_per_insert:
        raise InvalidArgument(f"a ratio of {ratio.samples_per_insert} needs uses= to allow `{ratio.task}` as many")
    return settings


def ensure(state: State, name: str, settings: PartitionSettings) -> Partition:
    partition = state.partitions.get(name)
    if partition is None or partition.settings is not settings:
        state.record(facts.Configured(name, settings, partition.instance if partition else state.next_serial))
    return state.partitions[name]


def obtain(state: State, command: commands.Creating) -> Partition:
    return ensure(state, command.partition, settings_for(state, command))


def open_partition(state: State, command: commands.Open) -> Opened:
    return Opened(obtain(state, command).settings)


def seal(state: State, command: commands.Seal) -> Done:
    rules.seal(obtain(state, command))
    return Done()


def clear(state: State, command: commands.Clear) -> Done:
    partition = state.partitions.get(command.partition)
    if partition is None:
        return Done()
    count = len(partition.rows)
    state.record(facts.Cleared(partition.name))
    return Done(count)


def advance(state: State, command: commands.Advance) -> Done:
    partition = obtain(state, command)
    version = partition.version + 1 if command.to is None else command.to
    if version > partition.version:
        state.record(facts.Advanced(partition.name, version))
    return Done(partition.version)


def delete(state: State, command: commands.Delete) -> Done:
    if not command.rows or (command.missing_ok and command.partition not in state.partitions):
        return Done()
    partition = find_partition(state, command.partition, command.rows)
    rows = list(dict.fromkeys(find_rows(partition, command.rows, command.missing_ok)))
    if rows:
        state.record(facts.Removed(partition.name, rules.ids(rows)))
    return Done(len(rows))


def erase(state: State, command: commands.Erase) -> Done:
    partition = find_partition(state, command.partition, command.rows)
    rows = list(dict.fromkeys(find_rows(partition, command.rows)))
    require_field_room(partition, command.fields)
    state.record(facts.Erased(partition.name, rules.ids(rows), list(command.fields)))
    return Done(len(rows))


def reset(state: State, command: commands.Reset) -> Done:
    if command.partition not in state.partitions and not command.rows:
        return Done()
    partition = find_partition(state, command.partition, command.rows or ())
    if command.task is not None:
        find_task(partition, command.task)
    rows = None if command.rows is None else rules.ids(list(dict.fromkeys(find_rows(partition, command.rows))))
    state.record(facts.Unfinished(partition.name, command.task, rows))
    return Done()


def close_groups(state: State, command: commands.CloseGroups) -> Done:
    partition = find_partition(state, command.partition)
    names, groups = list(dict.fromkeys(command.groups)), partition.groups
    for name in names:
        if groups.find(name) is None and name not in groups.forbidden:
            raise NotFound(f"there is no group {name!r} in `{partition.name}`")
    present = [group for group in map(groups.find, names) if group is not None]
    rules.close_groups(partition, present, [name for name in names if name in groups.forbidden])
    return Done(len(present))


def fail_groups(state: State, command: commands.FailGroups) -> Done:
    partition = find_partition(state, command.partition) if command.after else obtain(state, command)
    names, groups = list(dict.fromkeys(command.groups)), partition.groups
    present = [group for group in map(groups.find, names) if group is not None]
    unseen = [name for name in names if groups.find(name) is None and name not in groups.forbidden]
    if command.after:
        if unseen:
            raise NotFound(f"there is no group {unseen[0]!r} in `{partition.name}`")
        incomplete = [group.id for group in present if not group.complete]
        state.record(facts.DeadlineSet(partition.name, incomplete, command.after, command.reason))
        return Done()
    count = sum(len(group.rows) for group in present)
    rules.drop_groups(partition, present, command.reason)
    if unseen:
        state.record(facts.GroupsForbidden(partition.name, unseen, command.reason))
    return Done(count)
