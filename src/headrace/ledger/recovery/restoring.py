"""Builds state from a snapshot."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from headrace.ledger.recovery import snapshot as saved
from headrace.ledger.state import Session, State
from headrace.ledger.table.blobs import Blob
from headrace.ledger.table.chunks import Chunk, Placement, make_chunk
from headrace.ledger.table.facts import ShardPlan
from headrace.ledger.table.fields import Field
from headrace.ledger.table.records import BatchSeries, GlobalBatch, Group, Origin, RankShard, Task, VersionCounter
from headrace.ledger.table.rows import RowSet, compact, runs
from headrace.protocol.cells import VARIES, Write
from headrace.settings import MAX_ROWS_PER_CALL


def restore(state: State, snapshot: saved.Snapshot, packs: list[Write] | None = None, shift: int = 0) -> None:
    """Fills a state that has no partitions. `packs` says where a checkpoint's bytes now lie; `shift` renumbers rows."""
    state.next_row = max(state.next_row, snapshot.next_row + shift)
    state.next_serial = max(state.next_serial, snapshot.next_serial)
    state.loaded_at = snapshot.loaded_at
    state.counters = {name: VersionCounter(value) for name, value in snapshot.counters.items()}
    state.counter_changes += 1
    for store in snapshot.stores:
        state.blobs.stores[store.id] = replace(store, stored_bytes=0)
    for session in snapshot.sessions:
        state.sessions[session.id] = Session(session.id, session.worker, last=session.last)
    writes = dict(enumerate(packs, 1)) if packs else {n: Write([], size, n, homes) for n, homes, size in snapshot.blobs}
    blobs = {number: state.blobs.add(write) for number, write in writes.items()}
    builders = [_Builder(state, each, blobs, shift) for each in snapshot.partitions]
    for builder in builders:
        builder.build()
    for blob in blobs.values():
        if not blob.chunks:  # its partition had been cleared, but not yet freed
            state.blobs.free(blob)


