"""Moves blobs that only marks or the history keep out of memory, in the background."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from headrace.errors import Error
from headrace.service.saving import SPILL_BATCH_BYTES, Saver
from headrace.service.sharer import Sharer
from headrace.store.blobs import Blob, Store
from headrace.store.sharing import Sharing

log = logging.getLogger("headrace")

PAUSE_SECONDS = 0.02  # so that rows which go one by one are written together
RETRY_SECONDS = 1.0
BATCH_BLOBS = 1024
SURVEY_SECONDS, SURVEY_SHARE = 0.5, 0.01  # the least time between looks at all links, and the most of it spent on them


class Shelver:
    def __init__(
        self, store: Store, sharing: Sharing, sharer: Sharer, saver: Saver, on_progress: Callable[[], None]
    ) -> None:
        self._store, self._sharing, self._sharer, self._saver = store, sharing, sharer, saver
        self._on_progress = on_progress
        self._task: asyncio.Task[None] | None = None
        self._due = False
        self._next_survey = 0.0
        self._complaint = ""

    def wake(self) -> None:
        self._due = True
        if self._store.wholly_kept and (self._task is None or self._task.done()):
            self._task = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        while self._due:
            self._due = False
            try:
                await self._shelve(self._unwanted())
            except Error as error:
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning("rows that only marks or the history keep stay in memory: %s", error)
                self._due = True
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(PAUSE_SECONDS)

    def _unwanted(self) -> deque[Blob]:
        """A blob whose bytes a live row shares is still in use."""
        store, sharing, began = self._store, self._sharing, time.monotonic()
        kept = store.wholly_kept
        lenders = wanted = kept.keys() & sharing.lenders
        if lenders and began < self._next_survey:
            self._due = True
        elif lenders:
            live = (blob for blob in sharing.borrowers if not store.blobs[blob].is_wholly_kept)
            wanted = {source.id for blob in live for source in sharing.sources(blob)}
            self._next_survey = began + max(SURVEY_SECONDS, (time.monotonic() - began) / SURVEY_SHARE)
        return deque(blob for blob in kept.values() if blob.id not in wanted)

    async def _shelve(self, blobs: deque[Blob]) -> None:
        while blobs:
            batch, room = list[Blob](), SPILL_BATCH_BYTES
            while blobs and room > 0 and len(batch) < BATCH_BLOBS:
                if (blob := blobs.popleft()).id in self._store.wholly_kept:  # unless it has gone, or is live again
                    batch.append(blob)
                    room -= 0 if blob.saved else blob.live
            await self._sharer.finish([blob.id for blob in batch])
            async with self._saver.spilling:
                await self._saver.move_out(batch)
            self._on_progress()
