"""Writes the state down: as a snapshot of everything, a checkpoint, or a mark's image.

The state is copied at once, which is quick: the copies share all that never changes. The long lists of a `Snapshot`
are then iterators over those copies, so they can be written out while the ledger goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from msgspec.structs import replace

from headrace.ledger.recovery import snapshot as saved
from headrace.ledger.recovery.encoding import encode_in_slices, with_chunks
from headrace.ledger.recovery.packing import Packer
from headrace.ledger.state import Partition, State
from headrace.ledger.table import keys
from headrace.ledger.table.archive import Archive
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.chunks import Chunk
from headrace.ledger.table.columns import RowColumns
from headrace.ledger.table.entries import CellsChanged
from headrace.ledger.table.past import Mark
from headrace.ledger.table.records import BatchSeries, Lease, Task
from headrace.ledger.table.rows import Rows, RowSet, RunMap, in_order, pop_slice, runs
from headrace.ledger.table.tags import TagBlock, encoded_list
from headrace.protocol.cells import Column
from headrace.settings import FORMAT

# A checkpoint has what outlives workers and stores. An image has that too, but not the past, and leaves the bytes be.
Kind = Literal["snapshot", "checkpoint", "image"]


class Saving:
    """Iterate over it to the end. Then `pieces` are the encoded snapshot, and `packs` say where its bytes are."""

    def __init__(self, state: State, service: int, kind: Kind) -> None:
        with_past = kind != "image" and bool(state.past.archives or state.past.log)
        if with_past:
            state.settle_past()
        self.pieces: list[bytes | bytearray] = []
        self.blobs = {} if kind == "image" else state.blobs.by_id.copy()
        self._kind, self._with_workers = kind, kind == "snapshot"
        self._packer = Packer([store.capacity_bytes for store in state.blobs.stores.values()], with_past)
        self.packs = self._packer.packs
        self._preparations: list[Iterator[None]] = []
        blobs: Any
        if kind == "checkpoint":
            blobs = ((number, [], size) for number, size in enumerate(self._packer.sizes, 1))
        else:
            homes = list(map(attrgetter("homes"), self.blobs.values()))
            blobs = ((blob.id, own, blob.size) for blob, own in zip(self.blobs.values(), homes))
        sessions = state.sessions.values() if self._with_workers else ()
        snapshot = saved.Snapshot(
            service=service,
            next_row=state.next_row,
            format=FORMAT,
            next_serial=state.next_serial,
            loaded_at=state.loaded_at if self._with_workers else 0,
            counters={name: counter.value for name, counter in state.counters.items()},
            history_bytes=state.past.history_bytes,
            partitions=_later(list(map(self._partition, state.partitions.values()))),
            past=self._past(state) if with_past else None,
            blobs=blobs,
            sessions=_later([saved.SavedSession(each.id, each.worker, dict(each.last)) for each in sessions]),
            stores=list(map(replace, state.blobs.stores.values())) if self._with_workers else [],
        )
        self._slices = chain(*self._preparations, encode_in_slices(snapshot, self.pieces))

    def __iter__(self) -> Iterator[None]:
        return self._slices

    def finish(self) -> bytes:
        """All at once."""
        for _ in self:
            pass
        return b"".join(self.pieces)

    def _partition(self, partition: Partition) -> saved.SavedPartition:
        groups = partition.groups
        left_out = RowSet() if self._with_workers else partition.removed.copy()
        gone = in_order(left_out)
        arrived = {group: group.arrived for group in groups.unclosed.values()}
        replaced = [(name, rows - left_out) for name, rows in partition.replaced.items()]
        fields = [field.copy() for field in partition.fields.values()]
        for field in fields:
            field.forget(gone)
        # A lease on dropped rows still needs their groups. These go first, since a later group may have the same name.
        emptied = [group for group in groups.of(in_order(partition.removed - left_out)) if group.gone]
        return saved.SavedPartition(
            name=partition.name,
            instance=partition.instance,
            settings=partition.settings,
            version=partition.version,
            peak=partition.peak,
            sealed=partition.sealed,
            **_columns(partition, gone),
            **{name: _runs(getattr(partition, name) - left_out) for name in ("aside", "removed", "deleted")},
            replaced=_later((name, *run) for name, rows in replaced for run in _runs(rows)),
            fields=_later([self._field(partition.name, field) for field in fields]),
            tasks=_later([self._task(task) for task in partition.tasks.values()]),
            groups=_later(
                (g.id, g.name, arrived.get(g, g.arrived), g not in arrived) for g in [*emptied, *groups.by_id.values()]
            ),
            members=_later((start, stop, group.id) for start, stop, group in _copy(groups.by_row, gone)),
            deadlines=_later(groups.deadlines.copy().items()),
            forbidden=_later(groups.forbidden.copy().items()),
            closed_idle=groups.closed_idle,
            policies=_later(
                [
                    saved.SavedPolicy(
                        name=p.name, state=p.save(self._with_workers), by_id=_later(p.by_id.copy().items())
                    )
                    for p in partition.policies
                ]
            ),
            emitted_by=sorted(partition.emitted_by),
            rows_put=partition.rows_put,
            dropped=dict(partition.dropped),
            dropped_groups=dict(partition.dropped_groups),
            lost=list(partition.lost),
        )

    # The past

    def _past(self, state: State) -> saved.SavedPast:
        past, log, overwritten = state.past, list(state.past.log), list[saved.SavedField]()
        for position, entry in enumerate(log):
            if type(entry) is CellsChanged and entry.before:
                log[position] = replace(entry, before=len(overwritten))
                overwritten.append(self._field(entry.partition, entry.before.copy(), kept=True))
        self._preparations += [mark.encoding for mark in past.marks.values()]
        return saved.SavedPast(
            archives=_later([self._archive(state, name, archive) for name, archive in past.archives.items()]),
            history=_later(list(past.history)),
            log=_later(log),
            overwritten=_later(overwritten),
            marks=_later(self._mark(name, mark) for name, mark in past.marks.copy().items()),
        )

    def _archive(self, state: State, name: str, archive: Archive) -> saved.SavedArchive:
        fields, table = {each.name: each.copy() for each in archive.fields.values()}, state.partitions.get(name)
        if table is not None and not self._with_workers and (pinned := table.removed & archive.rows):
            for field in table.fields.values():
                fields.setdefault(field.name, CellMap(field.name)).copy_from(field, in_order(pinned))
        done = [(task, rows.copy()) for task, rows in archive.done.items()]
        uses = [(task, counts.copy()) for task, counts in archive.uses.items()]
        return saved.SavedArchive(
            name=name,
            settings=archive.settings,
            sealed=archive.sealed,
            **_columns(archive, ()),
            fields=_later([self._field(name, field, kept=True) for field in fields.values()]),
            fates=_later((start, stop, *fate) for start, stop, fate in archive.fates.copy()),
            members=_later((start, stop, group.id, group.name) for start, stop, group in archive.groups.copy()),
            done=_later((task, *run) for task, rows in done for run in _runs(rows)),
            uses=_later((task, *each) for task, counts in uses for each in counts.items()),
        )

    def _mark(self, name: str, mark: Mark) -> saved.SavedMark:
        image = with_chunks(mark.image(), self._packer.packed) if self._kind == "checkpoint" else mark.image()
        return saved.SavedMark(name, image, mark.in_flight, mark.shift)

    # Cells

    def _field(self, partition: str, field: CellMap, kept: bool = False) -> saved.SavedField:
        """`field` is a copy, which nothing will change."""
        live: dict[Chunk, tuple[int, list[int]]] = {}  # its number, and the start and stop of each stretch of positions

        def number(chunk: Chunk, first: int, last: int) -> int:
            entry = live.get(chunk) or live.setdefault(chunk, (len(live), []))
            entry[1].extend((first, last + 1))
            return entry[0]

        def chunks() -> Iterator[saved.SavedChunk]:
            for chunk in list(live):
                edges = live.pop(chunk)[1]  # popped, so that they are not freed at once
                sizes = chunk.size if chunk.offsets is None else chunk.sizes(0, chunk.count)
                column = Column("", chunk.form, sizes, list(chunk.dims), chunk.start)
                source = saved.SavedChunk(chunk.blob.id, column, chunk.count, chunk.version)
                if self._kind == "checkpoint":
                    source = self._packer.pack(partition, field.name, chunk, source, None if kept else edges)
                yield source

        if kept and self._kind == "checkpoint":
            self._preparations.append(self._packer.include(field))
        return saved.SavedField(
            name=field.name,
            families=[family.form for family in field.forms.families.values()],
            cells=_later(
                (start, stop, number(at.chunk, at.position(start), at.position(stop - 1)), at.base, at.repeat)
                for start, stop, at in field.cells
            ),
            tails=_later((row, number(chunk, at, at), at) for row, tail in field.tails.items() for chunk, at in tail),
            chunks=_later(chunks()),
            open=_runs(field.open.copy()),
        )

    # Progress

    def _task(self, task: Task) -> saved.SavedTask:
        series = [self._series(task, name, each) for name, each in task.series.items()]
        return saved.SavedTask(
            name=task.name,
            done=_runs(task.done.copy()),
            uses=_later(task.uses.copy().items()),
            finished=task.finished,
            handed=task.handed - (len(task.held) if self._kind == "image" else 0),  # it seeds the random orders
            max_staleness_seen=task.max_staleness_seen,
            reads=task.reads,
            extends=task.extends,
            filter_ended=task.filter_ended,
            series=[each for each in series if each.batches or self._kind != "checkpoint"],
            leases=_later(list(map(_lease, task.leases.values()))) if self._with_workers else [],
            replay=_later(task.replay[:]),
            rewound_at=task.rewound_at if self._with_workers else 0,
        )

    def _series(self, task: Task, name: str, series: BatchSeries) -> saved.SavedSeries:
        """Without the workers, it has only the batches that can be asked for again. The others' rows are simply due."""
        batches, whole = [], self._with_workers
        for batch in series.batches.values():
            if whole or batch.keep:
                shards = [
                    saved.SavedShard(
                        s.plan, [*task.held_by(s, s.plan.rows)], s.version, s.masked, s.fetched_by[:] if whole else []
                    )
                    for s in batch.shards
                ]
                batches.append(
                    saved.SavedBatch(batch.index, batch.peers, batch.keep, batch.terms, batch.retired, shards)
                )
        readers = (dict(series.ends), sorted(series.sessions), dict(series.players)) if whole else ({}, [], {})
        due = [each.index for each in series.batches.values() if not each.keep and any(s.left for s in each.shards)]
        next_index = min(due) if due and self._kind == "image" else series.next_index
        return saved.SavedSeries(name, series.size, next_index, batches, *readers)


