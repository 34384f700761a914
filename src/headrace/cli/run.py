"""`headrace run`."""

from __future__ import annotations

import os
import signal
from typing import Annotated

import typer

from headrace.errors import InvalidArgument
from headrace.switch import switched


def run(command: Annotated[list[str], typer.Argument(metavar="COMMAND [ARG]...", show_default=False)]) -> None:
    """Run a training job with Headrace in TransferQueue's place.

    Every Python process of the job gets the drop-in, and so do its Ray workers on all nodes. Nothing is installed or
    removed. Example: headrace run bash run_grpo.sh
    """
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, switched(os.environ))
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot run `{command[0]}`: {getattr(error, 'strerror', error)}") from None
