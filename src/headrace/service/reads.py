"""A store's answers to reads, and the pins that keep bytes in place while they are read."""

from __future__ import annotations

import asyncio
import itertools
import logging
import mmap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from headrace.errors import CorruptData, InvalidArgument, NotFound, OutOfSpace, Unavailable
from headrace.protocol import storage
from headrace.protocol.framing import pairs, triples
from headrace.protocol.repeats import leave_out
from headrace.protocol.replies import Delivery, Done, Gone, Reply
from headrace.protocol.windows import Window
from headrace.service.connection import Connection
from headrace.settings import INLINE_READ_BYTES, MIB, format_bytes
from headrace.store.blobs import Blob, Missing, Store
from headrace.store.sharing import Sharing

log = logging.getLogger("headrace")


class Ready(NamedTuple):
    delivery: Delivery
    payload: list[memoryview] | None = None
    then: Callable[[], None] | None = None  # for when the payload has been sent


class _Pin(NamedTuple):
    """While a reader copies, it pins whole blobs. A zero-copy result, which may live long, pins only its extents."""

    owner: Connection
    blobs: set[Blob]
    extents: list[list[int]]
    is_mapped: bool = False


class Reads:
    def __init__(self, store: Store, sharing: Sharing, threads: Executor, on_unpin: Callable[[], None]) -> None:
        self._store, self._sharing, self._threads, self._on_unpin = store, sharing, threads, on_unpin
        self._remote = store.backend is not None and store.backend.shared  # it reads other stores' blobs too
        self._pins: dict[int, _Pin] = {}
        self._serial = itertools.count(1)

    def deliver_now(self, connection: Connection, read: storage.Read) -> Ready | None:
        """The bytes as a payload, or as pinned shared memory. None if that takes a thread, or if some are missing."""
        store = self._store
        if read.strided and not connection.local:
            return None
        try:
            spans, covering, repeats = self._locate(connection, read)
            extents, blobs = store.resolve(spans + covering)
        except (Missing, CorruptData):
            return None
        if store.spilled and not all(blob.resident for blob in blobs):
            return None
        store.pin(blobs)
        if connection.local and (read.strided or sum(sum(each[1::2]) for each in extents) > INLINE_READ_BYTES):
            pin = next(self._serial)
            self._pins[pin] = _Pin(connection, blobs, extents)
            return Ready(Delivery(pin, extents))
        payload = [view for each in extents for view in store.views(each)]
        return Ready(Delivery(repeats=repeats), payload, partial(self._unpin, blobs))

    async def deliver_later(
        self, connection: Connection, read: storage.Read, answer: Callable[..., None]
    ) -> Gone | None:
        """Reads from the backend, and collects strided windows, on a thread."""
        store, job = self._store, _Job(self._store)
        spans, covering, repeats = self._locate(connection, read)
        wanted = [[span for span in triples(each) if span[2]] for each in spans + covering]
        held = [span for each in wanted for span in each if span[0] in store.blobs or not self._remote]
        try:
            blobs = store.resolve(held)[1]
        except Missing:
            return Gone()
        payload = [view for each in wanted[: len(spans)] for view in job.views(each)]
        payload += [job.window(window, each) for (_, window), each in zip(read.strided, wanted[len(spans) :])]
        store.pin(blobs)
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, job.run)
        except BaseException as error:
            self._unpin(blobs)
            if self._remote and isinstance(error, (NotFound, Unavailable)):
                log.warning("%s", error)
                return Gone()  # the reader tries the writer's store next
            raise
        answer(Delivery(repeats=repeats), payload, partial(self._unpin, blobs))
        return None

    def _locate(self, connection: Connection, read: storage.Read) -> tuple[list[list[int]], list[list[int]], list[int]]:
        """Where the bytes of the spans and of the windows really are, and the repeats that the spans leave out."""
        sharing = self._sharing
        spans, covering = (
            list(map(sharing.translate, read.spans)),
            list(map(sharing.translate, _covering(read.strided))),
        )
        if connection.local or read.whole or not sharing.lenders:
            return spans, covering, []
        rest, repeats = leave_out(spans, sharing.lenders)
        return [rest], covering, repeats

    def adopt(self, connection: Connection, command: storage.AdoptPin) -> Reply:
        if (pin := self._pins.get(command.pin)) is None or pin.is_mapped:
            return Gone()
        mapped = [pin.extents[at] for at in command.mapped if at < len(pin.extents)]
        for place, size in (extent for each in mapped for extent in pairs(each)):
            self._store.arena.mapped.hold(place, size)
        self._pins[command.pin] = _Pin(connection, set(), mapped, is_mapped=True)
        self._unpin(pin.blobs)
        return Done()

    def unpin(self, number: int) -> None:
        if (pin := self._pins.pop(number, None)) is not None:
            for place, size in (extent for each in pin.extents for extent in pairs(each)) if pin.is_mapped else ():
                self._store.arena.unmap(place, size)
            self._unpin(pin.blobs)

    def forget(self, connection: Connection) -> None:
        for number in [number for number, pin in self._pins.items() if pin.owner is connection]:
            self.unpin(number)

    def _unpin(self, blobs: Iterable[Blob]) -> None:
        self._store.unpin(blobs)
        self._on_unpin()


class _Job:
    """Hands out views at once, and fills them when it runs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cold: dict[int, list[tuple[int, memoryview]]] = {}
        self._windows: list[tuple[memoryview, Window, list[memoryview]]] = []

    def views(self, spans: Iterable[tuple[int, int, int]]) -> list[memoryview]:
        store, views = self._store, list[memoryview]()
        for blob, offset, size in spans:
            if blob in store.blobs and store.blobs[blob].resident:
                views += store.views(store.extents(store.blobs[blob], offset, size))
            else:
                views.append(_buffer(size))
                self._cold.setdefault(blob, []).append((offset, views[-1]))
        return views

    def window(self, window: Window, spans: Iterable[tuple[int, int, int]]) -> memoryview:
        self._windows.append((_buffer(window.nbytes), window, self.views(spans)))
        return self._windows[-1][0]

    def run(self) -> None:
        for blob, pieces in self._cold.items():
            assert self._store.backend is not None
            self._store.backend.read(blob, pieces)
        for each in self._windows:
            from headrace.store.strided import copy_window

            copy_window(*each)


def _covering(strided: Sequence[tuple[int, Window]]) -> list[list[int]]:
    """For each window, the span from its first byte to its last."""
    if any(window.nbytes > window.reach for _, window in strided):
        raise InvalidArgument("the runs of a window overlap")
    return [[blob, window.offset, window.reach] for blob, window in strided]


def _buffer(size: int) -> memoryview:
    """A large one costs nothing until it is filled, and goes back to the system afterwards."""
    try:
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size >= MIB else bytearray(size))
    except (OSError, OverflowError):
        raise OutOfSpace(f"the store has no memory for a read of {format_bytes(size)}: split it") from None
