"""`headrace why`."""

from __future__ import annotations

from typing import Annotated

import typer

from headrace.cli.observer import Address, Observer, SecretFile
from headrace.cli.places import PartitionName
from headrace.cli.text import plain
from headrace.protocol import commands
from headrace.protocol.replies import Report, Table, Texts


def why(
    partition: PartitionName,
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK_OR_KEY]", help="Default: each of its tasks, or else its stuck keys.")
    ] = None,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Say in plain words what a task is waiting for, or which keys are stuck."""
    with Observer(address, secret_file) as observer:
        if task is None:
            observer.look(commands.Describe(partition=partition, rows=[]), Table)  # its error suggests the near name
            report = observer.look(commands.Status(partition=partition, contents=True), Report)
            texts = [each.why for known in report.status.partitions.values() for each in known.tasks.values()]
            texts += [text for contents in report.contents.values() for text in contents.why]
        else:
            texts = observer.look(commands.Why(partition=partition, task=task), Texts).values
    print("\n".join(map(plain, texts or [f"no task has asked for rows of `{partition}`, and it holds no keys"])))
