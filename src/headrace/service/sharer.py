"""Decides when a store looks for repeated bytes: in the gaps between calls, unless something needs the result."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from headrace.service.turns import in_turns
from headrace.store.blobs import Blob
from headrace.store.sharing import Sharing

TURN_SECONDS = 0.00005  # small beside a call, so that a writer hardly waits for the work on its last put
# A put of many values means milliseconds of work. Its readers come at once, and would vie with that for a core.
MANY_BUFFERS, PAUSE_SECONDS = 256, 0.005


class Sharer:
    def __init__(self, sharing: Sharing, on_progress: Callable[[], None]) -> None:
        self._sharing, self._on_progress = sharing, on_progress
        self.backlog: OrderedDict[int, Iterator[None]] = OrderedDict()  # by blob
        self._scheduled = False

    def add(self, blob: Blob, buffers: list[int]) -> None:
        if buffers and blob.id not in self.backlog:
            self.backlog[blob.id] = self._sharing.share(blob, buffers)
            self._schedule(PAUSE_SECONDS if len(buffers) // 2 >= MANY_BUFFERS else 0)

    def finish_now(self, blobs: Iterable[int]) -> None:
        for _ in self._slices(blobs):
            pass

    async def finish(self, blobs: Iterable[int] | None = None) -> None:
        """These blobs, or all that have been added so far."""
        await in_turns(self._slices(list(self.backlog if blobs is None else blobs)))

    def _slices(self, blobs: Iterable[int]) -> Iterator[None]:
        for blob in blobs:
            while blob in self.backlog:
                self._advance(blob)
                yield

    def _advance(self, blob: int) -> None:
        if next(self.backlog[blob], self) is self:
            del self.backlog[blob]
            self._on_progress()

    def _schedule(self, pause: float = 0) -> None:
        if self.backlog and not self._scheduled:
            self._scheduled, loop = True, asyncio.get_running_loop()
            loop.call_later(pause, self._turn) if pause else loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._scheduled, end = False, time.monotonic() + TURN_SECONDS
        while self.backlog and time.monotonic() < end:
            self._advance(next(iter(self.backlog)))
        self._schedule()
