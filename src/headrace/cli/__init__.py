"""The `headrace` command. Each command imports what it needs when it runs, so that all of them start quickly."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Annotated

import typer

import headrace

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headrace {headrace.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Headrace streams samples between the stages of RL post-training."""


if find_spec("headrace.cli.demo"):
    from headrace.cli.demo import demo

    app.command()(demo)


def main() -> None:
    try:
        app(prog_name="headrace")
    except headrace.Error as error:
        raise SystemExit(f"headrace: {error}") from None
