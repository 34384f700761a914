"""The process that `serve` starts. Settings come on stdin, to keep the secret out of the arguments."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from contextlib import suppress

import msgspec

from headrace.errors import Error
from headrace.protocol.handshake import Started
from headrace.protocol.replies import Failed
from headrace.service.process import run
from headrace.settings import Settings

_owner_pipe = os.dup(1)
os.dup2(2, 1)  # so that whatever a library prints is not taken for the report


def _report(started: Started | None, failed: Failed | None = None) -> None:
    os.write(_owner_pipe, msgspec.json.encode((started, failed)) + b"\n")


def main() -> None:
    logging.basicConfig(format="headrace: %(message)s")
    owner, settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[int, Settings])
    # The pipe closes with the owner, unless a forked child of its holds it open; the pidfd has no such gap.
    owner_fds = [0]
    with suppress(OSError, AttributeError):
        owner_fds.append(os.pidfd_open(owner))
    try:
        asyncio.run(_serve(settings, tuple(owner_fds)))
    except Error as error:
        _report(None, Failed.of(error))
        sys.exit(1)


async def _serve(settings: Settings, owner_fds: tuple[int, ...]) -> None:
    await run(settings, _report, owner_fds)
    os._exit(0)  # all is on disk already, and taking millions of rows apart would only delay the owner


main()
