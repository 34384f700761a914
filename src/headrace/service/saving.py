"""Writes blobs to a store's backend, to keep them safe or to make room."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from headrace.service.relief import Relief
from headrace.settings import MIB
from headrace.store.backend import Pieces
from headrace.store.blobs import Blob, Store
from headrace.store.sharing import Sharing

SPILL_BATCH_BYTES = 16 * MIB
WRITERS = 32  # most only wait, and this many can share a flush


class Saver:
    def __init__(self, store: Store, sharing: Sharing) -> None:
        self._store, self._sharing, self._threads = store, sharing, ThreadPoolExecutor(WRITERS)
        self.relief = Relief(self.reclaim)
        self._busy: dict[Blob, asyncio.Future[None]] = {}  # blobs that are being written, or prepared for that
        self.spilling = asyncio.Lock()

    def is_idle(self, blobs: Iterable[Blob]) -> bool:
        return self._busy.keys().isdisjoint(blobs)

    def save_now(self, blobs: Iterable[Blob]) -> None:
        """Blocks. They must be idle."""
        self._write(self._contents(blobs))

    async def save(self, blobs: list[Blob]) -> None:
        await self.relief.persist(partial(self._save, blobs))

    async def reclaim(self) -> None:
        if self._store.backend is not None:
            await asyncio.get_running_loop().run_in_executor(self._threads, self._store.backend.reclaim)

    async def _save(self, blobs: list[Blob]) -> None:
        while writes := {self._busy[blob] for blob in blobs if blob in self._busy}:
            await asyncio.wait(writes)
        contents = self._contents(blobs)
        blobs = [blob for blob, _, _ in contents]
        self._store.pin(blobs)
        write = asyncio.get_running_loop().run_in_executor(self._threads, self._write, contents)
        self._busy.update(dict.fromkeys(blobs, write))
        try:
            await write
        finally:
            for blob in blobs:
                del self._busy[blob]
            self._store.unpin(blobs)

    async def spill(self, target: int) -> None:
        """Moves the coldest blobs out until memory in use is down to `target`, or nothing more can go."""
        store = self._store
        async with self.spilling:
            while (excess := min(store.arena.used - target, SPILL_BATCH_BYTES)) > 0:
                batch = []
                for blob in (blob for blob in store.coldest_first() if not blob.pins):
                    batch.append(blob)
                    if (excess := excess - blob.live) <= 0:
                        break
                if not batch:
                    return
                await self.move_out(batch)

    async def move_out(self, blobs: list[Blob]) -> None:
        try:
            await self.save(blobs)
        finally:
            for blob in blobs:
                if blob.saved:
                    self._store.evict(blob)

    def evict_kept(self, target: int) -> None:
        """As `spill`, for a durable store, but only of blobs with kept bytes. They need no writing."""
        store = self._store
        while store.arena.used > target:
            if (blob := next((each for each in store.kept_first() if each.saved and not each.pins), None)) is None:
                return
            store.evict(blob)

    def _contents(self, blobs: Iterable[Blob]) -> list[tuple[Blob, Pieces, bytes]]:
        unsaved = (blob for blob in blobs if not blob.saved and not blob.freed)
        return [(blob, self._store.contents(blob), self._sharing.notes(blob.id)) for blob in unsaved]

    def _write(self, contents: list[tuple[Blob, Pieces, bytes]]) -> None:
        assert self._store.backend is not None
        for blob, pieces, notes in contents:
            self._store.backend.write(blob.id, blob.size, pieces, notes)
            blob.saved = True
