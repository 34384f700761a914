"""Builds state from an image."""

from __future__ import annotations

from array import array
from collections import Counter as Tally
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from headrace.errors import CorruptData
from headrace.ledger import image
from headrace.ledger.blobs import Blob
from headrace.ledger.facts import SharePlan
from headrace.ledger.fields import POSITION, SHIFT, Field, make_chunk
from headrace.ledger.invariants import validate
from headrace.ledger.partition import Partition
from headrace.ledger.records import SET_ASIDE, Counter, Deal, Dealer, Group, Origin, Row, Session, Share, Task
from headrace.ledger.state import State, begin_lease, end_lease
from headrace.protocol.commands import Write

MAX_COUNT = 2**53  # so that sums and later steps stay within 64 bits
_NO_BYTES = Write([])


def restore(state: State, saved: image.Image, packs: dict[int, Write] | None = None, shift: int = 0) -> None:
    """Fills a state that has no partitions. `packs` says where a checkpoint's bytes now lie; `shift` renumbers rows."""
    state.next_row = max(state.next_row, saved.next_row + shift)
    state.next_serial = max(state.next_serial, saved.next_serial)
    state.loaded_at = saved.loaded_at
    state.counters = {name: Counter(value) for name, value in saved.counters.items()}
    for store in saved.stores:
        state.blobs.stores[store.id] = replace(store, stored_bytes=0)
    for session in saved.sessions:
        state.sessions[session.id] = Session(session.id, session.worker, last=session.last)
    writes = packs or {blob.id: Write([], blob.size, blob.id, blob.homes) for blob in saved.blobs}
    blobs = {number: state.blobs.add(write) for number, write in writes.items()}
    for each in saved.partitions:
        _Builder(state, each, blobs, shift).build()


def decode(data: bytes) -> image.Image:
    try:
        return msgspec.msgpack.decode(data, type=image.Image)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise CorruptData(f"the description of the rows cannot be read: {error}") from None


