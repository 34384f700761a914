"""The ledger's entrances. Each takes the time, and returns everything that the outside world must now do."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import msgspec

from headrace.errors import Error, InvalidArgument
from headrace.ledger import (
    checks,
    dealing,
    facts,
    hosts,
    partitions,
    reading,
    reporting,
    restoring,
    rules,
    saving,
    writing,
)
from headrace.ledger.granting import describe_again, describe_lease
from headrace.ledger.invariants import validate
from headrace.ledger.lookup import find_rows
from headrace.ledger.records import Caller
from headrace.ledger.room import Room
from headrace.ledger.state import State
from headrace.ledger.totals import Totals
from headrace.ledger.views import Query
from headrace.ledger.waiting import Waits
from headrace.protocol import commands
from headrace.protocol.commands import Command, writes_of
from headrace.protocol.replies import Done, Failed, Reply, Saved, StoreList, Texts
from headrace.protocol.status import StoreStatus
from headrace.protocol.storage import Discard
from headrace.settings import Settings

RETRY_MEMORY_SECONDS = 900.0  # how long the outcomes of a lost client are kept, should it return and retry


class Effects(NamedTuple):
    """To be carried out in this order: a reply must not outrun its facts, nor garbage the replies that read it."""

    facts: list[facts.Fact]
    replies: list[tuple[Caller, Reply]]
    garbage: dict[int, Discard]


class Ledger:
    def __init__(self, settings: Settings | None = None, service: int = 0, now: float = 0.0) -> None:
        self.settings, self.service = settings or Settings(), service
        self.state = State(now)
        self._room = Room(self.state, self.settings.max_rows)
        self.waits = Waits(self.state, self._room, self.settings.samplers)
        self._reloaded = False

    def handle(self, caller: Caller, command: Command, now: float) -> Effects:
        state = self.state
        state.now = now
        self._room.redeem(caller.session, caller.slot)
        try:
            reply = self._dispatch(caller, command)
        except Error as error:
            reply = Failed.of(error)
        if reply is not None:
            self.waits.replies.append((caller, reply))
        for write in writes_of(command):
            if write.blob not in state.blobs.by_id:  # refused, repeated or skipped
                state.blobs.discard(write.blob, write.stores)
        return self.settle()

    def _dispatch(self, caller: Caller, command: Command) -> Reply | None:
        state, kind = self.state, type(command)
        if kind in _QUERIES:
            return _QUERIES[kind](self, command)
        if isinstance(command, commands.Abandon):
            self._abandon(Caller(caller.session, command.slot, command.call), command.finisher)
            return None
        if isinstance(command, commands.SkipBatch):  # safe to repeat
            return dealing.go_on(state, caller.session, command)
        if isinstance(command, commands.NextSamplerRequest):
            self.waits.samplers.listen(caller, command)
            return None
        call, outcome = state.sessions[caller.session].last.get(caller.slot, (-1, None))
        if caller.call < call or (caller.call == call and outcome is None):
            raise InvalidArgument("this call was abandoned")
        repeated = outcome if caller.call == call else None
        if isinstance(command, commands.ReserveSpace) and repeated:
            return Done()  # the put is in already, and its retry only needs to hear so
        if isinstance(command, commands.Take) and repeated and (lease := state.leases.get(repeated.count)):
            return describe_lease(lease, command, lease.partition.bits(Query.of(command).fields))
        if isinstance(command, commands.Take) and repeated and repeated.rows and command.partition in state.partitions:
            return describe_again(state.partitions[command.partition], command, repeated.rows)
        if isinstance(command, (commands.Take, commands.Watch, commands.ReserveSpace, commands.CallSampler)):
            if isinstance(command, commands.Watch) and command.settings is not None:
                partitions.obtain(state, command)
            self.waits.submit(caller, command)
            return None
        reply: Reply | None = repeated
        if reply is None:
            reply = self._load(command) if isinstance(command, commands.Load) else _CHANGES[kind](self, command)
            if isinstance(reply, Done):
                state.record(facts.Answered(*caller, reply))
        if isinstance(command, commands.Advance):
            self.waits.wake_homeless()
        if isinstance(command, commands.Update) and command.describe and isinstance(reply, Done):
            if (partition := state.partitions.get(command.partition)) is not None:
                return reading.table(partition, find_rows(partition, command.rows, missing_ok=True), command.shapes)
        return reply

    def _abandon(self, caller: Caller, finisher: tuple[str, str] | None) -> None:
        self.waits.cancel(caller)
        self._room.redeem(caller.session, caller.slot)
        session = self.state.sessions[caller.session]
        for lease in [lease for lease in session.leases.values() if lease.terms.call == caller.call]:
            rules.revoke(lease, "released")
        call, outcome = session.last.get(caller.slot, (-1, None))
        undone = finisher is not None and call == caller.call and outcome is not None and outcome.rows
        if finisher and outcome and undone and (partition := self.state.partitions.get(finisher[0])):
            rows = rules.ids(find_rows(partition, outcome.rows, missing_ok=True))
            self.state.record(facts.Unfinished(*finisher, rows))
        if undone or call < caller.call:
            self.state.record(facts.Answered(*caller, None))  # the call itself may still be on its way

    def _load(self, command: commands.Load) -> Done:
        for pack in command.packs:
            checks.check_write(self.state, None, pack, 0)
        self._room.require_rows_fit(command.image)
        fact = facts.Loaded(command.image, command.packs)
        self.replay(fact)
        self.state.recorded.append(fact)
        self._reloaded = True
        return Done()

    def cancel(self, caller: Caller, now: float) -> None:
        """The caller's connection has gone, so nobody would hear the answer."""
        self.state.now = now
        self.waits.cancel(caller)
        self.waits.samplers.stop_listening(caller)

    def why(self, caller: Caller, now: float) -> str:
        self.state.now = now
        waiter = self.waits.all.get(caller)
        return self.waits.why(waiter) if waiter else ""

    # Clients and stores come and go

    def attach(self, session: int, worker: str, now: float) -> Effects:
        self.state.now = now
        if session not in self.state.sessions:
            self.state.record(facts.SessionOpened(session, worker))
        self.state.sessions[session].attached = True
        self.state.timers.cancel(("session", session))
        self.state.timers.cancel(("forget", session))
        return self.settle()

    def detach(self, session: int, now: float, how: str = "worker died") -> Effects:
        """`how` is "released" for a client that said goodbye, and will not be back."""
        self.state.now = now
        self._detach(session, how)
        return self.settle()

    def _detach(self, session: int, how: str) -> None:
        state = self.state
        known = state.sessions[session]
        known.attached = False
        for caller in [caller for caller in self.waits.all if caller.session == session]:
            self.waits.cancel(caller)
        self.waits.samplers.session_lost(session)
        self._room.redeem(session)
        for lease in list(known.leases.values()):
            rules.revoke(lease, how)
        if how == "released" or not known.last:
            state.record(facts.SessionClosed(session))
        else:
            state.timers.set(("forget", session), state.now + RETRY_MEMORY_SECONDS)

    def store_joined(self, store: StoreStatus, inventory: Collection[int], now: float) -> Effects:
        self.state.now = now
        hosts.store_joined(self.state, store, inventory)
        return self.settle()

    def store_down(self, store: int, grace: float, now: float) -> Effects:
        self.state.now = now
        hosts.store_down(self.state, store, grace)
        return self.tick(now)

    def copied(self, blob: int, store: int, now: float) -> Effects:
        state, known = self.state, self.state.blobs.by_id.get(blob)
        state.now = now
        if known is None or store not in state.blobs.stores:
            state.blobs.discard(blob, [store])
        elif store not in known.homes:
            state.record(facts.Copied(blob, store))
        return self.settle()

    # Saving and coming back

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(saving.snapshot(self.state, self.service))

    def checkpoint(self) -> tuple[bytes, Saved]:
        image, saved = saving.checkpoint(self.state, self.service)
        return msgspec.msgpack.encode(image), saved

    def restore(self, snapshot: bytes) -> None:
        restoring.restore(self.state, restoring.decode(snapshot))

    def replay(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.Loaded):
            restoring.load(self.state, restoring.decode(fact.image), fact.packs, self.service)
        else:
            self.state.apply(fact)

    def resume(self, now: float) -> None:
        """After a replay: clients and stores have `host_timeout` to come back."""
        state = self.state
        state.now, state.blobs.garbage = now, {}
        state.forget_history()
        state.noted, state.totals = 0, Totals()
        state.touched.clear()
        for session in state.sessions:
            state.timers.set(("session", session), now + self.settings.host_timeout)
        for store in state.blobs.stores:
            hosts.store_down(state, store, self.settings.host_timeout)

    # Time

    def next_deadline(self) -> float | None:
        return self.state.timers.earliest()

    def tick(self, now: float) -> Effects:
        state = self.state
        state.now = now
        for kind, subject, *rest in state.timers.due(now):
            if kind == "waiter":
                self.waits.expire(subject)
            elif kind == "lease":
                rules.revoke(state.leases[subject], "lease timed out")
            elif kind == "store":
                hosts.store_lost(state, subject)
            elif kind == "session":
                self._detach(subject, "host went silent")
            elif kind == "forget":
                state.record(facts.SessionClosed(subject))
            else:
                partition = state.partitions[subject]
                group = partition.groups.by_id[rest[0]]
                rules.drop_groups(partition, [group], group.deadline[1] if group.deadline else "deadline")
            self._wake()  # so that a later timer sees what an earlier one made possible
        return self.settle()

    def _wake(self) -> None:
        state = self.state
        while state.touched:
            name = next(iter(state.touched))
            partition = state.partitions.get(name)
            if partition is not None:
                rules.close_after_seal(partition)
            del state.touched[name]
            self.waits.wake(name, everyone=self._reloaded)
        self._reloaded = False
        if self.waits.admits:
            self.waits.wake_admits()

    def settle(self) -> Effects:
        self._wake()
        return self.drain()

    def drain(self) -> Effects:
        state = self.state
        effects = Effects(state.recorded, self.waits.replies, state.blobs.garbage)
        state.recorded, self.waits.replies, state.blobs.garbage = [], [], {}
        return effects

    def validate(self) -> None:
        validate(self.state)


