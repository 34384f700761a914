"""`headrace query`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli import layout
from headrace.cli.observer import Address, SecretFile
from headrace.cli.output import replacing
from headrace.cli.places import (
    DEFAULT_MEMORY,
    CheckpointDir,
    Memory,
    PartitionName,
    StateDir,
    Unpickle,
    open_source,
    require,
)
from headrace.cli.text import many, table, tell
from headrace.cli.tokens import TextNames, Tokenizer, TokenizerName
from headrace.errors import InvalidArgument
from headrace.protocol.cells import VARIES
from headrace.protocol.replies import Table

if TYPE_CHECKING:
    from headrace.cli.sql import Result

_ABOUT_ROWS = {
    "id": "the row's id",
    "key": "its key",
    "group": "its group",
    "version": "the version that it is stamped with",
    "finished": "the tasks that have finished it",
    "open": "its partly written fields",
    "gone_at": "when it went; NULL if it is still there",
    "gone_why": "freed, deleted, cleared, rewound, or dropped: REASON",
}


def query(
    partition: PartitionName,
    sql: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="A query of the table `rows`. Default: list its columns.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .parquet or a .jsonl file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, for scripts.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Print all rows and whole values in the table.")] = False,
    tokenizer: TokenizerName = None,
    text: TextNames = None,
    history: Annotated[bool, typer.Option(help="Include rows that have gone, as far as they are kept.")] = True,
    checkpoint: CheckpointDir = None,
    state_dir: StateDir = None,
    unpickle: Unpickle = False,
    memory: Memory = DEFAULT_MEMORY,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Run DuckDB's SQL over a partition's rows, tags and fields.

    It consumes nothing, and reads only the fields that the query names. Needs `pip install 'headrace[export]'`.
    """
    require("query", "duckdb", "pyarrow")
    if output is not None and (as_json or output.suffix.lower() not in (".parquet", ".jsonl")):
        raise InvalidArgument("give --json or --output, not both" if as_json else "--output ends in .parquet or .jsonl")
    if sql is None and (output or as_json):
        raise InvalidArgument("--output and --json need a query")
    decoder = Tokenizer.of(tokenizer, text)
    with open_source(address, secret_file, checkpoint, state_dir, history=history, unpickle=unpickle) as source:
        from headrace.cli import results
        from headrace.cli.parquet import Export
        from headrace.cli.sql import run

        job = Export(source, partition)
        if sql is None:
            print("\n".join(_columns(job.table, history)))
            return
        with run(job, sql, memory, decoder) as found:
            result = found if decoder is None else results.with_text(found, decoder)
            if output is not None:
                tell(f"wrote {many(_write(result, output), 'row')} to {output}")
            elif as_json:
                sys.stdout.writelines(results.json_lines(result))
            else:
                results.print_table(result, full)
        for remark in job.remarks("query"):
            tell(remark)


def _write(result: Result, path: Path) -> int:
    from headrace.cli import results

    with replacing(path) as file:
        if path.suffix.lower() == ".parquet":
            return results.write_parquet(result, file)
        return sum(bool(file.write(line.encode())) for line in results.json_lines(result))


def _columns(found: Table, history: bool) -> list[str]:
    def meaning(kind: str, name: str) -> str:
        if kind == "field":
            form = found.fields[name]
            shape = ", ".join("any" if size == VARIES else str(size) for size in form.shape)
            return f"field `{name}`: " + (f"{form.dtype} [{shape}]" if form.shape else form.dtype or form.kind)
        return _ABOUT_ROWS[name] if kind == "row" else f"tag `{name}`" if kind == "tag" else f"the length of `{name}`"

    rows = [(name, meaning(*column)) for name, column in layout.for_sql(found, history).items()]
    return table([("COLUMN", "HOLDS"), *rows], "<<")
