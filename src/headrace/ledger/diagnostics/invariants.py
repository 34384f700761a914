"""Checks the ledger's indexes against each other. For tests, for checkpoints from outside, and after an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from headrace.ledger.ready.backlog import Backlog
from headrace.ledger.ready.index import ReadyIndex
from headrace.ledger.state import Partition, State
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.chunks import Chunk
from headrace.ledger.table.entries import Departed, MarkMade
from headrace.ledger.table.fields import Field
from headrace.ledger.table.forms import Forms
from headrace.ledger.table.records import Lease, Task
from headrace.ledger.table.rows import RowSet, has_run, in_order


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _covered(column: Any) -> RowSet:
    rows = RowSet()
    for start, stop, _ in column:
        rows.add_range(start, stop)
    return rows


def validate(state: State) -> None:
    for partition in state.partitions.values():
        _rows(partition)
        _groups(partition)
        for task in partition.tasks.values():
            _task(partition, task)
        for field in partition.fields.values():
            _field(partition, field)
        for index in partition.indexes:
            _index(partition, index)
    if not state.freeing:  # else some rows are on their way out, or into an archive
        _past(state)
        _blobs(state)
    of_sessions = {serial for session in state.sessions.values() for serial in session.leases}
    of_tasks = {serial for p in state.partitions.values() for task in p.tasks.values() for serial in task.leases}
    _require(state.leases.keys() == of_sessions == of_tasks, "the indexes of leases differ")


def _cells(maps: Iterable[CellMap]) -> dict[Chunk, set[int]]:
    found: dict[Chunk, set[int]] = {}
    for _, chunk, positions in (stretch for each in maps for stretch in each.stretches()):
        found.setdefault(chunk, set()).update(positions)
    return found


def _nbytes(chunk: Chunk, positions: Iterable[int]) -> int:
    return sum(map(chunk.sizes(0, chunk.count).__getitem__, positions))


def _blobs(state: State) -> None:
    live = _cells(field for partition in state.partitions.values() for field in partition.fields.values())
    nbytes, cells, kept = Counter[int](), Counter[int](), Counter[int]()
    for chunk, positions in _cells(state.cell_maps()).items():
        nbytes[chunk.blob.id] += _nbytes(chunk, positions)
        cells[chunk.blob.id] += len(positions)
        kept[chunk.blob.id] += _nbytes(chunk, positions - live.get(chunk, set()))
    blobs, stored, stored_kept = state.blobs.by_id, Counter[int](), Counter[int]()
    _require(all(number <= 0 or number in blobs for number in cells), "some cells have no blob")
    for blob in blobs.values():
        counted = (blob.live, blob.cells, blob.kept) == (nbytes[blob.id], cells[blob.id], kept[blob.id])
        _require(counted and blob.cells, f"blob {blob.id} is miscounted")
        stored.update(dict.fromkeys(blob.homes, blob.live))
        stored_kept.update(dict.fromkeys(blob.homes, blob.kept))
    for store in state.blobs.stores.values():
        counts = stored[store.id], stored_kept[store.id]
        _require((store.stored_bytes, store.kept_bytes) == counts, f"store {store.id} is miscounted")


def _past(state: State) -> None:
    past, departed = state.past, dict[str, list[int]]()
    names = [entry.name for entry in past.log if isinstance(entry, MarkMade)]
    _require(names == list(past.marks), "marks differ from the log")
    _require(not past.log or isinstance(past.log[0], MarkMade), "the log begins before the oldest mark")
    for entry in (*past.history, *past.log):
        if isinstance(entry, Departed):
            departed.setdefault(entry.partition, []).extend(entry.rows)
    _require(departed.keys() == past.archives.keys(), "archives differ from the history")
    for name, archive in past.archives.items():
        rows, table = archive.rows, state.partitions.get(name)
        _require(sorted(departed[name]) == list(rows), f"the archive of `{name}` differs from the history")
        _require(_covered(archive.origins) == _covered(archive.fates) == rows, "a row has gone without a fate")
        _require(all(_covered(field.cells) <= rows for field in archive.fields.values()), "stray cells are kept")
        _require(table is None or not table.rows.intersect(rows), "a row is both here and in the archive")


def _rows(partition: Partition) -> None:
    pins, known = Counter[int](), partition.rows | partition.removed
    for task in partition.tasks.values():
        for lease in task.leases.values():
            pins.update([*lease.rows, *set(lease.fillers)])
        batches = [batch for series in task.series.values() for batch in series.batches.values() if not batch.retired]
        pins.update(row for batch in batches for shard in batch.shards for row in set(shard.rows))
    _require(all(partition.pins.get(row) == count for row, count in pins.items()), "some row's pins are miscounted")
    _require(partition.pins.zero_among(known) == known - RowSet(pins), "a row is pinned by nobody")
    _require(partition.removed <= RowSet(pins), "a row was removed, and nothing needs it")
    _require(not partition.rows.intersect(partition.removed), "a row is both here and removed")
    _require(partition.aside <= partition.rows and partition.deleted <= partition.removed, "a row has two states")
    _require(_covered(partition.origins) == known, "origins differ from rows")
    columns = (partition.tags.blocks, partition.first_tags.blocks, partition.stamps.by_row, partition.groups.by_row)
    others = [*map(_covered, columns), _covered(partition.keys), partition.emitted, *partition.replaced.values()]
    _require(all(rows <= known for rows in others), "something is kept about a row that has gone")
    keyed = partition.keys.keyed(in_order(partition.rows))
    _require(len(keyed) == len(partition.by_key) and dict(keyed) == partition.by_key, "keys differ from rows")


def _groups(partition: Partition) -> None:
    groups, every = partition.groups, partition.groups.by_id.values()
    members = RowSet([row for group in every for row in group.rows])
    _require(members == _covered(groups.by_row) & partition.rows, "groups differ from rows")
    _require(all(groups.of(group.rows) == [group] for group in every if group.rows), "a row is in two groups")
    _require(groups.unclosed.keys() == {group.id for group in every if not group.closed}, "unclosed is wrong")
    _require(groups.idle.keys() == {group.id for group in every if not group.rows}, "an empty group is kept")
    _require(groups.complete == sum(group.complete for group in every), "complete is miscounted")
    for policy in partition.policies:
        _require(all(n in groups.by_id or n in partition.rows for n in policy.by_id), f"{policy.name} keeps old ids")


def _task(partition: Partition, task: Task) -> None:
    _require(task.done <= partition.rows and RowSet(task.uses) <= partition.rows, f"`{task.name}` keeps old rows")
    _require(task.held <= partition.rows - partition.aside - task.done, f"`{task.name}` holds rows that are not due")
    _require(task.held == _covered(task.holders), f"`{task.name}` has rows without a holder")
    held = Counter[object]()
    for start, stop, holder in task.holders:
        held[holder] += stop - start
        _require(not isinstance(holder, Lease) or has_run(holder.rows, start, stop), "a stranger holds a row")
    for series in task.series.values():
        for batch in series.batches.values():
            _require(len(batch.shards) == series.size, f"batch {batch.index} has the wrong number of shards")
            _require(all(shard.left == held[shard] for shard in batch.shards), f"batch {batch.index} is miscounted")


def _field(partition: Partition, field: Field) -> None:
    cells = _cells([field])
    _require(all(chunk.live == len(own) for chunk, own in cells.items()), f"`{field.name}` miscounts its cells")
    nbytes = {chunk: _nbytes(chunk, own) for chunk, own in cells.items()}
    _require(field.nbytes == sum(nbytes.values()), f"`{field.name}` miscounts its bytes")
    recounted = Forms()
    for family in field.forms.families.values():
        recounted.cover(family.form)
    for chunk, count in nbytes.items():
        recounted.add(chunk.form, count)
    same = (field.forms.families, field.forms.merged()) == (recounted.families, recounted.merged())
    _require(same, f"`{field.name}` has a form that its values do not")
    rows = _covered(field.cells)
    sound = rows == field.ready | field.open and not field.ready.intersect(field.open) and RowSet(field.tails) <= rows
    _require(sound and rows <= partition.rows | partition.removed, f"`{field.name}` has stray cells")


def _index(partition: Partition, index: ReadyIndex) -> None:
    if not index.is_current:
        return
    rules = [rule for policy in partition.policies if (rule := policy.rule(index.task, index.query)) is not None]
    fresh = ReadyIndex(backlog := Backlog(partition, index.task, index.query.fields), index.query, index.take, rules)
    backlog.add(fresh)
    while not fresh.catch_up():
        pass
    for name in ("rows", "units", "held_back", "matching"):
        own, right = getattr(index, name), getattr(fresh, name)
        _require(own == right, f"an index of `{index.task.name}` has {name} {list(own)}, not {list(right)}")
    _require(index.backlog.lacking == backlog.lacking, f"a backlog of `{index.task.name}` is out of date")
    _require(index.exhausted() == fresh.exhausted(), f"an index of `{index.task.name}` is wrong about its end")
    if index.query.order.by not in ("random", "priority"):
        _require([*index.draw(None)] == [*fresh.draw(None)], f"an index of `{index.task.name}` is out of order")