class _Builder:
    def __init__(self, state: State, source: saved.SavedPartition, blobs: dict[int, Blob], shift: int) -> None:
        self._state, self._source, self._blobs, self._shift = state, source, blobs, shift
        self._table = state.configure(source.name, source.settings, source.instance)

    def _run(self, start: int, stop: int) -> range:
        if not 0 <= start < stop <= min(self._state.next_row - self._shift, start + saved.MAX_RUN_ROWS):
            raise ValueError(f"there can be no run of rows from {start} to {stop}")
        return range(start + self._shift, stop + self._shift)

    def _set(self, found: Iterable[tuple[int, int]]) -> RowSet:
        rows = RowSet()
        for run in found:
            rows |= RowSet(self._run(*run))
        return rows

    def _ids(self, rows: Iterable[int]) -> list[int]:
        return [row + self._shift for row in rows]

    def build(self) -> None:
        table, source = self._table, self._source
        table.counter.value, table.sealed = source.version, source.sealed
        table.emitted_by, table.rows_put = set(source.emitted_by), source.rows_put
        table.dropped.update(source.dropped)
        table.dropped_groups.update(source.dropped_groups)
        table.lost.extend(source.lost)
        self._rows()
        for field in source.fields:
            self._field(table.field(field.name), field)
        for task in source.tasks:
            self._task(table.task(task.name), task)
        policies = {policy.name: policy for policy in source.policies}
        for policy in table.policies:
            if (own := policies.get(policy.name)) is not None:
                policy.by_id = {number + self._shift: value for number, value in own.by_id}
                policy.restore(own.state)
        self._groups()

    def _rows(self) -> None:
        table, source = self._table, self._source
        table.rows, table.aside, table.emitted = map(self._set, (source.rows, source.aside, source.emitted))
        table.removed, table.deleted = map(self._set, (source.removed, source.deleted))
        for name, start, stop in source.replaced:
            table.replaced.setdefault(name, RowSet()).update(self._run(start, stop))
        table.keys = {row + self._shift: key for row, key in source.keys}
        table.by_key = {key: row for row, key in table.keys.items() if row in table.rows}
        for start, stop, names, version in source.origins:
            table.origins.set(self._run(start, stop), Origin(names, version))
        for start, stop, stamp in source.stamps:
            table.stamps.set(self._run(start, stop), stamp)
        for start, stop, tags, first in source.tags:
            rows = self._run(start, stop)
            table.tags.set(rows, _one_each(tags, len(rows)))
            if first is None:
                table.first_tags.copy_from(table.tags, rows)
            else:
                table.first_tags.set(rows, _one_each(first, len(rows)))

    def _field(self, field: Field, source: saved.SavedField) -> None:
        for form in source.families:
            field.forms.cover(form)
        chunks = list(map(self._chunk, source.chunks))
        sharers = [array("i", bytes(4 * chunk.count)) for chunk in chunks]
        for start, stop, number, base, repeat in source.cells:
            rows, place = self._run(start, stop), Placement(chunks[number], base + self._shift, repeat)
            if repeat < 1 or base > start or field.ready.range_cardinality(rows.start, rows.stop):
                raise ValueError(f"the cells of `{field.name}` overlap, or lie outside their chunk")
            field.cells.set(rows, place)
            field.ready.add_range(rows.start, rows.stop)
            counts = sharers[number]
            for offset in range(start - base, stop - base):
                counts[offset // repeat] += 1
            if repeat > 1:
                field.shared, place.chunk.sharers = True, counts
        for row, number, position in source.tails:
            if position < 0 or sharers[number][position]:
                raise ValueError(f"a segment of `{field.name}` is used twice, or lies outside its chunk")
            field.tails[row + self._shift] = (*field.tails.get(row + self._shift, ()), (chunks[number], position))
            sharers[number][position] = 1
        field.open = self._set(source.open)
        field.ready -= field.open
        for chunk, counts in zip(chunks, sharers):
            if not any(counts):
                raise ValueError(f"a chunk of `{field.name}` belongs to no row")
            field.add_chunk(chunk)
            if max(counts) > 1:
                field.shared, chunk.sharers = True, counts
            for start, stop in runs([at for at, count in enumerate(counts) if not count] if 0 in counts else ()):
                field.release(chunk, start, stop - start)
        self._state.blobs.sweep()

    def _chunk(self, source: saved.SavedChunk) -> Chunk:
        column, count = source.column, source.count
        blob = self._blobs[source.blob] if source.blob else self._state.blobs.add(Write([]))
        sizes = [column.sizes] if isinstance(column.sizes, int) else column.sizes
        counted = len(column.dims) == count * column.form.shape.count(VARIES) and (
            sizes is not column.sizes or len(sizes) == count
        )
        if not (counted and 0 < count <= MAX_ROWS_PER_CALL) or min(column.start, *sizes, *column.dims) < 0:
            raise ValueError("a chunk has the wrong number of sizes, or a negative one")
        chunk = make_chunk(column, count, blob, source.version)
        if sum(chunk.span(0, count)) > (blob.size or chunk.start):
            raise ValueError("a chunk lies outside its blob")
        return chunk

    def _groups(self) -> None:
        groups, source = self._table.groups, self._source
        groups.forbidden, groups.closed_idle = dict(source.forbidden), source.closed_idle
        members: dict[int, list[int]] = {}
        for start, stop, number in source.members:
            members.setdefault(number, []).extend(self._run(start, stop))
        for number, name, arrived, closed in source.groups:
            group = groups.by_id[number + self._shift] = Group(number + self._shift, name, (), arrived, closed)
            groups.by_row.set(rows := sorted(members.get(number, ())), group)
            group.rows = compact([row for row in rows if row in self._table.rows])
            if name is not None or not closed:
                groups.by_name[name] = group
            for index in () if closed else [groups.unclosed] if group.rows else [groups.unclosed, groups.idle]:
                index[group.id] = group
            groups.review(group)
        for number, deadline in source.deadlines:
            groups.set_deadline(groups.by_id[number + self._shift].id, *deadline)

    def _task(self, task: Task, source: saved.SavedTask) -> None:
        task.done, task.uses = self._set(source.done), {row + self._shift: uses for row, uses in source.uses}
        task.finished, task.handed, task.max_staleness_seen = source.finished, source.handed, source.max_staleness_seen
        task.reads, task.extends, task.filter_ended = source.reads, source.extends, source.filter_ended
        for each in source.series:
            series = BatchSeries(each.size, {}, each.next_index, each.ends, set(each.sessions), each.players)
            task.series[each.name] = series
            for one in each.batches:
                batch = series.batches[one.index] = GlobalBatch(series, one.index, one.peers, one.keep, one.terms)
                batch.retired = one.retired
                batch.shards = [self._shard(task, batch, rank, shard) for rank, shard in enumerate(one.shards)]
        for lease in source.leases:
            shard, reader = None, lease.terms.reader
            if reader is not None and lease.current:
                shard = task.series[reader.series].batches[reader.index].shards[reader.rank]
            elif reader is not None:  # its global batch is over: it can be read and given back, but owns nothing
                shard = RankShard(GlobalBatch(BatchSeries(1), 0, 1, True, {}, retired=True), 0, ShardPlan([]), 0, 0)
            task.holders.set(lease.held, self._state.begin_lease(lease.terms, shard, lease.fillers))
            task.held.update(lease.held)

    def _shard(self, task: Task, batch: GlobalBatch, rank: int, source: saved.SavedShard) -> RankShard:
        plan, held = replace(source.plan, rows=self._ids(source.plan.rows)), self._ids(source.held)
        shard = RankShard(batch, rank, plan, len(held), source.version, source.masked, source.fetched_by)
        task.holders.set(held, shard)
        task.held.update(held)
        if not batch.retired:
            self._table.pins.increment(RowSet(shard.rows))
        return shard


def _one_each(tags: saved.TagList, count: int) -> saved.TagList:
    if len(tags) not in (1, count):
        raise ValueError(f"{len(tags)} sets of tags are given for {count} rows")
    return tags * (count // len(tags))
