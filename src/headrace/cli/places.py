"""The options that say where `query`, `show` and `export` find rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli.observer import Observer
from headrace.errors import InvalidArgument

if TYPE_CHECKING:
    from headrace.cli.sources import Source

PartitionName = Annotated[str, typer.Argument(metavar="PARTITION", help="The partition's name.", show_default=False)]
CheckpointDir = Annotated[
    Path | None, typer.Option("--checkpoint", metavar="DIR", help="Read this checkpoint, with no service.")
]
StateDir = Annotated[
    list[Path] | None,
    typer.Option(
        "--state-dir", metavar="DIR", help="Read a stopped service's state folder. Repeat it for stores' own folders."
    ),
]
Unpickle = Annotated[bool, typer.Option("--unpickle", help="Rebuild pickled objects, which runs their writer's code.")]
Memory = Annotated[
    str, typer.Option(metavar="SIZE", help="What DuckDB may use; beyond it, sorts and joins use temporary files.")
]
DEFAULT_MEMORY = "2GB"


def require(what: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InvalidArgument(f"{what} needs {' and '.join(missing)}: pip install 'headrace[export]'")


@contextmanager
def open_source(
    address: str | None,
    secret_file: Path | None,
    checkpoint: Path | None,
    state_dir: list[Path] | None,
    *,
    history: bool,
    unpickle: bool = False,
) -> Iterator[Source]:
    options = {"--checkpoint": checkpoint, "--state-dir": state_dir or None, "--address": address}
    if len(given := [name for name, value in options.items() if value is not None]) > 1:
        raise InvalidArgument(f"give {given[0]} or {given[1]}, not both")
    if checkpoint is not None:
        from headrace.cli.sources import Checkpoint

        yield Checkpoint(checkpoint, unpickle, history)
    elif state_dir:
        from headrace.cli.stopped import Stopped

        yield Stopped(state_dir, unpickle, history)
    else:
        with Observer(address, secret_file) as observer:
            from headrace.cli.sources import Live

            yield Live(observer, unpickle, history)
