"""All that the ledger knows, and how each fact changes it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from headrace.ledger import facts
from headrace.ledger.blobs import Blobs
from headrace.ledger.partition import Partition
from headrace.ledger.records import DROPPED, Counter, Deal, Dealer, Lease, Row, Session, Share
from headrace.ledger.timers import Timers
from headrace.ledger.totals import Totals
from headrace.protocol.status import Event

HISTORY_EVENTS = 20_000
HISTORY_IDS = 500_000  # so that large batches make the history shorter, not larger


class State:
    def __init__(self, now: float = 0.0) -> None:
        self.now = self.started = now
        self.partitions: dict[str, Partition] = {}
        self.counters: dict[str, Counter] = {}
        self.sessions: dict[int, Session] = {}
        self.leases: dict[int, Lease] = {}
        self.blobs = Blobs()
        self.timers = Timers()
        self.next_row = 0
        self.next_serial = 1  # leases and instances of partitions
        self.loaded_at = 0  # leases with a lower serial are from before the latest load
        self.history: deque[Event] = deque()
        self._history_ids = 0
        self.noted = 0  # events, those that the history has forgotten included
        self.totals = Totals()
        self.recorded: list[facts.Fact] = []  # since whoever runs the ledger last took them
        self.touched: dict[str, None] = {}  # partitions whose waiters deserve another look

    def record(self, fact: facts.Fact) -> None:
        self.apply(fact)
        self.recorded.append(fact)

    def apply(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.PartitionFact):
            if isinstance(fact, facts.Configured) and fact.partition not in self.partitions:
                self.partitions[fact.partition] = Partition(self, fact.partition, fact.instance)
                self.next_serial = max(self.next_serial, fact.instance + 1)
            partition = self.partitions[fact.partition]
            self.touch(partition)
            _ON_PARTITION[type(fact)](self, partition, fact)
        else:
            _ON_STATE[type(fact)](self, fact)

    def touch(self, partition: Partition) -> None:
        partition.changes += 1
        self.touched[partition.name] = None

    def note(self, what: str, partition: Partition, rows: list[int], **more: Any) -> None:
        self.remember(Event(self.now, what, partition.name, rows, **more))

    def remember(self, event: Event) -> None:
        self.noted += 1
        history = self.history
        history.append(event)
        self._history_ids += len(event.rows)
        while len(history) > HISTORY_EVENTS or (self._history_ids > HISTORY_IDS and len(history) > 1):
            self._history_ids -= len(history.popleft().rows)

    def forget_history(self) -> None:
        self.history.clear()
        self._history_ids = 0

    def worker(self, session: int) -> str:
        known = self.sessions.get(session)
        return known.worker if known else "a client that has gone"


def _added(state: State, partition: Partition, fact: facts.Added) -> None:
    count = fact.rows.count * fact.rows.repeat
    state.next_row = fact.first + count
    state.note("emitted" if fact.emitter else "put", partition, [fact.first], count=count, task=fact.emitter or "")
    partition.add(fact)


def _wrote(state: State, partition: Partition, fact: facts.Wrote) -> None:
    names = ", ".join(column.name for column in fact.write.columns)
    state.note("appended" if fact.append else "wrote", partition, fact.rows, detail=names)
    partition.write(fact)


def _succeeded(state: State, partition: Partition, fact: facts.Succeeded) -> None:
    rows, bits = partition.find(fact.rows), -1 if fact.fields is None else partition.bits(fact.fields)
    for row in rows:
        row.heirs |= bits
    partition.refresh(rows)


def _finished(state: State, partition: Partition, fact: facts.Finished) -> None:
    if fact.skipped is None:
        state.note("finished", partition, fact.rows, task=fact.task)
    partition.finish(partition.task(fact.task), partition.find(fact.rows), fact.skipped)


def _unfinished(state: State, partition: Partition, fact: facts.Unfinished) -> None:
    rows = list(partition.rows.values()) if fact.rows is None else partition.find(fact.rows)
    state.note("reset", partition, fact.rows or [], task=fact.task or "")
    partition.unfinish(rows, list(partition.tasks.values()) if fact.task is None else [partition.task(fact.task)])


def _removed(state: State, partition: Partition, fact: facts.Removed) -> None:
    state.note("removed" if fact.reason is None else "dropped", partition, fact.rows, detail=fact.reason or "")
    partition.remove(partition.find(fact.rows), fact.reason, fact.groups)


def _evicted(state: State, partition: Partition, fact: facts.Evicted) -> None:
    state.note("dropped", partition, fact.rows, detail="evicted")
    partition.tally_drop("evicted", len(fact.rows))
    partition.remove(rows := partition.find(fact.rows), None)
    for row in rows:
        row.state = DROPPED  # so that a commit skips it, as it does any other dropped row


def _regenerated(state: State, partition: Partition, fact: facts.Regenerated) -> None:
    state.note("regenerated", partition, fact.rows)
    partition.regenerate(partition.find(fact.rows))


def _set_aside(state: State, partition: Partition, fact: facts.SetAside) -> None:
    state.note("set aside", partition, fact.rows)
    partition.set_aside(partition.find(fact.rows))


def _groups_closed(state: State, partition: Partition, fact: facts.GroupsClosed) -> None:
    for name in fact.forget:
        del partition.groups.forbidden[name]
    for group in [partition.groups.by_id[group] for group in fact.groups]:
        partition.groups.close(group)
        for view in partition.views:
            view.refresh_group(group)


def _groups_forbidden(state: State, partition: Partition, fact: facts.GroupsForbidden) -> None:
    for name in fact.names:
        partition.groups.forbid(name, fact.reason, partition.settings.group_size or float("inf"))
    partition.dropped_groups[partition.reason_label(fact.reason)] += len(fact.names)


def _deadline_set(state: State, partition: Partition, fact: facts.DeadlineSet) -> None:
    for group in fact.groups:
        partition.groups.set_deadline(partition.groups.by_id[group], fact.seconds, fact.reason)


def _enrolled(state: State, partition: Partition, fact: facts.Enrolled) -> None:
    for group in map(partition.groups.by_id.__getitem__, fact.groups):
        partition.groups.enroll(group)
        partition.refresh(group.rows)


def _step_closed(state: State, partition: Partition, fact: facts.StepClosed) -> None:
    partition.groups.closed_step = None if fact.task is None else (partition.version, fact.task)


def _filter_ended(state: State, partition: Partition, fact: facts.FilterEnded) -> None:
    partition.set_filter_ended(partition.filter_ended | partition.task(fact.task).bit)


def _sealed(state: State, partition: Partition, fact: facts.Sealed) -> None:
    partition.sealed = True


def _cleared(state: State, partition: Partition, fact: facts.Cleared) -> None:
    state.note("cleared", partition, [])
    for task in partition.tasks.values():
        for lease in list(task.leases.values()):
            end_lease(state, lease)
    partition.dismantle()
    del state.partitions[partition.name]


def _advanced(state: State, partition: Partition, fact: facts.Advanced) -> None:
    state.note("advanced", partition, [], detail=str(fact.version))
    partition.counter.value = fact.version
    for sharer in partition.counter.partitions.values():
        state.touch(sharer)


def _dealt(state: State, partition: Partition, fact: facts.Dealt) -> None:
    task = partition.task(fact.task)
    dealer = task.dealers.setdefault(fact.ticket, Dealer(len(fact.shares)))
    deal = dealer.deals[fact.index] = Deal(dealer, fact.index, fact.peers, fact.keep)
    dealer.next_index = max(dealer.next_index, fact.index + 1)
    for plan in fact.shares:
        rows = partition.find(plan.rows)
        share = Share(deal, plan, rows + partition.find(plan.fill), len(rows), partition.version)
        deal.shares.append(share)
        _keep_readable(share.rows)
        partition.hold(task, rows, share)


def _dealing_ended(state: State, partition: Partition, fact: facts.DealingEnded) -> None:
    partition.task(fact.task).dealers.setdefault(fact.ticket, Dealer(fact.size)).ends[fact.where] = fact.index


def _went_on(state: State, partition: Partition, fact: facts.WentOn) -> None:
    task = partition.task(fact.task)
    deal = task.dealers[""].deals[fact.index]
    if fact.reader not in (had := deal.shares[fact.rank].had):
        had.append(fact.reader)
    if fact.rows and len(deal.shares) * deal.peers == 1:  # else another may have seen the end already
        deal.dealer.ends.clear()
    partition.hand_back(task, partition.find(fact.rows))
    partition.retire(deal)


def _dissolved(state: State, partition: Partition, fact: facts.Dissolved) -> None:
    task = partition.task(fact.task)
    for deal in list(task.dealers.pop(fact.ticket).deals.values()):
        due = [row for share in deal.shares for row in share.own_rows if task.held.get(row.id) is share]
        partition.retire(deal, force=True)
        partition.hand_back(task, due)


def _leased(state: State, partition: Partition, fact: facts.Leased) -> None:
    task, seat = partition.task(fact.task), fact.seat
    share = None if seat is None else task.dealers[seat.ticket].deals[seat.index].shares[seat.rank]
    rows = [partition.rows.get(row) or partition.removed[row] for row in fact.rows]
    masked = [share.rows[position] for position in seat.masked] if share and seat else []
    lease = begin_lease(state, partition, fact, rows, share, masked)
    state.note("leased", partition, fact.rows, task=fact.task, worker=state.worker(fact.session))
    if seat is None or share is None:
        partition.hold(task, rows, lease)
    else:
        share.plan = replace(share.plan, masked=seat.masked)
        share.had.append((fact.session, seat.peer))
        share.deal.dealer.sessions.add(fact.session)
        partition.retire(share.deal)
    stamps = [row.stamp for row in rows if row.stamp is not None]
    if stamps:
        task.max_staleness_seen = max(task.max_staleness_seen, fact.version - min(stamps))


def begin_lease(
    state: State, partition: Partition, terms: facts.Leased, rows: list[Row], share: Share | None, masked: list[Row]
) -> Lease:
    task = partition.task(terms.task)
    lease = Lease(terms, partition, task, dict(zip(terms.rows, rows)), state.now, share, masked)
    state.leases[terms.lease] = task.leases[terms.lease] = state.sessions[terms.session].leases[terms.lease] = lease
    state.next_serial = max(state.next_serial, terms.lease + 1)
    _keep_readable(rows)
    if share is not None:
        share.readers += 1
        _keep_readable(masked)
    if terms.timeout is not None:
        state.timers.set(("lease", terms.lease), state.now + terms.timeout)
    return lease


def _keep_readable(rows: Sequence[Row]) -> None:
    for row in rows:
        row.holds += 1


def _unleased(state: State, fact: facts.Unleased) -> None:
    lease = state.leases[fact.lease]
    partition, share, seat = lease.partition, lease.share, lease.terms.seat
    state.touch(partition)
    rows = list(map(lease.rows.pop, fact.rows))
    worker = state.worker(lease.session)
    state.note(fact.how, partition, fact.rows, task=lease.task.name, worker=worker, began=lease.began)
    unfinished = [row for row in rows if lease.owns(row)]
    if fact.how in facts.BLAMED:
        for row in unfinished:
            row.tries += 1
    lease.task.extends |= fact.how == "extended"
    due = unfinished or not lease.terms.rows  # a share of masked rows alone must keep its rank in step too
    if unfinished and (share is None or fact.how == "extended"):
        partition.hand_back(lease.task, unfinished)
    elif due and share and seat and fact.how in facts.GIVEN_UP and (lease.session, seat.peer) in share.had:
        share.had.remove((lease.session, seat.peer))  # the share stays reserved for whoever plays this rank next
    partition.let_go(rows)
    if not lease.rows:
        end_lease(state, lease)


def end_lease(state: State, lease: Lease) -> None:
    serial = lease.terms.lease
    del state.leases[serial], lease.task.leases[serial], state.sessions[lease.session].leases[serial]
    lease.task.busy_seconds += state.now - lease.began
    state.totals.task(lease.task.name).busy_seconds += state.now - lease.began
    if lease.share is not None:
        lease.share.readers -= 1
        lease.partition.let_go(lease.masked_rows)
    if lease.terms.timeout is not None:
        state.timers.cancel(("lease", serial))


def _answered(state: State, fact: facts.Answered) -> None:
    state.sessions[fact.session].last[fact.slot] = (fact.call, fact.outcome)


def _session_opened(state: State, fact: facts.SessionOpened) -> None:
    state.sessions[fact.session] = Session(fact.session, fact.worker)


def _session_closed(state: State, fact: facts.SessionClosed) -> None:
    del state.sessions[fact.session]


def _store_joined(state: State, fact: facts.StoreJoined) -> None:
    known = state.blobs.stores.get(fact.store.id)
    state.blobs.stores[fact.store.id] = replace(fact.store, stored_bytes=known.stored_bytes if known else 0)


def _blobs_lost(state: State, fact: facts.BlobsLost) -> None:
    for blob in fact.blobs:
        state.blobs.remove_home(state.blobs.by_id[blob], fact.store)
    if fact.store_too:
        del state.blobs.stores[fact.store]


_ON_PARTITION: dict[type, Callable[[State, Partition, Any], None]] = {
    facts.Configured: lambda _, partition, fact: partition.configure(fact.settings),
    facts.Added: _added,
    facts.Wrote: _wrote,
    facts.CellsClosed: lambda _, partition, fact: partition.close_cells(partition.find(fact.rows), fact.fields),
    facts.Erased: lambda _, partition, fact: partition.erase(
        partition.find(fact.rows), map(partition.field, fact.fields)
    ),
    facts.Tagged: lambda _, partition, fact: partition.tag(fact),
    facts.Succeeded: _succeeded,
    facts.Finished: _finished,
    facts.Unfinished: _unfinished,
    facts.Removed: _removed,
    facts.Evicted: _evicted,
    facts.Regenerated: _regenerated,
    facts.SetAside: _set_aside,
    facts.GroupsClosed: _groups_closed,
    facts.GroupsForbidden: _groups_forbidden,
    facts.DeadlineSet: _deadline_set,
    facts.Enrolled: _enrolled,
    facts.StepClosed: _step_closed,
    facts.FilterEnded: _filter_ended,
    facts.Sealed: _sealed,
    facts.Cleared: _cleared,
    facts.Advanced: _advanced,
    facts.Dealt: _dealt,
    facts.DealingEnded: _dealing_ended,
    facts.WentOn: _went_on,
    facts.Dissolved: _dissolved,
    facts.Leased: _leased,
}
_ON_STATE: dict[type, Callable[[State, Any], None]] = {
    facts.Unleased: _unleased,
    facts.Answered: _answered,
    facts.SessionOpened: _session_opened,
    facts.SessionClosed: _session_closed,
    facts.StoreJoined: _store_joined,
    facts.BlobsLost: _blobs_lost,
    facts.Copied: lambda state, fact: state.blobs.add_home(state.blobs.by_id[fact.blob], fact.store),
}
