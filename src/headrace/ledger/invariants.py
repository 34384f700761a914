"""Checks the ledger's indexes against each other. For tests, and for images from outside."""

from __future__ import annotations

from collections import Counter

from headrace.ledger.fields import POSITION, SHIFT, Field
from headrace.ledger.forms import Forms
from headrace.ledger.partition import Partition
from headrace.ledger.records import PRESENT, SET_ASIDE, Lease, Share, Task
from headrace.ledger.state import State
from headrace.ledger.views import View


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def validate(state: State) -> None:
    live: Counter[int] = Counter()
    chunks: Counter[int] = Counter()
    for partition in state.partitions.values():
        _rows(state, partition)
        _groups(partition)
        for task in partition.tasks.values():
            _task(partition, task)
        for field in partition.fields.values():
            _field(partition, field, live, chunks)
        for view in partition.views:
            _view(view)
    _require(state.blobs.by_id.keys() == chunks.keys() - {0}, "a blob has no cells, or cells have no blob")
    stored: Counter[int] = Counter()
    for blob in state.blobs.by_id.values():
        _require((blob.live, blob.chunks) == (live[blob.id], chunks[blob.id]), f"blob {blob.id} is miscounted")
        stored.update(dict.fromkeys(blob.homes, blob.live))
    for store in state.blobs.stores.values():
        _require(store.stored_bytes == stored[store.id], f"store {store.id} is miscounted")
    of_sessions = {serial for session in state.sessions.values() for serial in session.leases}
    of_tasks = {serial for p in state.partitions.values() for task in p.tasks.values() for serial in task.leases}
    _require(state.leases.keys() == of_sessions == of_tasks, "the indexes of leases differ")


def _rows(state: State, partition: Partition) -> None:
    holds: Counter[int] = Counter()
    for task in partition.tasks.values():
        for lease in task.leases.values():
            holds.update([*lease.rows, *(row.id for row in lease.masked_rows)])
        deals = [deal for dealer in task.dealers.values() for deal in dealer.deals.values() if not deal.retired]
        holds.update(row.id for deal in deals for share in deal.shares for row in share.rows)
    _require(list(partition.rows) == sorted(partition.rows), "rows are out of order")
    for row in (*partition.rows.values(), *partition.removed.values()):
        _require(0 <= row.id < state.next_row, f"row {row.id} is from the future")
        _require(row.holds == holds[row.id], f"row {row.id} has {row.holds} holds for {holds[row.id]} holders")
        _require((row.state > SET_ASIDE) == (row.id in partition.removed), f"row {row.id} is in the wrong table")
        _require(row.state <= SET_ASIDE or row.holds, f"row {row.id} was removed, and nothing holds it")
        _require((row.state == SET_ASIDE) == (row.id in partition.aside), f"row {row.id} is half set aside")
    keyed = {row.key: row for row in partition.rows.values() if row.key is not None}
    _require(partition.keys == keyed, "keys differ from rows")
    _require(len(keyed) == sum(row.key is not None for row in partition.rows.values()), "a key is on two rows")


def _groups(partition: Partition) -> None:
    groups = partition.groups
    members = {row.id: group for group in groups.by_id.values() for row in group.rows}
    _require(members == {r.id: r.group for r in partition.rows.values() if r.group}, "groups differ from rows")
    _require(groups.unclosed.keys() == {g.id for g in groups.by_id.values() if not g.closed}, "unclosed is wrong")
    _require((groups.admitted or 0) >= 0, "the gate has had more credit back than it gave")
    _require(groups.complete == sum(group.complete for group in groups.by_id.values()), "complete is miscounted")
    _require(
        groups.running == {g.id for g in groups.by_id.values() if g.started and not g.complete}, "running is wrong"
    )
    _require(
        groups.enrolled.keys() == {g.id for g in groups.by_id.values() if g.enrolled is not None}, "quota is wrong"
    )
    _require(all(group.rows or not group.closed for group in groups.by_id.values()), "an empty group is kept")


def _task(partition: Partition, task: Task) -> None:
    done = sum(1 for row in partition.rows.values() if row.done & task.bit)
    _require(task.done_present == done, f"`{task.name}` counts {task.done_present} finished rows of {done}")
    for row_id, holder in task.held.items():
        row = partition.rows[row_id]
        _require(row.state == PRESENT and not row.done & task.bit, f"row {row_id} is held, but not due")
        _require(not isinstance(holder, Lease) or row_id in holder.rows, f"row {row_id} is held by a stranger")
    shares = Counter(holder for holder in task.held.values() if isinstance(holder, Share))
    for dealer in task.dealers.values():
        for deal in dealer.deals.values():
            _require(len(deal.shares) == dealer.size, f"batch {deal.index} has the wrong number of shares")
            _require(all(share.left == shares[share] for share in deal.shares), f"batch {deal.index} is miscounted")


def _field(partition: Partition, field: Field, live: Counter[int], chunks: Counter[int]) -> None:
    cells = {*field.cells.values(), *(cell for tail in field.tails.values() for cell in tail)}
    per_chunk = Counter(cell >> SHIFT for cell in cells)
    _require(per_chunk == {n: chunk.live for n, chunk in field.chunks.items()}, f"`{field.name}` miscounts its cells")
    _require(not field.chunks or field.name in partition.written, f"`{field.name}` has cells but was never written")
    by_chunk: Counter[int] = Counter()
    for cell in cells:
        chunk = field.chunks[cell >> SHIFT]
        size = chunk.span(cell & POSITION, 1)[1]
        live[chunk.blob.id] += size
        by_chunk[cell >> SHIFT] += size
    chunks.update(chunk.blob.id for chunk in field.chunks.values())
    _require(field.nbytes == by_chunk.total(), f"`{field.name}` miscounts its bytes")
    recounted = Forms()
    for family in field.forms.families.values():
        recounted.cover(family.form)
    for number, chunk in field.chunks.items():
        recounted.add(chunk.form, by_chunk[number])
    same = (field.forms.families, field.forms.merged()) == (recounted.families, recounted.merged())
    _require(same, f"`{field.name}` has a form that its values do not")
    rows = {**partition.rows, **partition.removed}
    ready = {row.id for row in rows.values() if row.ready & field.bit}
    _require(field.cells.keys() == ready | field.open and not ready & field.open, f"`{field.name}` has stray cells")


def _view(view: View) -> None:
    fresh = View(view.partition, view.task, view.query, view.take)
    where = f"a view of `{view.task.name}` in `{view.partition.name}`"
    _require(view.ready == fresh.ready, f"{where} has {view.ready} ready, not {fresh.ready}")
    _require(view.rows == fresh.rows and len(view.pool) == len(view.ready), f"{where} is miscounted")
    _require(view.pending == fresh.pending, f"{where} has {view.pending} pending, not {fresh.pending}")
    _require(view.ready_by_stamp == fresh.ready_by_stamp, f"{where} has wrong stamps")
