"""What follows by itself from a change: freeing, filtering, evicting, setting aside and closing."""

from __future__ import annotations

from itertools import islice

from headrace.ledger import facts
from headrace.ledger.groups import groups_of, with_groups
from headrace.ledger.partition import Partition
from headrace.ledger.records import PRESENT, SET_ASIDE, Group, Lease, Row, Task
from headrace.protocol.tags import visible


def ids(rows: list[Row]) -> list[int]:
    return [row.id for row in rows]


def drop(partition: Partition, rows: list[Row], reason: str, whole_groups: bool = True) -> int:
    """Returns how many rows went."""
    groups = [group.id for group in groups_of(rows)] if whole_groups else []
    rows = with_groups(rows) if whole_groups else rows
    if rows:
        partition.state.record(facts.Removed(partition.name, ids(rows), reason, groups))
    return len(rows)


def drop_groups(partition: Partition, groups: list[Group], reason: str) -> None:
    if groups:
        rows = [row.id for group in groups for row in group.rows]
        partition.state.record(facts.Removed(partition.name, rows, reason, [group.id for group in groups]))


def free_finished(partition: Partition, rows: list[Row]) -> None:
    wanted = partition.all_done
    if wanted and (finished := [row.id for row in rows if row.done & wanted == wanted and row.state == PRESENT]):
        partition.state.record(facts.Removed(partition.name, finished))


def filter_uniform(partition: Partition, rows: list[Row]) -> None:
    """Drops groups that have nothing to teach, as in DAPO."""
    tag = partition.settings.drop_uniform
    if tag is not None:
        drop_groups(partition, [group for group in groups_of(rows) if _is_uniform(group, tag)], "uniform")


def _is_uniform(group: Group, tag: str) -> bool:
    values = []
    for row in group.rows if group.closed else ():
        if tag in row.tags:
            values.append(visible(row.tags[tag]))
        elif not row.heirs:
            return False
        if len(values) > 1 and values[-1] != values[0]:
            return False
    return len(values) > 1


def evict(partition: Partition) -> None:
    limit = partition.settings.keep_rows
    if limit is not None and len(partition.rows) > limit:
        oldest = with_groups(list(islice(partition.rows.values(), len(partition.rows) - limit)))
        for group in groups_of(oldest):
            if not group.closed:
                drop_groups(partition, [group], "evicted")
        # An evicted row was used, not wasted, so it returns no credit to a gate.
        partition.state.record(facts.Evicted(partition.name, [row.id for row in oldest if row.id in partition.rows]))


def close_groups(partition: Partition, groups: list[Group], forget: list[int | str] | None = None) -> None:
    partition.state.record(facts.GroupsClosed(partition.name, [group.id for group in groups], forget or []))
    filter_uniform(partition, [row for group in groups for row in group.rows])


def seal(partition: Partition) -> None:
    """Groups that puts were filling are now as whole as they will be."""
    partition.state.record(facts.Sealed(partition.name))
    if groups := [g for g in partition.groups.unclosed.values() if not all(row.origin.emitted for row in g.rows)]:
        close_groups(partition, groups)


def close_after_seal(partition: Partition) -> None:
    """And so are the others, once no emit can add to them."""
    if partition.sealed and partition.groups.unclosed:
        emitters = {*partition.emitted_by, *(partition.settings.emitters or ())}
        if not any(partition.unfinished(partition.task(name)) for name in emitters):
            close_groups(partition, list(partition.groups.unclosed.values()))


def close_step(partition: Partition, task: Task) -> None:
    """A stage is leaving this step, and would miss any group that replaced a dropped one."""
    if partition.groups.closer() is None:
        partition.state.record(facts.StepClosed(partition.name, task.name))


def end_filter(partition: Partition, task: Task) -> None:
    if task.bit & partition.all_done & ~partition.filter_ended:
        partition.state.record(facts.FilterEnded(partition.name, task.name))


def give_back(lease: Lease, rows: list[Row], how: str) -> None:
    partition = lease.partition
    partition.state.record(facts.Unleased(lease.terms.lease, ids(rows), how))
    limit = partition.settings.max_tries
    if limit is not None and how in facts.BLAMED:
        culprits = [row for row in rows if row.tries >= limit and row.state == PRESENT]
        if culprits:
            partition.state.record(facts.SetAside(partition.name, ids(with_groups(culprits))))


def admit(partition: Partition, fact: facts.Added) -> None:
    """Adds rows. Those that join a group which is set aside could never complete it, so they are set aside too."""
    partition.state.record(fact)
    if partition.aside:
        new = added_by(partition, fact)
        if late := [row.id for row in new if row.group is not None and row.group.rows[0].state == SET_ASIDE]:
            partition.state.record(facts.SetAside(partition.name, late))


def added_by(partition: Partition, fact: facts.Added) -> list[Row]:
    """The rows of the latest addition, less those that came late for a failed group."""
    return [row for row in map(partition.rows.get, range(fact.first, partition.state.next_row)) if row is not None]


def revoke(lease: Lease, how: str) -> None:
    give_back(lease, list(lease.rows.values()), how)


def retire_stale(partition: Partition, rows: list[Row], oldest_allowed: int, regenerate: bool) -> None:
    units = [[row] for row in rows if row.group is None] + [group.rows for group in groups_of(rows)]
    again = [row for unit in units if regenerate and _can_regenerate(partition, unit, oldest_allowed) for row in unit]
    if emitted := [row.id for row in again if row.origin.emitted]:
        partition.state.record(facts.Removed(partition.name, emitted))
    if again:
        partition.state.record(facts.Regenerated(partition.name, [row.id for row in again if not row.origin.emitted]))
    spared = set(again)
    drop(partition, [row for row in rows if row not in spared], "stale")


def _can_regenerate(partition: Partition, rows: list[Row], oldest_allowed: int) -> bool:
    """Whether what was put is still there and young enough, so that another try could be used."""
    prompts = [row for row in rows if not row.origin.emitted]
    versions = [row.origin.version for row in prompts] + [
        chunk.version
        for row in prompts
        for field in partition.written.values()
        if row.origin.fields & field.bit
        for chunk, _ in field.segments(row.id)
    ]
    return bool(prompts) and all(version is None or version >= oldest_allowed for version in versions)
