"""Holds back what follows from a step until its facts are flushed. Steps taken during one flush share the next."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

log = logging.getLogger("headrace")


class Outbox:
    def __init__(self) -> None:
        self._written = self._flushed = 0  # steps
        self._held: deque[tuple[int, Callable[..., object], tuple[Any, ...]]] = deque()
        self._due = asyncio.Event()

    def note_step(self) -> None:
        """The journal has facts that are not flushed."""
        self._written += 1
        self._due.set()

    def post(self, action: Callable[..., object], *arguments: Any) -> None:
        """Actions run in the order in which they came. One that only reads waits too, or it would show too much."""
        if self._held or self._flushed < self._written:
            self._held.append((self._written, action, arguments))
        else:
            action(*arguments)

    async def drained(self) -> None:
        """Waits for what has been posted so far."""
        self.post((done := asyncio.Event()).set)
        await done.wait()

    async def run(self, flush: Callable[[], Awaitable[None]]) -> None:
        while await self._due.wait():
            self._due.clear()
            written = self._written
            await flush()
            self._flushed = written
            while self._held and self._held[0][0] <= written:
                _, action, arguments = self._held.popleft()
                try:
                    action(*arguments)
                except Exception:  # the others must still go out
                    log.exception("the service failed to send")
