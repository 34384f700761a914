"""Turns chosen rows into a lease and a reply."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.ledger.ready.index import Query, ReadyIndex
from headrace.ledger.state import Caller, Partition, State
from headrace.ledger.table import facts
from headrace.ledger.table.locating import locate
from headrace.ledger.table.records import Lease
from headrace.ledger.table.rows import Rows, RowSet, compact
from headrace.protocol.commands import Take
from headrace.protocol.replies import Granted


@dataclass(eq=False, slots=True)
class TakeCall:
    """A take, with all that is needed to answer it."""

    state: State
    partition: Partition
    index: ReadyIndex
    caller: Caller
    take: Take
    began: float
    end_held_until: float | None = None  # see `ranks.END_PATIENCE_SECONDS`


def grant(call: TakeCall, rows: Rows, reader: facts.ShardReader | None = None) -> Granted:
    state, partition, caller, take = call.state, call.partition, call.caller, call.take
    serial = state.next_serial
    terms = facts.Leased(
        partition.name, serial, caller.session, caller.call, call.index.task.name, rows, partition.version,
        take.writes, take.partial, take.lease_timeout, reader, call.index.query.fields,
    )  # fmt: skip
    state.record(terms)
    state.record(facts.Answered(*caller, facts.Outcome(serial)))
    lease = state.leases[serial]
    return _describe_lease(partition, lease, take) if reader else _with_lease(describe(partition, take, rows), lease)


def finish(call: TakeCall, rows: Rows) -> Granted:
    """A grant with no lease. It is undone if the caller gives up or dies before it confirms that it has the rows."""
    names, granted = (call.partition.name, call.index.task.name), describe(call.partition, call.take, rows)
    call.state.record(facts.Finished(*names, rows))
    call.state.record(facts.Answered(*call.caller, facts.Outcome(rows=granted.rows, unconfirmed=names)))
    return granted


def repeat(state: State, take: Take, outcome: facts.Outcome) -> Granted | None:
    """The answer to a retry, unless what was granted has gone."""
    if (lease := state.leases.get(outcome.count)) is not None:
        return _describe_lease(state.partitions[lease.terms.partition], lease, take)
    if outcome.rows and (partition := state.partitions.get(take.partition)) is not None:
        readable = partition.having(take.fields, partition.rows & RowSet(outcome.rows))
        return describe(partition, take, [row for row in outcome.rows if row in readable])
    return None


def is_readable(partition: Partition, take: Take, row: int) -> bool:
    """A row may have lost its fields, or its bytes, since it was chosen."""
    cells = (cell for name in take.fields if name in partition.fields for cell in partition.fields[name].segments(row))
    has_fields = partition.having(Query.of(take).fields, RowSet((row,)))
    return bool(has_fields) and not any(chunk.blob.is_lost for chunk, _ in cells)


def _describe_lease(partition: Partition, lease: Lease, take: Take) -> Granted:
    rows, reader, shard = [row for row in lease.terms.rows if row in lease.rows], lease.terms.reader, lease.shard
    for position, row in zip(reader.masked if reader else (), lease.fillers):
        rows.insert(position, row)
    wanted = RowSet(rows)
    if not lease.terms.rows and not all(is_readable(partition, take, row) for row in wanted):
        granted = describe(partition, take, rows, with_plan=False)
        granted.plan = locate({}, rows, take.fields)  # no row is left to stand in for them, so their cells are empty
    else:
        # Without a plan, the client asks for the rows again, and hears which field has been erased.
        granted = describe(partition, take, compact(rows), partition.having(Query.of(take).fields, wanted) == wanted)
    if shard is not None and reader is not None:
        granted.index, granted.masked, granted.micro = reader.index, reader.masked, shard.plan.micro
    return _with_lease(granted, lease)


def _with_lease(granted: Granted, lease: Lease) -> Granted:
    granted.lease, granted.version = lease.terms.lease, lease.terms.version
    if lease.task.max_uses > 1:
        granted.uses = [lease.task.uses.get(row, 0) for row in granted.rows]
    return granted


def describe(partition: Partition, take: Take, rows: Rows, with_plan: bool = True) -> Granted:
    plan = None
    if rows and with_plan and take.read != "nothing":
        plan = locate(partition.fields, rows, take.fields, take.partial)
        if take.read == "shapes":
            plan.spans, plan.homes = [], {}
    return Granted(
        0,
        list(rows),
        partition.version,
        partition.instance,
        partition.keys.read(rows),
        partition.tags.encoded(rows),
        partition.groups.labels(rows),
        partition.stamps.by_row.values(rows),
        plan,
    )
