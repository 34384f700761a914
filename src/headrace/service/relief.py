"""What a write does when it meets a full disk."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from headrace.errors import OutOfSpace
from headrace.store.files import is_full_disk


async def _no_history() -> bool:
    return False


class Relief:
    def __init__(self, reclaim: Callable[[], Awaitable[object]]) -> None:
        self._reclaim = reclaim
        self.shorten_history: Callable[[], Awaitable[bool]] = _no_history  # False if there was none to forget
        self._busy, self._shortenings = asyncio.Lock(), 0

    async def persist(self, write: Callable[[], Awaitable[None]]) -> None:
        """Tries again with the space of what is deleted already, and then with less and less history."""
        reclaimed = False
        while True:
            seen = self._shortenings
            try:
                return await write()
            except OutOfSpace as error:
                if not is_full_disk(error):
                    raise
                async with self._busy:
                    if self._shortenings == seen:  # otherwise another write has made room since this one began
                        if reclaimed and not await self.shorten_history():
                            raise
                        await self._reclaim()
                        self._shortenings += reclaimed
                        reclaimed = True
