"""Builds state from a snapshot."""

from __future__ import annotations

from msgspec.structs import replace

from headrace.ledger.recovery import snapshot as saved
from headrace.ledger.recovery.counting import recount
from headrace.ledger.recovery.encoding import with_chunks
from headrace.ledger.recovery.reading import Reader
from headrace.ledger.state import Session, State
from headrace.ledger.table.archive import Archive, Fate
from headrace.ledger.table.blobs import Blob
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.entries import CellsChanged
from headrace.ledger.table.facts import ShardPlan
from headrace.ledger.table.past import Mark
from headrace.ledger.table.records import BatchSeries, GlobalBatch, Group, RankShard, Task, VersionCounter
from headrace.ledger.table.rows import RowSet, compact
from headrace.protocol.cells import Write


def restore(state: State, snapshot: saved.Snapshot, packs: list[Write] | None = None, shift: int = 0) -> None:
    """Fills a state that has no partitions. `packs` says where a checkpoint's bytes now lie; `shift` renumbers rows."""
    state.next_row = max(state.next_row, snapshot.next_row + shift)
    state.next_serial = max(state.next_serial, snapshot.next_serial)
    state.loaded_at = snapshot.loaded_at
    for store in snapshot.stores:
        state.blobs.stores[store.id] = replace(store, stored_bytes=0, kept_bytes=0)
    for session in snapshot.sessions:
        state.sessions[session.id] = Session(session.id, session.worker, last=session.last)
    writes = dict(enumerate(packs, 1)) if packs else {n: Write([], size, n, homes) for n, homes, size in snapshot.blobs}
    blobs = {number: state.blobs.add(write) for number, write in writes.items()}
    reader = Reader(state.next_row, blobs, shift)
    restore_partitions(state, snapshot, reader)
    if snapshot.past is not None:
        _restore_past(state, snapshot.past, reader, blobs if packs else None)
    recount(state)


def restore_partitions(state: State, snapshot: saved.Snapshot, reader: Reader) -> None:
    """A recount must follow."""
    state.counters = {name: VersionCounter(value) for name, value in snapshot.counters.items()}
    state.counter_changes += 1
    for builder in [_Builder(state, each, reader) for each in snapshot.partitions]:
        builder.build()


def _restore_past(state: State, source: saved.SavedPast, reader: Reader, packs: dict[int, Blob] | None) -> None:
    def moved(_: str, chunk: saved.SavedChunk) -> saved.SavedChunk:
        return replace(chunk, blob=packs[chunk.blob].id) if packs and chunk.blob > 0 else chunk

    past = state.past
    past.archives = {each.name: _archive(each, reader) for each in source.archives}
    past.history.extend(map(reader.entry, source.history))
    for entry in map(reader.entry, source.log):
        if isinstance(entry, CellsChanged) and entry.before is not None:
            overwritten = source.overwritten[entry.before]
            entry.before = reader.cells(CellMap(overwritten.name), overwritten)
        past.log.append(entry)
    for mark in source.marks:
        image = with_chunks(mark.image, moved) if packs else mark.image
        past.marks[mark.name] = Mark([image], list(map(reader.entry, mark.in_flight)), mark.shift + reader.shift)


def _archive(source: saved.SavedArchive, reader: Reader) -> Archive:
    archive = Archive()
    archive.settings, archive.sealed = source.settings, source.sealed
    reader.columns(archive, source)
    for field in source.fields:
        reader.cells(archive.field(field.name), field)
    for start, stop, when, how, reason, wasted in source.fates:
        archive.fates.set(reader.run(start, stop), Fate(when, how, reason, wasted))
    for start, stop, number, name in source.members:
        archive.groups.set(reader.run(start, stop), Group(number + reader.shift, name))
    for task, start, stop in source.done:
        archive.done.setdefault(task, RowSet()).update(reader.run(start, stop))
    for task, row, count in source.uses:
        archive.uses.setdefault(task, {})[row + reader.shift] = count
    return archive


class _Builder:
    def __init__(self, state: State, source: saved.SavedPartition, reader: Reader) -> None:
        self._state, self._source, self._reader = state, source, reader
        self._run, self._set, self._ids, self._shift = reader.run, reader.set, reader.ids, reader.shift
        self._table = state.configure(source.name, source.settings, source.instance)

    def build(self) -> None:
        table, source = self._table, self._source
        table.counter.value, table.peak, table.sealed = source.version, source.peak, source.sealed
        table.emitted_by, table.rows_put = set(source.emitted_by), source.rows_put
        table.dropped.update(source.dropped)
        table.dropped_groups.update(source.dropped_groups)
        table.lost.extend(source.lost)
        self._reader.columns(table, source)
        table.aside, table.removed, table.deleted = map(self._set, (source.aside, source.removed, source.deleted))
        for name, start, stop in source.replaced:
            table.replaced.setdefault(name, RowSet()).update(self._run(start, stop))
        for field in source.fields:
            self._reader.cells(table.field(field.name), field)
        for task in source.tasks:
            self._task(table.task(task.name), task)
        policies = {policy.name: policy for policy in source.policies}
        for policy in table.policies:
            if (own := policies.get(policy.name)) is not None:
                policy.by_id = {number + self._shift: value for number, value in own.by_id}
                policy.restore(own.state)
        self._groups()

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
        task.replay, task.rewound_at = list(map(self._reader.entry, source.replay)), source.rewound_at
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
