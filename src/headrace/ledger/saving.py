"""Makes an image: a snapshot of everything, or a checkpoint of what outlives workers and stores."""

from __future__ import annotations

from msgspec.structs import replace

from headrace.errors import Unavailable
from headrace.ledger import image
from headrace.ledger.fields import POSITION, SHIFT, Chunk, Field, runs
from headrace.ledger.partition import Partition
from headrace.ledger.records import PRESENT, Dealer, Row, Task
from headrace.ledger.state import State
from headrace.protocol.cells import Column
from headrace.protocol.replies import Saved
from headrace.settings import MIB

PACK_BYTES = 64 * MIB


class _Packer:
    """Lays live cells back to back in packs, so that a checkpoint is about the size of its data."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.saved = Saved([], {})
        self.sizes: list[int] = []
        self.sealed = True  # a pack belongs to one partition, so that clearing that frees it

    def add(self, chunk: Chunk, positions: list[int]) -> image.ChunkImage:
        stretches = list(runs(positions))
        sizes = [size for first, count in stretches for size in chunk.sizes(first, count)]
        varying = len(chunk.dims) // chunk.count
        dims = [dim for first, count in stretches for dim in chunk.dims[first * varying : (first + count) * varying]]
        column = Column("", chunk.form, chunk.size if chunk.offsets is None else sizes, dims)
        if not (nbytes := sum(sizes)):
            return image.ChunkImage(0, column, len(positions), chunk.version)
        if not chunk.blob.homes:
            raise Unavailable("some rows have just been lost with their store; save again")
        if self.sealed or self.sizes[-1] + nbytes > self._limit:
            self.sealed = False
            self.sizes.append(0)
            self.saved.packs.append([])
        column.start = self.sizes[-1]
        self.sizes[-1] += nbytes
        self.saved.homes[chunk.blob.id] = list(chunk.blob.homes)
        for offset, size in (chunk.span(first, count) for first, count in stretches):
            self.saved.packs[-1] += (chunk.blob.id, offset, size) if size else ()
        return image.ChunkImage(len(self.sizes), column, len(positions), chunk.version)


def snapshot(state: State, service: int) -> image.Image:
    return image.Image(
        service,
        state.next_row,
        state.next_serial,
        {name: counter.value for name, counter in state.counters.items()},
        [image.BlobImage(blob.id, blob.homes, blob.size) for blob in state.blobs.by_id.values()],
        [_partition(partition, None) for partition in state.partitions.values()],
        [image.SessionImage(session.id, session.worker, session.last) for session in state.sessions.values()],
        list(state.blobs.stores.values()),
        state.loaded_at,
    )


def checkpoint(state: State, service: int) -> tuple[image.Image, Saved]:
    # A pack passes through a store in one piece, so even a small store that spills can load its own checkpoint.
    packer = _Packer(min([PACK_BYTES, *(store.capacity_bytes // 4 for store in state.blobs.stores.values())]))
    partitions = [_partition(partition, packer) for partition in state.partitions.values()]
    packs = [image.BlobImage(number, [], size) for number, size in enumerate(packer.sizes, 1)]
    counters = {name: counter.value for name, counter in state.counters.items()}
    return image.Image(service, state.next_row, state.next_serial, counters, packs, partitions), packer.saved


def _partition(partition: Partition, packer: _Packer | None) -> image.PartitionImage:
    rows = {**partition.rows, **partition.removed} if packer is None else partition.rows
    sets: dict[int, int] = {0: 0}
    row_images = [_row(row, sets) for row in rows.values()]
    if packer is not None:
        packer.sealed = True
    groups, ratio = partition.groups, partition.settings.ratio
    due_again = len(partition.task(ratio.task).held) if ratio and packer else 0
    return image.PartitionImage(
        name=partition.name,
        instance=partition.instance,
        settings=partition.settings,
        version=partition.version,
        sealed=partition.sealed,
        sets=[[bit for bit in range(bits.bit_length()) if bits >> bit & 1] for bits in sets],
        fields=[_field(field, rows, packer) for field in partition.fields.values()],
        written=list(partition.written),
        rows=row_images,
        tasks=[_task(task, whole=packer is None) for task in partition.tasks.values()],
        groups=[
            image.GroupImage(
                g.id, g.name, [row.id for row in g.rows], g.arrived, g.closed, g.started, g.enrolled, g.deadline
            )
            for g in groups.by_id.values()
        ],
        forbidden=[(name, reason, expected) for name, (reason, expected) in groups.forbidden.items()],
        admitted=groups.admitted,
        step=groups.step,
        closed_step=groups.closed_step,
        filter_ended=[name for name, task in partition.tasks.items() if task.bit & partition.filter_ended],
        emitted_by=sorted(partition.emitted_by),
        rows_put=partition.rows_put,
        owed=partition.owed + due_again,
        dropped=dict(partition.dropped),
        dropped_groups=dict(partition.dropped_groups),
        lost=list(partition.lost),
    )


def _row(row: Row, sets: dict[int, int]) -> image.RowImage:
    origin = row.origin
    return image.RowImage(
        row.id,
        row.key,
        row.tags,
        sets.setdefault(row.done, len(sets)),
        row.stamp,
        sets.setdefault(origin.fields, len(sets)),
        origin.version,
        None if row.first_tags is row.tags else row.first_tags,
        origin.emitted,
        row.state,
        None if row.heirs < 0 else sets.setdefault(row.heirs, len(sets)),
        row.tries,
    )


def _field(field: Field, rows: dict[int, Row], packer: _Packer | None) -> image.FieldImage:
    owners = [row for row in field.cells if row in rows]
    cells = list(map(field.cells.__getitem__, owners))
    for row, tail in field.tails.items():
        if row in rows:
            owners += [row] * len(tail)
            cells += tail
    live: dict[int, list[int]] = {}
    for cell in sorted(set(cells)):
        live.setdefault(cell >> SHIFT, []).append(cell & POSITION)
    numbers = {number: position for position, number in enumerate(live)}
    if packer is None:
        chunks = [_whole(field.chunks[number]) for number in live]
        positions = [cell & POSITION for cell in cells]
    else:
        chunks = [packer.add(field.chunks[number], kept) for number, kept in live.items()]
        moved = {number << SHIFT | old: new for number, kept in live.items() for new, old in enumerate(kept)}
        positions = list(map(moved.__getitem__, cells))
    still_open = sorted(row for row in field.open if row in rows)
    chunk_of = [numbers[cell >> SHIFT] for cell in cells]
    families = [family.form for family in field.forms.families.values()]
    return image.FieldImage(field.name, field.form, chunks, owners, chunk_of, positions, still_open, families)


def _whole(chunk: Chunk) -> image.ChunkImage:
    sizes = chunk.size if chunk.offsets is None else chunk.sizes(0, chunk.count)
    column = Column("", chunk.form, sizes, list(chunk.dims), chunk.start)
    return image.ChunkImage(chunk.blob.id, column, chunk.count, chunk.version)


def _task(task: Task, whole: bool) -> image.TaskImage:
    leases = [
        image.LeaseImage(
            replace(lease.terms, rows=list(lease.rows)),
            [row for row in lease.rows if task.held.get(row) is lease],
            [row.id for row in lease.masked_rows],
            lease.share is not None and not lease.share.deal.retired,
        )
        for lease in task.leases.values()
        if whole
    ]
    dealers = [_dealer(task, ticket, dealer, whole) for ticket, dealer in task.dealers.items()]
    kept = [dealer for dealer in dealers if whole or dealer.deals]
    return image.TaskImage(
        task.name, task.uses, task.finished, task.handed, task.max_staleness_seen, kept, leases, task.extends
    )


def _dealer(task: Task, ticket: str, dealer: Dealer, whole: bool) -> image.DealerImage:
    """A checkpoint has only the batches that can be asked for again; the rows of the others are simply due."""
    deals = []
    for deal in dealer.deals.values():
        if whole or deal.keep:
            shares = []
            for share in deal.shares:
                plan = share.plan
                if deal.keep and (deal.retired or not whole):
                    plan = replace(plan, rows=[row.id for row in share.rows if row.state == PRESENT])
                held = [row for row in plan.rows if task.held.get(row) is share]
                shares.append(image.ShareImage(plan, held, share.version, share.had if whole else []))
            deals.append(image.DealImage(deal.index, deal.peers, deal.keep, deal.retired, shares))
    sessions = sorted(dealer.sessions) if whole else []
    return image.DealerImage(ticket, dealer.size, dealer.next_index, dealer.ends if whole else {}, sessions, deals)
