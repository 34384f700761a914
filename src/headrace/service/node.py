"""A store as its clients and the ledger see it: room, uploads and claims."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from headrace.errors import Error, InternalError, InvalidArgument, OutOfSpace, Timeout
from headrace.protocol import storage
from headrace.protocol.replies import Done, Failed, Gone, NoRoom, Reply, Reserved, Surveyed
from headrace.protocol.status import StoreStatus
from headrace.service.connection import Connection
from headrace.service.reads import Reads
from headrace.service.saving import Saver
from headrace.service.sharer import Sharer
from headrace.service.shelving import Shelver
from headrace.settings import INLINE_BYTES, format_bytes
from headrace.store.blobs import Blob, Store
from headrace.store.files import is_full_disk
from headrace.store.sharing import Sharing

log = logging.getLogger("headrace")

IDLE_SECONDS = 600.0  # freed pages are kept for longer than a training step, then given back
SPILL_FROM, SPILL_TO = 0.85, 0.7  # of the capacity
REPORT_SECONDS = 0.02  # from a change that the ledger cannot count until it hears of it
CROWDED_SECONDS = 20.0  # how long a write to a spilling store waits for the writes and reads that hold its memory

Answer = Callable[..., None]  # takes a reply, and optionally a payload and a callback for when that is sent


class StoreNode:
    def __init__(self, store: Store, status: StoreStatus, fsync: bool) -> None:
        self.store, self._status, self._fsync = store, status, fsync
        self.id = status.id
        self._shared = store.backend is not None and store.backend.shared
        self._owners: dict[int, Connection] = {}  # of blobs not yet claimed
        self._filling: dict[int, Connection] = {}  # blobs that a payload is streaming into
        self._progress = asyncio.Event()
        self._threads = ThreadPoolExecutor(8)  # made now: importing it later would need a descriptor
        self._sharing = Sharing(store)
        self.sharer = Sharer(self._sharing, self._changed)
        self._saver = Saver(store, self._sharing)
        self.relief = self._saver.relief
        self._shelver = Shelver(store, self._sharing, self.sharer, self._saver, self._changed)
        self.reads = Reads(store, self._sharing, self._threads, self._changed)
        self.on_usage: Callable[[StoreStatus], None] = lambda _: None
        self._report: asyncio.TimerHandle | None = None
        self._reported_uncounted = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_write = 0.0
        self._writes = 0

    def status(self) -> StoreStatus:
        status, arena = self._status, self.store.arena
        status.memory_bytes, status.resident_bytes = arena.used, arena.resident
        status.spilled_bytes, status.kept_room_bytes = self.store.spilled, self.store.kept_room
        status.saved_bytes, status.pinned_bytes = self._sharing.saved, arena.mapped.kept
        self._reported_uncounted = bool(status.saved_bytes or status.pinned_bytes)
        return status

    def inventory(self) -> list[int]:
        return [blob.id for blob in self.store.blobs.values() if blob.claimed]

    def spawn(self, work: Coroutine[Any, Any, Any], answer: Answer) -> None:
        """Answers with what the work returns or raises."""

        async def run() -> None:
            try:
                reply = await work
            except Error as error:
                reply = Failed.of(error)
            except Exception as error:
                log.exception("the store failed")
                reply = Failed.of(InternalError(f"the store failed: {error!r}"))
            if reply is not None:
                answer(reply)

        task = asyncio.get_running_loop().create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Clients

    def handle(self, connection: Connection, command: storage.StoreCommand, payload: int, answer: Answer) -> None:
        if isinstance(command, storage.Unpin):
            self.reads.unpin(command.pin)
        elif isinstance(command, storage.Read):
            if (ready := self.reads.deliver_now(connection, command)) is not None:
                answer(*ready)
            else:
                self.spawn(self.reads.deliver_later(connection, command, answer), answer)
        elif isinstance(command, storage.Upload):
            self._upload(connection, command, payload, answer)
        elif isinstance(command, storage.Reserve):
            if command.overdraw and self._status.spills:
                self.spawn(self._reserve_after_spilling(connection, command), answer)
            else:
                answer(self._reserve(connection, command))
        elif isinstance(command, storage.Filled):
            if self._owners.get(command.blob) is connection:
                self.spawn(self._filled(self.store.blobs[command.blob], command.buffers), answer)
            else:
                answer(Done())
        elif isinstance(command, storage.Survey):
            answer(self.survey(command))
        else:
            answer(self.reads.adopt(connection, command))

    def forget(self, connection: Connection) -> None:
        """A writer that has gone leaks no bytes, and a reader pins none."""
        for table in (self._owners, self._filling):
            for blob in [blob for blob, owner in table.items() if owner is connection]:
                del table[blob]
                self._sharing.free(blob)
        self.reads.forget(connection)
        self._changed()

    def is_written_by(self, connection: Connection) -> bool:
        return connection.local and connection in self._owners.values()

    def has_room(self, nbytes: int, overdraw: bool) -> bool:
        store = self.store
        if store.kept_room and self._status.durable:
            self._saver.evict_kept(store.capacity - nbytes)
        if store.arena.used + nbytes > store.ceiling:
            return False
        # Live rows that lie only on disk count against the budget, unless the disk is meant as an overflow.
        elsewhere = store.spilled - store.kept_room if self._status.durable and not self._status.spills else 0
        return overdraw or store.arena.used + elsewhere + nbytes <= store.capacity

    def create(self, connection: Connection, blob: int, nbytes: int) -> tuple[list[int], list[int]]:
        made = self.store.create(blob, nbytes)
        self._owners[blob] = connection
        self._writes += 1
        return made

    def _reserve(self, connection: Connection, command: storage.Reserve, why: str = "") -> Reply:
        if self.has_room(command.nbytes, command.overdraw):
            return Reserved(*self.create(connection, command.blob, command.nbytes))
        if not command.overdraw:
            return NoRoom()
        store = self.store
        raise OutOfSpace(
            f"{format_bytes(command.nbytes)} more would take the store at {self._status.address} past its ceiling of "
            f"{format_bytes(store.ceiling)}, with {format_bytes(store.arena.used)} in use"
            + (why or "; raise capacity_bytes or ceiling_bytes, or set spill_dir")
        )

    async def _reserve_after_spilling(self, connection: Connection, command: storage.Reserve) -> Reply | None:
        why = ", none of which can spill while it is being written or read"
        given_up = time.monotonic() + (math.inf if command.patience is None else command.patience)
        try:
            await self._spill(self.store.capacity - command.nbytes)
            deadline = min(time.monotonic() + CROWDED_SECONDS, given_up)
            while await self._waited_for_others(connection, command.nbytes, deadline):
                await self._spill(self.store.capacity - command.nbytes)
        except Error as error:
            if command.new_rows and not self.has_room(command.nbytes, overdraw=False):
                raise OutOfSpace(f"the store at {self._status.address} is full, and {error}") from None
            why = f", and {error}"
        else:
            if time.monotonic() >= given_up and not self.has_room(command.nbytes, overdraw=True):
                raise Timeout(
                    f"the store at {self._status.address} has {format_bytes(self.store.arena.used)} in use{why}"
                )
        return None if connection.closed else self._reserve(connection, command, why)

    async def _waited_for_others(self, connection: Connection, nbytes: int, deadline: float) -> bool:
        """False if there is room, or no sense in waiting for it."""
        if connection.closed or self.has_room(nbytes, overdraw=True):
            return False
        own = sum(self.store.blobs[blob].live for blob, owner in self._owners.items() if owner is connection)
        if own + nbytes > self.store.ceiling:
            return False
        self._progress.clear()
        try:
            return await asyncio.wait_for(self._progress.wait(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            return False

    def _upload(self, connection: Connection, command: storage.Upload, payload: int, answer: Answer) -> None:
        reserved = self.store.blobs[command.blob] if self._owners.get(command.blob) is connection else None
        if payload != command.nbytes or (reserved and (reserved.size != payload or not reserved.resident)):
            raise InvalidArgument(f"an upload of {command.nbytes} bytes came with {payload}")
        if reserved is not None:
            extents = self.store.extents(reserved, 0, payload)
        elif self.has_room(payload, command.overdraw):
            extents = self.create(connection, command.blob, payload)[0]
        else:
            connection.skip_payload(partial(answer, NoRoom()))
            return
        self.receive(connection, [command.blob], extents, partial(answer, Done()))

    def receive(self, connection: Connection, blobs: list[int], extents: list[int], then: Callable[[], None]) -> None:
        """Fills blobs from the payload. Until then, nobody can claim or free them under the socket."""
        for blob in blobs:
            self._filling[blob] = self._owners.pop(blob)

        def filled() -> None:
            for blob in blobs:
                self._owners[blob] = self._filling.pop(blob)
            then()

        connection.receive_payload(self.store.views(extents), filled)

    # The ledger

    def claim_now(self, claims: dict[int, list[int]]) -> Reply | None:
        """`claims` has each blob's buffers. None if it would block; then `claim` does it."""
        if not all(blob in self._owners for blob in claims):
            return Gone()
        blobs = [self.store.blobs[blob] for blob in claims]
        for blob in blobs:
            self._share(blob, claims[blob.id])
        if self._shared:
            return None
        if self._status.durable:
            if self._fsync or sum(blob.size for blob in blobs) > INLINE_BYTES:
                return None
            self.sharer.finish_now(claims)
            if not self._saver.is_idle(needed := self._with_sources(blobs)) or any(
                each.size > INLINE_BYTES for each in needed if not each.saved
            ):
                return None
            try:
                self._saver.save_now(needed)
            except Error as error:
                if is_full_disk(error):
                    return None
                self.discard(storage.Discard(blobs=list(claims)))
                return Failed.of(error)
        for blob in blobs:
            del self._owners[blob.id]
        self._claimed(blobs)
        return Done()

    async def claim(self, claims: dict[int, list[int]]) -> Reply:
        if (reply := self.claim_now(claims)) is not None:
            return reply
        blobs = [self.store.blobs[blob] for blob in claims]
        for blob in claims:
            del self._owners[blob]
        try:
            await self.sharer.finish(claims)
            await self._saver.save(self._with_sources(blobs))
        except Error as error:
            self.discard(storage.Discard(blobs=list(claims)))
            return Failed.of(error)
        self._claimed(blobs)
        return Done()

    def _claimed(self, blobs: list[Blob]) -> None:
        store = self.store
        for blob in blobs:
            store.claim(blob)
        self._changed()
        if self._status.spills and store.arena.used > SPILL_FROM * store.capacity and not self._saver.spilling.locked():
            self.spawn(self._spill(int(SPILL_TO * store.capacity)), lambda failed: log.warning("%s", failed.message))

    def discard(self, order: storage.Discard) -> None:
        for blob, ranges in order.ranges.items():
            self._sharing.trim(blob, ranges)
        for blob in order.blobs:
            if blob not in self._filling:
                self._owners.pop(blob, None)
                self.sharer.backlog.pop(blob, None)
                self._sharing.free(blob)
        for blob, nbytes in order.kept.items():
            self.store.keep(blob, nbytes)
        if self.store.wholly_kept and self._status.has_disk:
            self._shelver.wake()
        self._changed()

    async def reclaim(self) -> Reply:
        await self._saver.reclaim()
        return Done()

    def survey(self, order: storage.Survey) -> Surveyed:
        blobs = filter(None, map(self.store.blobs.get, order.blobs))
        return Surveyed([self._sharing.outline(blob) for blob in blobs if not self._sharing.is_gone(blob)])

    async def make_room(self, nbytes: int) -> None:
        """As far as spilling can."""
        if self._status.spills:
            await self._spill(self.store.capacity - nbytes)

    def _share(self, blob: Blob, buffers: list[int]) -> None:
        if not self._shared:  # other stores read a shared backend directly, and could not follow a link
            self.sharer.add(blob, buffers)

    async def _spill(self, target: int) -> None:
        if self.store.arena.used > target:
            await self.sharer.finish()
        await self._saver.spill(target)

    def _with_sources(self, blobs: list[Blob]) -> list[Blob]:
        """A blob is safe on disk only when those whose bytes it shares are too."""
        return list({source for blob in blobs for source in self._sharing.sources(blob.id)}.union(blobs))

    async def _filled(self, blob: Blob, buffers: list[int]) -> Reply:
        self._share(blob, buffers)
        await self.sharer.finish([blob.id])
        self.store.allow_spill(blob)
        self._changed()
        return Done()

    # Usage

    def _changed(self) -> None:
        """Some bytes may have become free, or free to spill."""
        self._progress.set()
        # Otherwise the ledger's own count is right.
        uncounted = self._sharing.saved or self.store.arena.mapped.kept or self._reported_uncounted
        if uncounted and self._report is None:
            self._report = asyncio.get_running_loop().call_later(REPORT_SECONDS, self._report_usage)

    def _report_usage(self) -> None:
        self._report = None
        self.on_usage(self.status())

    def rest(self, now: float) -> None:
        """Called now and then. Gives freed pages back once nothing has been written for a long time."""
        if self._writes:
            self._writes, self._last_write = 0, now
        elif now - self._last_write > IDLE_SECONDS:
            self.store.arena.shrink_to(0)
