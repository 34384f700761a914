"""Runs long work on the event loop without holding up the calls that come meanwhile."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

TURN_SECONDS = 0.002


async def in_turns(slices: Iterable[object]) -> None:
    """Iterates to the end. Each step should be short, since a turn can end only between two."""
    end = time.monotonic() + TURN_SECONDS
    for _ in slices:
        if time.monotonic() > end:
            await asyncio.sleep(0)
            end = time.monotonic() + TURN_SECONDS
