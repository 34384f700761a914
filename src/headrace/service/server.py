"""Runs the ledger: feeds it commands and the time, and carries out what it returns."""

from __future__ import annotations

import asyncio
import logging
import mmap
import os
import time
from functools import partial
from typing import Any

from headrace.errors import Error, InternalError, InvalidArgument, OutOfSpace, Unavailable
from headrace.ledger import Caller, Effects, Ledger
from headrace.protocol import commands, storage
from headrace.protocol.commands import Write, writes_of
from headrace.protocol.handshake import Hello
from headrace.protocol.replies import Done, Failed, Granted, NoRoom, Plan, Reply
from headrace.service import calls
from headrace.service.connection import Connection
from headrace.service.fleet import SWEEPS_PER_TIMEOUT, Fleet
from headrace.service.frontdesk import FrontDesk, Visitor
from headrace.service.journal import Journal
from headrace.service.node import StoreNode
from headrace.settings import LONG_WAIT_SECONDS
from headrace.store.blobs import Missing

log = logging.getLogger("headrace")

MAX_IMAGE_BYTES = 2**31
_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Reads like the wall clock, but never jumps."""
    return time.monotonic() + _EPOCH


class Server(FrontDesk):
    def __init__(self, ledger: Ledger, node: StoreNode | None, journal: Journal | None) -> None:
        super().__init__(node)
        self.ledger, self._journal = ledger, journal
        self.fleet = Fleet(node, self._store_left)
        self._loop = asyncio.get_running_loop()
        self._anchors: dict[int, Visitor] = {}
        self._callers: dict[int, set[Visitor]] = {}  # by session
        self._routes: dict[Caller, Visitor] = {}  # of calls that the ledger has yet to answer
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = float("inf")
        self._claims: set[asyncio.Task[None]] = set()
        self._calls = calls.CallLog()
        self._stopped = False
        if node is not None:
            self.carry_out(ledger.store_joined(node.status(), node.inventory(), now()))

    @property
    def edition(self) -> int:
        return self.fleet.edition

    # Sessions

    def admit(self, connection: Connection, hello: Hello) -> Visitor:
        if hello.role == "caller" and hello.session not in self._anchors:
            raise Unavailable("this client's session has ended")
        visitor = super().admit(connection, hello)
        if hello.role == "caller":
            self._callers.setdefault(hello.session, set()).add(visitor)
        elif hello.role == "anchor":
            old, self._anchors[hello.session] = self._anchors.get(hello.session), visitor
            if old is not None:
                old.connection.close()
            self.carry_out(self.ledger.attach(hello.session, hello.worker, now()))
        return visitor

    def leave(self, connection: Connection) -> None:
        visitor = self.visitors.get(connection)
        super().leave(connection)
        self.fleet.release(connection)
        if visitor is None:
            return
        session = visitor.hello.session
        self._callers.get(session, set()).discard(visitor)
        if visitor.call is not None and self._routes.get(caller := _caller(visitor)) is visitor:
            del self._routes[caller]
            self.ledger.cancel(caller, now())
        if self._anchors.get(session) is visitor:
            self._end_session(session, "host went silent" if connection.timed_out else "worker died")

    def _end_session(self, session: int, how: str) -> None:
        del self._anchors[session]
        self._calls.forget(session)
        for visitor in self._callers.pop(session, set()).copy():
            # One that may be copying into shared memory keeps those pages until it hangs up itself.
            if not (self.node and self.node.is_written_by(visitor.connection)):
                visitor.connection.close()
        self.carry_out(self.ledger.detach(session, now(), how))

    def _store_left(self, store: int, connection: Connection) -> None:
        status = self.ledger.state.blobs.stores.get(store)
        if status is None:
            return
        log.warning("the store at %s %s", status.address, "went silent" if connection.timed_out else "has gone")
        # One that keeps its bytes on disk may be restarting; one that is silent has had its time already.
        grace = self.ledger.settings.host_timeout if status.durable and not connection.timed_out else 0.0
        self.carry_out(self.ledger.store_down(store, grace, now()))
        if connection.timed_out and connection.remote_ip is not None:
            for anchor in [a for a in self._anchors.values() if a.connection.remote_ip == connection.remote_ip]:
                anchor.connection.timed_out = True
                anchor.connection.close()

    # Commands

    def for_the_ledger(self, visitor: Visitor, command: Any, payload: int) -> None:
        if isinstance(command, storage.Join):
            return self._join(visitor, command)
        if visitor.hello.session not in self._anchors or visitor.hello.role == "guest":
            if visitor.hello.role == "caller":
                return visitor.connection.close()  # its client begins the session anew, and tries again
            raise InvalidArgument("this connection has no session")
        self.fleet.release(visitor.connection)
        visitor.began = now()
        if payload:
            return self._receive(visitor, command, payload)
        if isinstance(command, commands.Goodbye):
            self._end_session(visitor.hello.session, "released")
            return self.answer(visitor, Done())
        if isinstance(command, commands.Save):
            image, saved = self.ledger.checkpoint()
            self.fleet.keep_for(visitor.connection, set(saved.homes))
            return self.answer(visitor, saved, [memoryview(image)])
        if isinstance(command, commands.Calls):
            return self.answer(visitor, self._calls.read(command.after))
        if isinstance(command, commands.Status):
            self.fleet.refresh_usage(self.ledger.state.blobs.stores)
        return self._claim_and_run(visitor, command)

    def _join(self, visitor: Visitor, command: storage.Join) -> None:
        if self.node is not None and command.store.id == self.node.id:
            raise InvalidArgument("that store is this process's own")
        visitor.connection.send(Done(), visitor.call or 0)
        del self.visitors[visitor.connection]
        self.fleet.join(command.store.id, visitor.connection)
        self.carry_out(self.ledger.store_joined(command.store, set(command.blobs), now()))

    def _receive(self, visitor: Visitor, command: Any, payload: int) -> None:
        """A command's own payload: a checkpoint's image, or values for this process's store."""
        connection, node, writes = visitor.connection, self.node, writes_of(command)
        if isinstance(command, commands.Load) and payload <= MAX_IMAGE_BYTES:
            image = mmap.mmap(-1, payload)  # costs nothing until the bytes really come
            return connection.receive_payload([memoryview(image)], partial(self._load, visitor, command, image))
        if node is None or payload != sum(write.nbytes for write in writes) or any(write.stores for write in writes):
            raise InvalidArgument(f"a payload of {payload} bytes does not belong to this call")
        adds_rows = commands.may_add_rows(command)
        if not node.has_room(payload, overdraw=not adds_rows):
            return self.refuse(visitor, NoRoom(), payload)
        extents: list[int] = []
        for write in writes:
            extents += node.create(connection, write.blob, write.nbytes)[0]
            write.stores = [node.id]
        blobs = [write.blob for write in writes]
        return node.receive(connection, blobs, extents, partial(self._claim_and_run, visitor, command))

    def _load(self, visitor: Visitor, command: commands.Load, image: mmap.mmap) -> None:
        command.image = bytes(image)
        self._claim_and_run(visitor, command)

    def _claim_and_run(self, visitor: Visitor, command: commands.Command) -> None:
        writes = writes_of(command)
        reply = self.fleet.claim_now(writes) if writes else Done()
        if reply is None:
            task = self._loop.create_task(self._claim_elsewhere(visitor, command, writes))
            self._claims.add(task)
            task.add_done_callback(self._claims.discard)
        elif isinstance(reply, Done):
            self._run(visitor, command, writes)
        else:
            self.answer(visitor, reply)

    async def _claim_elsewhere(self, visitor: Visitor, command: commands.Command, writes: list[Write]) -> None:
        reply = await self.fleet.claim(writes)
        if not isinstance(reply, Done):
            self.answer(visitor, reply)
        elif visitor.connection.closed:
            self.fleet.abandon(writes)
        else:
            self._run(visitor, command, writes)

    def _run(self, visitor: Visitor, command: commands.Command, writes: list[Write]) -> None:
        caller = _caller(visitor)
        if caller.session not in self._anchors:  # it ended while the bytes were on their way
            self.fleet.abandon(writes)
            return visitor.connection.close()
        if self._journal is not None:
            try:
                self._journal.make_room(command, visitor.connection.last_body)
            except OutOfSpace as error:
                self.fleet.abandon(writes)
                return self.answer(visitor, Failed.of(error))
        if not isinstance(command, commands.Abandon):
            self._routes[caller] = visitor
        try:
            effects = self.ledger.handle(caller, command, now())
        except Exception as error:
            log.exception("the ledger failed on %s", type(command).__name__)
            self.ledger.cancel(caller, now())
            self.ledger.waits.replies.append((caller, Failed.of(InternalError(f"the ledger failed: {error!r}"))))
            effects = self.ledger.drain()
        began = visitor.began
        self.carry_out(effects)
        if type(command) in calls.KINDS:  # after the reply, so that the caller does not wait for this
            for who, reply in effects.replies:
                if who is caller:
                    self._calls.note(caller.session, visitor.hello.worker, command, reply, began, now())
        return None

    # Effects

    def stop(self) -> None:
        """The loop may turn a few more times after the state folder has been given up."""
        self._stopped = True

    def carry_out(self, effects: Effects) -> None:
        if self._stopped:
            return
        if effects.facts and self._journal is not None:
            try:
                self._journal.append(effects.facts)
            except Error as error:
                # Memory is now ahead of the disk. Nobody has been told, so stopping here loses nothing promised.
                log.critical("%s; stopping", error)
                os._exit(1)
        for caller, reply in effects.replies:
            if (visitor := self._routes.pop(caller, None)) is not None:
                self._reply(visitor, reply)
        for store, order in effects.garbage.items():
            self.fleet.discard(store, order)
        if self._journal is not None and self._journal.overgrown:
            self._journal.compact()
        deadline = self.ledger.next_deadline()
        if deadline is not None and deadline < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm_at = deadline
            self._alarm = self._loop.call_later(min(deadline - now(), 86400.0), self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, float("inf")
        self.carry_out(self.ledger.tick(now()))

    def _reply(self, visitor: Visitor, reply: Reply) -> None:
        """Sends the bytes along if this process has them all, which saves the reader a trip."""
        plan, node = reply.plan if isinstance(reply, Granted) else reply, self.node
        if isinstance(plan, Plan) and plan.homes and node and all(node.id in homes for homes in plan.homes.values()):
            try:
                delivery = node.deliver(visitor.connection, plan.spans)
            except Missing:
                delivery = None
            if delivery is not None:
                plan.delivery, plan.spans, plan.homes = delivery[0], [], {}
                return self.answer(visitor, reply, *delivery[1:])
        return self.answer(visitor, reply)

    def sweep(self) -> None:
        super().sweep()
        self.fleet.sweep(self.ledger.state.blobs.stores)

    def why(self, visitor: Visitor) -> str:
        interval = self.ledger.settings.host_timeout / SWEEPS_PER_TIMEOUT
        due = max(1, round(min(LONG_WAIT_SECONDS, 2 * self.ledger.settings.host_timeout) / interval))
        return self.ledger.why(_caller(visitor), now()) if visitor.open_sweeps == due else ""


def _caller(visitor: Visitor) -> Caller:
    return Caller(visitor.hello.session, visitor.slot, visitor.call or 0)