def _columns(source: RowColumns, gone: Rows) -> dict[str, Any]:
    origins = _copy(source.origins, gone)
    return {
        "rows": _runs(source.rows.copy()),
        "emitted": _runs(source.emitted - RowSet(gone)),
        "keys": keys.items(_copy(source.keys, gone)),
        "origins": ((start, stop, *origin) for start, stop, origin in origins),
        "stamps": iter(_copy(source.stamps.by_row, gone)),
        "tags": _tags(origins, source.tags.blocks.copy(), source.first_tags.blocks.copy()),
    }


def _lease(lease: Lease) -> saved.SavedLease:
    terms, batch = lease.terms, lease.shard.batch if lease.shard else None
    if len(lease.rows) < len(terms.rows):
        terms = replace(terms, rows=[row for row in terms.rows if row in lease.rows])
    current = batch is not None and batch.series.batches.get(batch.index) is batch
    return saved.SavedLease(terms, list(lease.task.held_by(lease, terms.rows)), list(lease.fillers), current)


def _later(items: Any) -> Any:
    """Stands in for a list, to be made when it is written."""
    return iter(items)


def _copy(column: RunMap[Any], without: Rows) -> RunMap[Any]:
    twin = column.copy()
    twin.set(without, None)
    return twin


def _runs(rows: RowSet) -> Any:
    """It uses the set up."""
    while rows:
        yield from runs(in_order(pop_slice(rows)))


def _tags(rows: RunMap[Any], tags: RunMap[TagBlock], first_tags: RunMap[TagBlock]) -> Any:
    def listed(block: TagBlock | None, start: int, stop: int) -> Any:
        stop = stop if block and block.offsets else start + 1
        return encoded_list(stop - start, [block.cut(start, stop)]) if block else [{}]

    for begin, end, block in (run for start, stop, _ in rows for run in tags.runs(range(start, stop))):
        for start, stop, first in first_tags.runs(range(begin, end)):
            if block or first:
                yield start, stop, listed(block, start, stop), None if first is block else listed(first, start, stop)
