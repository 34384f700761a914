"""Applies each fact. Those about one table's data are carried out in `table/`, and the rest here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from headrace.ledger.state.partition import Partition
from headrace.ledger.state.sessions import Session
from headrace.ledger.table import facts, progress
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.context import Context
from headrace.ledger.table.records import Lease, RankShard, VersionCounter
from headrace.ledger.table.rows import Rows, RowSet
from headrace.protocol.options import PartitionSettings

MAX_READS = 8  # see `Task.reads`


class State(Context):
    def __init__(self, now: float = 0.0) -> None:
        super().__init__(now)
        self.started = now
        self.partitions: dict[str, Partition] = {}
        self.counters: dict[str, VersionCounter] = {}
        self.counter_changes = 0  # counts whatever may have given a partition another version
        self.rewinds = 0  # of tasks
        self.sessions: dict[int, Session] = {}
        self.leases: dict[int, Lease] = {}
        self.next_serial = 1  # leases and instances of partitions
        self.loaded_at = 0  # leases with a lower serial are from before the latest load
        self.freeing: deque[Iterator[None]] = deque()  # what cleared partitions and removed marks have yet to let go of
        self.recorded: list[facts.Fact] = []  # since whoever runs the ledger last took them
        self.touched: dict[str, None] = {}  # partitions whose waiters deserve another look

    def record(self, fact: facts.Fact) -> None:
        self.recorded.append(fact)
        self.apply(fact)

    def apply(self, fact: Any) -> None:
        if (change := _ON_PARTITION.get(type(fact))) is not None:
            self.touch(partition := self.partitions[fact.partition])
            change(partition, fact)
        else:
            _ON_STATE[type(fact)](self, fact)

    def touch(self, partition: Partition) -> None:
        partition.changes += 1
        self.touched[partition.name] = None

    def worker(self, session: int) -> str:
        known = self.sessions.get(session)
        return known.worker if known else "a client that has gone"

    def is_attached(self, session: int) -> bool:
        return session in self.sessions and self.sessions[session].attached

    # Partitions

    def configure(self, name: str, settings: PartitionSettings, instance: int) -> Partition:
        if name not in self.partitions:
            self.partitions[name] = Partition(self, name, instance)
            self.next_serial = max(self.next_serial, instance + 1)
        self.touch(partition := self.partitions[name])
        partition.configure(settings)
        if settings.versions is not None:
            partition.counter = self.counters.setdefault(settings.versions, VersionCounter())
            partition.counter.partitions[name] = None
        self.counter_changes += 1
        return partition

    def close(self, name: str) -> Partition:
        """Takes a partition away, but leaves its bytes as they are."""
        self.touch(partition := self.partitions[name])
        for task in partition.tasks.values():
            for lease in list(task.leases.values()):
                self._end_lease(lease)
        for group in list(partition.groups.deadlines):
            partition.groups.cancel_deadline(group)
        partition.indexes.discard_all()
        partition.cleared = True
        del partition.counter.partitions[name], self.partitions[name]
        return partition

    def cell_maps(self) -> Iterator[CellMap]:
        """All that need bytes, once nothing is left in `freeing`."""
        for partition in self.partitions.values():
            yield from partition.fields.values()
        yield from self.past.cell_maps()

    def settle_past(self) -> None:
        """Call before reading the archives or the log."""
        if self.past.archives or self.past.log:
            self.free_all()

    def free_slice(self) -> None:
        if self.freeing and next(self.freeing[0], self) is self:
            self.freeing.popleft()

    def free_all(self) -> None:
        while self.freeing:
            self.free_slice()

    def _cleared(self, fact: facts.Cleared) -> None:
        self.partitions[fact.partition].note("cleared", ())
        self.freeing.append(self.close(fact.partition).dismantle(fact.when))

    def _advanced(self, fact: facts.Advanced) -> None:
        partition = self.partitions[fact.partition]
        partition.note("advanced", (), detail=str(fact.version))
        for each in map(self.partitions.__getitem__, partition.counter.partitions):
            self.touch(each)
            if each.is_catching_up:
                each.indexes.discard_all()  # what their rules hold back depends on the version
        partition.counter.value = fact.version
        self.counter_changes += 1

    # The past

    def unmark(self, name: str) -> None:
        self.freeing.append(self.past.remove_mark(name))

    def _history_limited(self, fact: facts.HistoryLimited) -> None:
        self.past.history_bytes = fact.nbytes

    def _history_forgotten(self, fact: facts.HistoryForgotten) -> None:
        self.free_all()
        self.past.forget(fact.rows)

    # Leases

    def _leased(self, fact: facts.Leased) -> None:
        self.touch(partition := self.partitions[fact.partition])
        task, reader = partition.task(fact.task), fact.reader
        partition.note("leased", fact.rows, task.name, self.worker(fact.session))
        if reader is None:
            progress.hold(partition, task, fact.rows, self.begin_lease(fact, None, ()))
        else:
            series = task.series[reader.series]
            shard = series.batches[reader.index].shards[reader.rank]
            own = shard.rows
            self.begin_lease(fact, shard, reader.fillers or [own[position] for position in reader.masked])
            shard.masked = reader.masked
            shard.fetched_by.append((fact.session, reader.peer))
            series.sessions.add(fact.session)
            series.players[reader.rank] = fact.session
            partition.retire(shard.batch)
        if fact.fields is not None and fact.fields not in task.reads:
            task.reads = [*task.reads, fact.fields][-MAX_READS:]
        if (stamp := partition.stamps.oldest(fact.rows)) is not None:
            task.max_staleness_seen = max(task.max_staleness_seen, fact.version - stamp)

    def begin_lease(self, terms: facts.Leased, shard: RankShard | None, fillers: Rows) -> Lease:
        partition = self.partitions[terms.partition]
        task = partition.task(terms.task)
        lease = Lease(terms, task, RowSet(terms.rows), self.now, shard, fillers)
        self.leases[terms.lease] = task.leases[terms.lease] = self.sessions[terms.session].leases[terms.lease] = lease
        self.next_serial = max(self.next_serial, terms.lease + 1)
        partition.pins.increment(lease.rows)
        if shard is not None:
            shard.leases[lease] = None
            partition.pins.increment(RowSet(fillers))
        if terms.timeout is not None:
            self.timers.set(("lease", terms.lease), self.now + terms.timeout)
        return lease

    def _returned(self, fact: facts.Returned) -> None:
        lease, rows = self.leases[fact.lease], RowSet(fact.rows)
        self.touch(partition := self.partitions[lease.terms.partition])
        task, shard, reader = lease.task, lease.shard, lease.terms.reader
        partition.note(fact.how, fact.rows, task.name, self.worker(lease.session), "", lease.began)
        unfinished = lease.owned(fact.rows) if task.held.intersect(rows) else ()
        for listener in partition.listeners if fact.how in facts.BLAMED else ():
            listener.rows_failed(unfinished)
        task.extends |= fact.how == "extended"
        due = unfinished or not lease.terms.rows  # a shard of masked rows alone must keep its rank in step too
        if unfinished and (shard is None or fact.how == "extended"):
            progress.hand_back(partition, task, unfinished)
        elif (
            due and shard and reader and fact.how in facts.GIVEN_UP and (lease.session, reader.peer) in shard.fetched_by
        ):
            shard.fetched_by.remove((lease.session, reader.peer))  # it stays reserved for whoever plays this rank next
            task.series_changes += 1
        lease.rows -= rows
        partition.unpin(rows)
        if not lease.rows:
            self._end_lease(lease)

    def _end_lease(self, lease: Lease) -> None:
        serial, task = lease.terms.lease, lease.task
        del self.leases[serial], task.leases[serial], self.sessions[lease.session].leases[serial]
        task.busy_seconds += self.now - lease.began
        self.totals.task(task.name).busy_seconds += self.now - lease.began
        if lease.shard is not None:
            del lease.shard.leases[lease]
            self.partitions[lease.terms.partition].unpin(RowSet(lease.fillers))
        if lease.terms.timeout is not None:
            self.timers.cancel(("lease", serial))

    # Clients and stores

    def _answered(self, fact: facts.Answered) -> None:
        self.sessions[fact.session].last[fact.slot] = (fact.call, fact.outcome)

    def _session_opened(self, fact: facts.SessionOpened) -> None:
        self.sessions[fact.session] = Session(fact.session, fact.worker)

    def _store_joined(self, fact: facts.StoreJoined) -> None:
        known = self.blobs.stores.get(fact.store.id)
        stored, kept = (known.stored_bytes, known.kept_bytes) if known else (0, 0)
        self.blobs.stores[fact.store.id] = replace(fact.store, stored_bytes=stored, kept_bytes=kept)
        self.blobs.relieved.add(fact.store.id)

    # A replay frees a cleared partition at once, so these two may name blobs that it no longer has.

    def _blobs_lost(self, fact: facts.BlobsLost) -> None:
        for blob in filter(None, map(self.blobs.by_id.get, fact.blobs)):
            self.blobs.remove_home(blob, fact.store)
        if fact.store_too:
            del self.blobs.stores[fact.store]
            self.blobs.relieved.add(fact.store)

    def _copied(self, fact: facts.Copied) -> None:
        if (blob := self.blobs.by_id.get(fact.blob)) is not None:
            self.blobs.add_home(blob, fact.store)


_ON_PARTITION: dict[type, Callable[[Partition, Any], object]] = {
    facts.Added: Partition.add,
    facts.Written: Partition.write,
    facts.CellsClosed: Partition.close_cells,
    facts.Erased: Partition.erase,
    facts.Tagged: Partition.tag,
    facts.ReplacedByEmit: Partition.replace,
    facts.Removed: Partition.remove,
    facts.PolicyDecided: Partition.apply_decision,
    facts.BatchPassed: Partition.pass_batch,
    facts.Finished: progress.finish,
    facts.Unfinished: progress.unfinish,
    facts.Regenerated: progress.regenerate,
    facts.SetAside: progress.set_aside,
    facts.FilterEnded: progress.end_filter,
    facts.Sealed: progress.seal,
    facts.GroupsClosed: progress.close_groups,
    facts.GroupsForbidden: progress.forbid_groups,
    facts.DeadlineSet: progress.set_deadline,
    facts.BatchReserved: progress.reserve_batch,
    facts.SeriesEnded: progress.end_series,
    facts.BatchSkipped: progress.skip_batch,
    facts.SeriesDiscarded: progress.discard_series,
}
_ON_STATE: dict[type, Callable[[State, Any], object]] = {
    facts.Configured: lambda state, fact: state.configure(fact.partition, fact.settings, fact.instance),
    facts.Cleared: State._cleared,
    facts.Advanced: State._advanced,
    facts.Leased: State._leased,
    facts.Returned: State._returned,
    facts.Answered: State._answered,
    facts.SessionOpened: State._session_opened,
    facts.SessionClosed: lambda state, fact: state.sessions.pop(fact.session),
    facts.StoreJoined: State._store_joined,
    facts.BlobsLost: State._blobs_lost,
    facts.Copied: State._copied,
    facts.BatchGiven: lambda state, fact: state.past.log.append(fact.batch),
    facts.Unmarked: lambda state, fact: state.unmark(fact.name),
    facts.HistoryLimited: State._history_limited,
    facts.HistoryForgotten: State._history_forgotten,
}
