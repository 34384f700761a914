"""The process that runs one user's sampler: it gets requests from the ledger, and answers them in turn."""

from __future__ import annotations

import operator
import os
import pickle
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from headrace.client import lowlevel
from headrace.client.drivers import run
from headrace.client.samplers import Candidates
from headrace.client.session import Options, Session
from headrace.errors import Unavailable
from headrace.protocol import commands
from headrace.protocol.framing import frame
from headrace.protocol.replies import SamplerRequest, Table
from headrace.service.parent import Parent
from headrace.settings import MAX_ROWS_PER_CALL


def _choose(sampler: Any, request: SamplerRequest, session: Session) -> tuple[list[int], bytes]:
    """The rows to lease, and a result for the caller."""

    def describe(partition: str, rows: Sequence[int]) -> Table:
        return run(lowlevel.describe_rows(session, partition, [*rows]))

    if hasattr(sampler, "_answer_request"):  # an adapter for another system's samplers
        chosen, result = sampler._answer_request(request, session)
    else:
        args = msgspec.msgpack.decode(request.args) if request.args else {}
        chosen, result = sampler.sample(Candidates(request, describe), request.batch_size, **args), b""
    try:
        rows = [operator.index(row) for row in (() if chosen is None else chosen)]
        frame(rows)
    except TypeError:
        raise TypeError(f"it returned {chosen!r:.200}, which is not a list of row ids") from None
    if len(rows) > MAX_ROWS_PER_CALL or any(abs(row) >= 2**63 for row in rows):
        raise ValueError("it chose rows that it was not offered")
    return rows, result


def main() -> None:
    parent = Parent()
    service, name, pickled = pickle.load(sys.stdin.buffer)
    parent.when_gone(lambda: os._exit(0))  # the sampler may never return
    try:
        sampler = pickle.loads(pickled)
        sampler = sampler() if isinstance(sampler, type) else sampler
        session = Session(Options(service.address, service.secret))
        run(session.open())
    except Exception as error:
        parent.answer(repr(error).encode())
        return
    parent.answer(b"")
    command = commands.NextSamplerRequest(sampler=name)
    with suppress(Unavailable):
        while True:
            request = run(session.call(command, SamplerRequest))
            command = commands.NextSamplerRequest(sampler=name, answers=request.id)
            try:
                command.rows, command.result = _choose(sampler, request, session)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                command.error = f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"[:4000]


if __name__ == "__main__":
    main()