def _on_state(handler: Callable[[State, Any], Reply]) -> Callable[[Ledger, Any], Reply]:
    return lambda ledger, command: handler(ledger.state, command)


_QUERIES: dict[type, Callable[[Ledger, Any], Reply]] = {
    commands.Open: _on_state(partitions.open_partition),  # safe to repeat
    commands.Get: _on_state(reading.get),
    commands.Segments: _on_state(reading.segments),
    commands.Describe: _on_state(reading.describe),
    commands.List: _on_state(reading.list_rows),
    commands.Changed: _on_state(reading.changed),
    commands.Count: _on_state(reading.count),
    commands.History: lambda ledger, command: reporting.history(ledger.waits, command),
    commands.Status: lambda ledger, command: reporting.status(ledger.waits, command),
    commands.Why: lambda ledger, command: reporting.why(ledger.waits, command),
    commands.Partitions: lambda ledger, _: Texts(list(ledger.state.partitions)),
    commands.Stores: lambda ledger, _: StoreList(list(ledger.state.blobs.stores.values())),
}
_CHANGES: dict[type, Callable[[Ledger, Any], Reply]] = {
    commands.Put: lambda ledger, command: writing.put(ledger._room, command),
    commands.Update: lambda ledger, command: writing.update(ledger._room, command),
    commands.Commit: _on_state(writing.commit),
    commands.Release: _on_state(writing.release),
    commands.Drop: _on_state(writing.drop),
    commands.Delete: _on_state(partitions.delete),
    commands.Erase: _on_state(partitions.erase),
    commands.Reset: _on_state(partitions.reset),
    commands.CloseGroups: _on_state(partitions.close_groups),
    commands.FailGroups: _on_state(partitions.fail_groups),
    commands.Seal: _on_state(partitions.seal),
    commands.Clear: _on_state(partitions.clear),
    commands.Advance: _on_state(partitions.advance),
}
