"""Serves the folders that no store has come back for, from the ledger's process, until their rows have gone."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from headrace.errors import Error
from headrace.protocol import handshake
from headrace.service import layout
from headrace.service.connection import Connection
from headrace.service.folder import StateFolder, read_identity
from headrace.service.server import Server
from headrace.service.store_process import StoreProcess
from headrace.settings import MAX_REQUEST_BYTES

log = logging.getLogger("headrace")

CHECK_SECONDS = 1.0  # at most; a short `host_timeout` shortens it


class Orphans:
    """A store whose folder is in the pool is not lost when it is down, since its bytes are still within reach."""

    def __init__(
        self, server: Server, state_dir: Path, retire: Callable[[StateFolder, ExitStack], Awaitable[StoreProcess]]
    ) -> None:
        self._server, self._ledger, self._state_dir, self._retire = server, server.ledger, state_dir, retire
        self._timeout = server.ledger.settings.host_timeout
        self._pause = min(CHECK_SECONDS, self._timeout / 4)
        self._folders: dict[int, Path] = {}  # by store
        self._rescues: dict[int, asyncio.Task[None]] = {}  # by store, while it is down
        self._served: dict[int, ExitStack] = {}  # by store: what closes it
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = threading.Event()

    def wait_for(self, store: int, grace: float, silent: bool = False) -> float:
        """The seconds that a store which is down has to come back. `grace` is what it would have without the pool."""
        with suppress(Error):  # it may be in the pool for all we know, and the rescue says what is wrong
            if self._find(store) is None:
                return grace
        if store not in self._served:
            self._rescues[store] = self._spawn(self._rescue(store, silent))
        return math.inf

    def stop(self) -> None:
        self._stopped.set()
        for task in self._tasks:
            task.cancel()
        for cleanup in list(self._served.values()):  # now, since the process may end before the tasks run again
            cleanup.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _find(self, store: int) -> Path | None:
        problem = None
        if store not in self._folders:
            for folder in set(layout.pooled_folders(self._state_dir)).difference(self._folders.values()):
                try:
                    self._folders[read_identity(folder).store] = folder
                except Error as error:
                    problem = error
        if problem is not None and store not in self._folders:
            raise problem
        return self._folders.get(store)

    def _is_waited_for(self, store: int) -> bool:
        """False once it is back, or has been back and a later rescue has begun."""
        status = self._ledger.state.blobs.stores.get(store)
        return status is not None and not status.up and self._rescues.get(store) is asyncio.current_task()

    async def _rescue(self, store: int, silent: bool) -> None:
        await asyncio.sleep(0 if silent else self._timeout / 2)  # a real store is better: it has a host of its own
        complaint = ""
        while self._is_waited_for(store):
            self._server.step(self._ledger.store_down, store, math.inf)  # a replay of the journal resets the timer
            try:
                path = self._find(store)
                if path is not None and path.exists():
                    if (folder := await self._take(path)) is not None:
                        return await self._serve(folder)
                    problem = f"a process is using {path}, but has not joined; end it if it cannot"
                elif self._state_dir.exists():
                    break
                else:
                    problem = f"{self._state_dir} cannot be seen"
            except (Error, OSError) as error:
                problem = str(error)
            if silent:  # it is frozen or cut off, and has had its time already
                break
            await asyncio.sleep(self._pause)
            if problem != complaint and self._is_waited_for(store):
                log.warning("still waiting for a store's rows: %s", complaint := problem)
        if self._is_waited_for(store):
            self._server.step(self._ledger.store_down, store, 0.0)
        return None

    async def _take(self, path: Path) -> StateFolder | None:
        """In a thread of its own, since a pool would make many folders wait in turn for their owners' silence."""
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(layout.take_one, [path], self._stopped)
            try:
                return await asyncio.wrap_future(job)
            except asyncio.CancelledError:
                if not job.cancelled() and job.exception() is None and (folder := job.result()) is not None:
                    folder.owner.release()
                raise

    async def _serve(self, folder: StateFolder) -> None:
        store, server = folder.identity.store, self._server
        with ExitStack() as cleanup:
            self._served[store] = cleanup
            cleanup.callback(self._served.pop, store)
            cleanup.enter_context(folder)
            parts = cleanup.enter_context(ExitStack())
            retired = await self._retire(folder, parts)
            log.warning("no store has come for %s, so the ledger's process serves its rows", folder.path)
            while True:
                if store not in server.registry.peers:
                    await retired.join(self._connect())
                await asyncio.sleep(self._pause)
                if self._is_empty(retired):
                    break
            server.step(self._ledger.store_down, store, 0.0)
            if (peer := server.registry.peers.get(store)) is not None:
                peer.connection.close()
            del self._folders[store], self._rescues[store]
            parts.close()
            folder.remove()

    def _is_empty(self, retired: StoreProcess) -> bool:
        """The store must agree with the ledger, because a checkpoint may yet read bytes whose rows have gone."""
        status = self._ledger.state.blobs.stores.get(retired.node.id)
        return status is None or not (status.stored_bytes or retired.node.store.blobs)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        connection = Connection(ours, lambda *_: None)
        connection.max_body = MAX_REQUEST_BYTES
        self._server.admit(connection, handshake.Hello(handshake.VERSION, b"", None))
        return theirs
