"""Makes a snapshot of everything, or a checkpoint of what outlives workers and stores.

The state is copied at once, which is quick: the copies share all that never changes. The long lists of a `Snapshot`
are then iterators over those copies, so they can be written out while the ledger goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from headrace.errors import Unavailable
from headrace.ledger.recovery import snapshot as saved
from headrace.ledger.recovery.encoding import encode_in_slices
from headrace.ledger.state import Partition, State
from headrace.ledger.table.chunks import Chunk
from headrace.ledger.table.fields import Field
from headrace.ledger.table.records import BatchSeries, Lease, Task
from headrace.ledger.table.rows import Rows, RowSet, RunMap, in_order, pop_slice, runs
from headrace.ledger.table.tags import TagBlock, encoded_list
from headrace.protocol.cells import Column
from headrace.protocol.replies import Saved
from headrace.settings import FORMAT, MIB

PACK_BYTES = 64 * MIB
PACK_SPANS = 4096  # a pack is one read, and a store answers no other call while it looks up the spans


class Saving:
    """Iterate over it to the end. Then `pieces` are the encoded snapshot, and `packs` say where its bytes are."""

    def __init__(self, state: State, service: int, checkpoint: bool) -> None:
        self.pieces: list[bytes | bytearray] = []
        self.packs = Saved([], {})
        self.blobs = state.blobs.by_id.copy()
        self._checkpoint = checkpoint
        # A pack passes through a store in one piece, so even a small store that spills can load its own checkpoint.
        self._pack_limit = min([PACK_BYTES, *(store.capacity_bytes // 4 for store in state.blobs.stores.values())])
        self._pack_sizes: list[int] = []
        self._packed_partition: str | None = None
        blobs: Any
        if checkpoint:
            blobs = ((number, [], size) for number, size in enumerate(self._pack_sizes, 1))
        else:
            homes = list(map(attrgetter("homes"), self.blobs.values()))
            blobs = ((blob.id, own, blob.size) for blob, own in zip(self.blobs.values(), homes))
        sessions = () if checkpoint else state.sessions.values()
        snapshot = saved.Snapshot(
            service=service,
            next_row=state.next_row,
            format=FORMAT,
            next_serial=state.next_serial,
            loaded_at=0 if checkpoint else state.loaded_at,
            counters={name: counter.value for name, counter in state.counters.items()},
            partitions=_later(list(map(self._partition, state.partitions.values()))),
            blobs=blobs,
            sessions=_later([saved.SavedSession(each.id, each.worker, dict(each.last)) for each in sessions]),
            stores=[] if checkpoint else list(map(replace, state.blobs.stores.values())),
        )
        self._slices = encode_in_slices(snapshot, self.pieces)

    def __iter__(self) -> Iterator[None]:
        return self._slices

    def finish(self) -> bytes:
        """All at once."""
        for _ in self:
            pass
        return b"".join(self.pieces)

    def _partition(self, partition: Partition) -> saved.SavedPartition:
        groups = partition.groups
        left_out = partition.removed.copy() if self._checkpoint else RowSet()
        gone = in_order(left_out)
        keys, arrived = partition.keys.copy(), {group: group.arrived for group in groups.unclosed.values()}
        replaced = [(name, rows - left_out) for name, rows in partition.replaced.items()]
        origins = _copy(partition.origins, gone)
        # A lease on dropped rows still needs their groups. These go first, since a later group may have the same name.
        emptied = [group for group in groups.of(in_order(partition.removed - left_out)) if group.gone]
        return saved.SavedPartition(
            name=partition.name,
            instance=partition.instance,
            settings=partition.settings,
            version=partition.version,
            sealed=partition.sealed,
            **{name: _runs(getattr(partition, name) - left_out) for name in _ROW_SETS},
            replaced=_later((name, *run) for name, rows in replaced for run in _runs(rows)),
            keys=_later((row, key) for row, key in keys.items() if row not in left_out),
            origins=_later((start, stop, *origin) for start, stop, origin in origins),
            stamps=_later(_copy(partition.stamps.by_row, gone)),
            tags=_tags(origins, partition.tags.blocks.copy(), partition.first_tags.blocks.copy()),
            fields=_later([self._field(partition.name, field, gone) for field in partition.fields.values()]),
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
                        name=p.name, state=p.save(not self._checkpoint), by_id=_later(p.by_id.copy().items())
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

    # Cells

    def _field(self, partition: str, field: Field, gone: Rows) -> saved.SavedField:
        live: dict[Chunk, tuple[int, list[int]]] = {}  # its number, and the start and stop of each stretch of positions

        def number(chunk: Chunk, first: int, last: int) -> int:
            entry = live.get(chunk) or live.setdefault(chunk, (len(live), []))
            entry[1].extend((first, last + 1))
            return entry[0]

        def chunks() -> Iterator[saved.SavedChunk]:
            for chunk in list(live):
                yield self._chunk(partition, chunk, live.pop(chunk)[1])  # popped, so that they are not freed at once

        tails = field.tails.copy()
        for row in gone if tails else ():
            tails.pop(row, None)
        return saved.SavedField(
            name=field.name,
            families=[family.form for family in field.forms.families.values()],
            cells=_later(
                (start, stop, number(at.chunk, at.position(start), at.position(stop - 1)), at.base, at.repeat)
                for start, stop, at in _copy(field.cells, gone)
            ),
            tails=_later((row, number(chunk, at, at), at) for row, tail in tails.items() for chunk, at in tail),
            chunks=_later(chunks()),
            open=_runs(field.open - RowSet(gone)),
        )

    def _chunk(self, partition: str, chunk: Chunk, edges: list[int]) -> saved.SavedChunk:
        sizes = chunk.size if chunk.offsets is None else chunk.sizes(0, chunk.count)
        column = Column("", chunk.form, sizes, list(chunk.dims), chunk.start)
        number = self._pack(partition, chunk, column, edges) if self._checkpoint else chunk.blob.id
        return saved.SavedChunk(number, column, chunk.count, chunk.version)

    def _pack(self, partition: str, chunk: Chunk, column: Column, edges: list[int]) -> int:
        """Lays the live cells back to back, so that a checkpoint is about the size of its data. Returns the pack."""
        stretches, end = [], 0
        for start, stop in sorted(zip(edges[::2], edges[1::2])):
            if stop > end:  # rows that share a cell overlap
                stretches.append((max(start, end), stop - max(start, end)))
                end = stop
        if sum(count for _, count in stretches) < chunk.count:
            column.sizes = sizes = [0] * chunk.count
            for first, count in stretches:
                sizes[first : first + count] = chunk.sizes(first, count)
        spans = [span for stretch in stretches if (span := chunk.span(*stretch))[1]]
        column.start, nbytes, packs = 0, sum(size for _, size in spans), self._pack_sizes
        if not nbytes:
            return 0
        if not chunk.blob.homes:
            raise Unavailable("some rows have just been lost with their store; save again")
        # A pack belongs to one partition, so that clearing that frees it.
        is_full = bool(packs) and (packs[-1] + nbytes > self._pack_limit or len(self.packs.packs[-1]) >= 3 * PACK_SPANS)
        if partition != self._packed_partition or is_full:
            self._packed_partition = partition
            packs.append(0)
            self.packs.packs.append([])
        column.start, packs[-1] = packs[-1], packs[-1] + nbytes
        self.packs.homes[chunk.blob.id] = chunk.blob.homes
        self.packs.packs[-1] += [number for span in spans for number in (chunk.blob.id, *span)]
        return len(packs)

    # Progress

    def _task(self, task: Task) -> saved.SavedTask:
        series = [self._series(task, name, each) for name, each in task.series.items()]
        return saved.SavedTask(
            name=task.name,
            done=_runs(task.done.copy()),
            uses=_later(task.uses.copy().items()),
            finished=task.finished,
            handed=task.handed,
            max_staleness_seen=task.max_staleness_seen,
            reads=task.reads,
            extends=task.extends,
            filter_ended=task.filter_ended,
            series=[each for each in series if each.batches or not self._checkpoint],
            leases=[] if self._checkpoint else _later(list(map(_lease, task.leases.values()))),
        )

    def _series(self, task: Task, name: str, series: BatchSeries) -> saved.SavedSeries:
        """A checkpoint has only the batches that can be asked for again; the rows of the others are simply due."""
        batches, whole = [], not self._checkpoint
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
        return saved.SavedSeries(name, series.size, series.next_index, batches, *readers)


_ROW_SETS = ("rows", "aside", "removed", "deleted", "emitted")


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
