"""Turns chosen rows into a lease and a reply."""

from __future__ import annotations

from msgspec.structs import replace

from headrace.ledger import facts
from headrace.ledger.partition import Partition
from headrace.ledger.reading import group_name, locate
from headrace.ledger.records import Caller, Lease, Row
from headrace.ledger.views import View
from headrace.protocol.commands import Take
from headrace.protocol.replies import Done, Granted


def grant(caller: Caller, take: Take, view: View, rows: list[Row], seat: facts.Seat | None = None) -> Granted:
    partition, state = view.partition, view.partition.state
    serial, ids = state.next_serial, [row.id for row in rows]
    terms = facts.Leased(
        partition.name, serial, caller.session, caller.call, view.task.name, ids, partition.version,
        take.writes, take.partial, take.lease_timeout, seat,
    )  # fmt: skip
    state.record(terms)
    state.record(facts.Answered(*caller, Done(serial)))
    return describe_lease(state.leases[serial], take, view.need)


def finish(caller: Caller, take: Take, view: View, rows: list[Row]) -> Granted:
    """A grant with no lease. Abandoning the call undoes it."""
    partition, granted = view.partition, describe_rows(view.partition, take, rows)
    partition.state.record(facts.Finished(partition.name, view.task.name, granted.rows))
    partition.state.record(facts.Answered(*caller, Done(rows=granted.rows)))
    return granted


def describe_lease(lease: Lease, take: Take, need: int) -> Granted:
    share, seat = lease.share, lease.terms.seat
    rows = list(lease.rows.values())
    for position, row in zip(seat.masked if seat else (), lease.masked_rows):
        rows.insert(position, row)
    if any(need & ~row.ready for row in rows):
        # Fields were erased after the rows were chosen. Any whole row can stand in for a masked one.
        others = [row for each in share.deal.shares for row in each.rows] if share and not share.deal.retired else rows
        whole = next((row for row in others if not need & ~row.ready), None)
        rows = [whole if whole and row in lease.masked_rows else row for row in rows]
        if any(need & ~row.ready for row in rows):
            take = replace(take, read="nothing")
    granted = describe_rows(lease.partition, take, rows)
    granted.lease, granted.version = lease.terms.lease, lease.version
    if share is not None and seat is not None:
        granted.index, granted.masked, granted.micro = seat.index, seat.masked, share.plan.micro
    if lease.task.max_uses > 1:
        granted.uses = [lease.task.uses.get(row.id, 0) for row in rows]
    return granted


def describe_again(partition: Partition, take: Take, ids: list[int]) -> Granted:
    """For the retry of a take that finished its rows: those that can still be read."""
    need = partition.bits(take.fields)
    return describe_rows(
        partition, take, [row for row in map(partition.rows.get, ids) if row and not need & ~row.ready]
    )


def describe_rows(partition: Partition, take: Take, rows: list[Row]) -> Granted:
    plan = None
    if take.read != "nothing" and rows:
        plan = locate(partition, rows, take.fields, take.partial, shapes_only=take.read == "shapes")
    return Granted(
        0,
        [row.id for row in rows],
        partition.version,
        partition.instance,
        [row.key for row in rows],
        [row.tags for row in rows],
        list(map(group_name, rows)),
        [row.stamp for row in rows],
        plan,
    )
