"""Makes partitions, and reconciles their settings with those that a command states."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from headrace.errors import InvalidArgument
from headrace.ledger.policies import policies_for
from headrace.ledger.state import Partition, State
from headrace.ledger.table import facts
from headrace.protocol import commands
from headrace.protocol.options import PartitionSettings
from headrace.settings import MAX_TASKS

UNSTATED = PartitionSettings()


def settings_for(state: State, command: commands.Creating) -> PartitionSettings:
    """The settings that the partition will have once the command has run."""
    partition, stated = state.partitions.get(command.partition), command.settings or UNSTATED
    if partition is None:
        return _checked(stated)
    if (partition.rows_put and not isinstance(command, commands.Open)) or stated in (UNSTATED, partition.settings):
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
    tasks = settings.tasks
    if tasks is not None and (not tasks or len(set(tasks)) < len(tasks)):
        raise InvalidArgument(f"tasks must be one or more distinct names, not {list(tasks)}")
    for policy in policies_for(settings):
        settings = policy.check_settings(settings)
    named = [*filter(None, [settings.generator]), *(settings.emitters or ()), *(settings.uses or ())]
    if (count := len({*named, *(tasks or ())})) > MAX_TASKS:
        raise InvalidArgument(f"these settings name {count} tasks, and a partition's limit is {MAX_TASKS}")
    if tasks and (strangers := [name for name in named if name not in tasks]):
        raise InvalidArgument(f"task `{strangers[0]}` is not among the declared tasks, {', '.join(tasks)}")
    return settings


def ensure(state: State, name: str, settings: PartitionSettings) -> Partition:
    partition = state.partitions.get(name)
    if partition is None or partition.settings is not settings:
        state.record(facts.Configured(name, settings, partition.instance if partition else state.next_serial))
    return state.partitions[name]


def obtain(state: State, command: commands.Creating) -> Partition:
    return ensure(state, command.partition, settings_for(state, command))
