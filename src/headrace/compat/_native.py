"""The few ledger commands that these layers need and `Partition` has no method for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from headrace.client import taking
from headrace.client.batch import Batch
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.client.session import R, expect
from headrace.client.take_request import take_request
from headrace.errors import StaleHandle
from headrace.protocol import commands
from headrace.protocol.replies import Ended, Granted, Reply


def call(partition: Partition, command: commands.Command, expected: type[R]) -> R:
    return run(partition._call(command, expected))


def poll(
    partition: Partition, task: str, fields: Iterable[str], batch_size: int | None = None, **options: Any
) -> Batch | None:
    """A take that gives an empty batch rather than wait. None at the end of the stream."""
    terms = take_request(partition, task, fields, batch_size, **options)
    terms.command.poll = True
    return run(taking.take(terms, Batch))


def peek(partition: Partition, task: str | None, **terms: Any) -> Granted:
    """What a take with these terms could have, with nothing leased."""
    command = commands.Take(partition=partition.name, task=task, peek=True, **{"read": "nothing", **terms})
    reply = call(partition, command, Reply)
    if isinstance(reply, Ended):
        raise StaleHandle(f"`{partition.name}` was cleared during the wait")
    return expect(reply, Granted)