def load(state: State, saved: image.Image, packs: list[Write], service: int) -> None:
    """Replaces every partition with a checkpoint's, or raises and changes nothing."""
    if [pack.nbytes for pack in packs] != [blob.size for blob in saved.blobs]:
        raise CorruptData("the checkpoint's data does not match its description")
    by_number = dict(enumerate(packs, 1))
    ids = [row.id for each in saved.partitions for row in each.rows[:1]]
    ids += [group.id for each in saved.partitions for group in each.groups]
    # An id that this service has given to some other row must never name one of these.
    shift = 0 if saved.service == service or min(ids, default=state.next_row) >= state.next_row else state.next_row
    rehearsal = State(state.now)
    rehearsal.blobs.stores = {key: replace(store, stored_bytes=0) for key, store in state.blobs.stores.items()}
    try:
        if saved.sessions or saved.stores or any(task.leases for each in saved.partitions for task in each.tasks):
            raise ValueError("it is a snapshot")
        if not all(0 <= count < MAX_COUNT for count in _counts(saved)):
            raise ValueError("a count is out of range")
        if not all(0 <= v < 2**63 for v in (*saved.counters.values(), *(each.version for each in saved.partitions))):
            raise ValueError("a version is out of range")
        restore(rehearsal, saved, by_number, shift)
        validate(rehearsal)
    except (AssertionError, LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise CorruptData(f"the checkpoint's description contradicts itself: {error!r}") from None
    finally:
        for partition in rehearsal.partitions.values():
            partition.groups.clear()

    for lease in list(state.leases.values()):
        end_lease(state, lease)
    instances = {name: partition.instance for name, partition in state.partitions.items()}
    for partition in state.partitions.values():
        state.touch(partition)
        partition.dismantle()
    state.partitions = {}
    restore(state, saved, by_number, shift)
    state.loaded_at = state.next_serial
    for name, partition in state.partitions.items():
        # The same instance, so that streams go on over the loaded rows.
        partition.instance = instances.get(name, state.next_serial)
        state.next_serial += 1
        state.touch(partition)


def _counts(saved: image.Image) -> Iterator[int]:
    yield from (saved.next_row, saved.next_serial)
    for each in saved.partitions:
        yield from (each.rows_put, each.admitted or 0, *each.dropped.values(), *each.dropped_groups.values())
        yield from (count for task in each.tasks for count in (task.finished, task.handed, *task.uses.values()))


class _Builder:
    def __init__(self, state: State, saved: image.PartitionImage, blobs: dict[int, Blob], shift: int) -> None:
        self._state, self._saved, self._blobs, self._shift = state, saved, blobs, shift
        self._partition = state.partitions[saved.name] = Partition(state, saved.name, saved.instance)
        self._rows: dict[int, Row] = {}  # by their ids in the image

    def build(self) -> None:
        partition, saved = self._partition, self._saved
        for task in saved.tasks:
            partition.task(task.name)
        partition.configure(saved.settings)
        partition.counter.value, partition.sealed = saved.version, saved.sealed
        partition.emitted_by, partition.rows_put, partition.owed = set(saved.emitted_by), saved.rows_put, saved.owed
        partition.dropped.update(saved.dropped)
        partition.dropped_groups.update(saved.dropped_groups)
        partition.filter_ended = partition.task_bits(saved.filter_ended)
        partition.lost.extend(saved.lost)
        self._build_rows()
        for field in saved.fields:
            self._build_field(partition.field(field.name), field)
        partition.written = {name: partition.fields[name] for name in saved.written}
        self._build_groups()
        for task in saved.tasks:
            self._build_task(partition.tasks[task.name], task)

    def _build_rows(self) -> None:
        partition = self._partition
        limit = max(len(self._saved.fields), len(self._saved.tasks))
        sets = [sum(1 << min(bit, limit) for bit in members) for members in self._saved.sets]
        origins: dict[Origin, Origin] = {}
        for each in self._saved.rows:
            origin = Origin(sets[each.first_fields], each.first_version, each.emitted)
            row = self._rows[each.id] = Row(
                each.id + self._shift, each.key, each.tags, each.tags if each.first_tags is None else each.first_tags,
                origins.setdefault(origin, origin), 0, sets[each.done], each.stamp,
                state=each.state, heirs=-1 if each.heirs is None else sets[each.heirs], tries=each.tries,
            )  # fmt: skip
            if row.state > SET_ASIDE:
                partition.removed[row.id] = row
                continue
            partition.rows[row.id] = row
            if row.key is not None:
                partition.keys[row.key] = row
            if row.state == SET_ASIDE:
                partition.aside[row.id] = row

    def _build_field(self, field: Field, saved: image.FieldImage) -> None:
        field.was_written = saved.form is not None
        for form in saved.families or filter(None, [saved.form]):  # format 1 has only the second
            field.forms.cover(form)
        firsts = []
        for each in saved.chunks:
            blob = self._blobs[each.blob] if each.blob else self._state.blobs.add(_NO_BYTES)
            sizes = each.column.sizes
            if min(each.column.start, *([sizes] if isinstance(sizes, int) else sizes), *each.column.dims, 0) < 0:
                raise ValueError(f"a chunk of `{field.name}` has a negative size")
            chunk = make_chunk(each.column, each.count, blob, each.version)
            if not 0 < each.count <= POSITION or sum(chunk.span(0, each.count)) > (blob.size or chunk.start):
                raise ValueError(f"a chunk of `{field.name}` lies outside its blob")
            firsts.append(field.add_chunk(chunk))
        cells = [firsts[chunk][position] for chunk, position in zip(saved.chunk_of, saved.position_of, strict=True)]
        for row, cell in zip(map(self._rows.__getitem__, saved.rows), cells, strict=True):
            if row.id in field.cells:
                field.tails.setdefault(row.id, []).append(cell)
            else:
                field.cells[row.id] = cell
                row.ready |= field.bit
        for row in map(self._rows.__getitem__, saved.open):
            field.open.add(row.id)
            row.ready &= ~field.bit
        sharers = Tally(cells)
        for number in {cell >> SHIFT for cell, count in sharers.items() if count > 1}:
            field.shared = True
            field.chunks[number].sharers = array("i", [sharers[cell] for cell in firsts[number]])
        field.release([cell for chunk in firsts for cell in chunk if cell not in sharers])

    def _build_groups(self) -> None:
        groups, saved = self._partition.groups, self._saved
        groups.forbidden = {name: (reason, expected) for name, reason, expected in saved.forbidden}
        groups.admitted, groups.step, groups.closed_step = saved.admitted, saved.step, saved.closed_step
        for each in saved.groups:
            rows = [self._rows[row] for row in each.rows]
            group = Group(each.id + self._shift, each.name, rows, each.arrived, each.closed)
            group.started, group.enrolled = each.started, each.enrolled
            groups.by_id[group.id] = group
            if group.name is not None or not group.closed:
                groups.by_name[group.name] = group
            if not group.closed:
                groups.unclosed[group.id] = group
            if group.enrolled is not None:
                groups.enrolled[group.id] = group
            if each.deadline is not None:
                groups.set_deadline(group, *each.deadline)
            for row in rows:
                row.group = group
            groups.review(group)

    def _build_task(self, task: Task, saved: image.TaskImage) -> None:
        task.uses = {self._rows[row].id: uses for row, uses in saved.uses.items()}
        task.finished, task.handed, task.max_staleness_seen = saved.finished, saved.handed, saved.max_staleness_seen
        task.extends = saved.extends
        task.done_present = sum(1 for row in self._partition.rows.values() if row.done & task.bit)
        for each in saved.dealers:
            dealer = task.dealers[each.ticket] = Dealer(each.size, {}, each.next_index, each.ends, set(each.sessions))
            for dealt in each.deals:
                deal = dealer.deals[dealt.index] = Deal(dealer, dealt.index, dealt.peers, dealt.keep, [], dealt.retired)
                deal.shares = [self._share(task, deal, share) for share in dealt.shares]
        for lease_image in saved.leases:
            terms, seat = lease_image.terms, lease_image.terms.seat
            share = None
            if seat is not None:
                dealer_now = task.dealers.get(seat.ticket)
                deal_now = dealer_now.deals.get(seat.index) if dealer_now else None
                share = deal_now.shares[seat.rank] if deal_now and lease_image.current else self._spent_share()
            rows, masked = ([self._rows[row] for row in ids] for ids in (terms.rows, lease_image.masked))
            lease = begin_lease(self._state, self._partition, terms, rows, share, masked)
            task.held.update(dict.fromkeys(lease_image.held, lease))

    def _share(self, task: Task, deal: Deal, saved: image.ShareImage) -> Share:
        rows = [self._rows[row] for row in saved.plan.rows + saved.plan.fill]
        plan = replace(saved.plan, rows=[row + self._shift for row in saved.plan.rows])
        share = Share(deal, plan, rows, len(saved.held), saved.version, saved.had)
        task.held.update({self._rows[row].id: share for row in saved.held})
        for row in () if deal.retired else rows:
            row.holds += 1
        return share

    def _spent_share(self) -> Share:
        """For a lease whose global batch is over: it can be read and given back, but owns nothing."""
        return Share(Deal(Dealer(1), 0, 1, keep=True, retired=True), SharePlan([]), [], 0, 0)
