"""`headrace export`."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from headrace.cli import layout
from headrace.cli.observer import Address, SecretFile
from headrace.cli.output import replacing
from headrace.cli.places import DEFAULT_MEMORY, CheckpointDir, Memory, StateDir, Unpickle, open_source, require
from headrace.cli.text import many, tell
from headrace.errors import InvalidArgument, NotFound
from headrace.protocol.replies import Table


def export(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The file to write; without PARTITION, a folder.")
    ],
    partition: Annotated[
        str | None, typer.Argument(metavar="[PARTITION]", help="Default: all, each to a file of its own.")
    ] = None,
    checkpoint: CheckpointDir = None,
    state_dir: StateDir = None,
    fields: Annotated[
        list[str] | None, typer.Option("--field", "-f", metavar="NAME", help="Only this field. Repeatable.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only the rows that meet this condition, as in `query`.")
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="Include rows that have gone, as far as they are kept.")
    ] = False,
    unpickle: Unpickle = False,
    memory: Memory = DEFAULT_MEMORY,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Write a partition or a checkpoint to Parquet.

    It consumes nothing, and holds only a few rows' values at a time. Needs `pip install 'headrace[export]'`.
    """
    require("export", "pyarrow")
    if where is not None:
        require("--where", "duckdb")
    with open_source(address, secret_file, checkpoint, state_dir, history=history, unpickle=unpickle) as source:
        from headrace.cli.parquet import Export

        files = _in_folder(output, source.partitions()) if partition is None else {partition: output}
        if not files:
            tell("there are no partitions to export")
        for name, path in files.items():
            job = Export(source, name)
            columns, rows = layout.for_export(job.table, _chosen(fields, job.table, name), history), job.table.rows
            if where is not None:
                from headrace.cli.sql import matching_rows

                rows = matching_rows(job, where, memory)
            with replacing(path) as file:
                written = job.write(file, columns, rows)
            tell(f"wrote {many(written, 'row')} of `{name}` to {path}")
            for remark in job.remarks("export"):
                tell(remark)


def _chosen(fields: list[str] | None, table: Table, partition: str) -> list[str]:
    from headrace.ledger.commands.lookup import near

    for name in fields or ():
        if name not in table.fields:
            raise NotFound(f"there is no field `{name}` in `{partition}`{near(name, table.fields)}")
    return list(dict.fromkeys(fields or table.fields))


def _in_folder(folder: Path, partitions: list[str]) -> dict[str, Path]:
    try:
        folder.expanduser().mkdir(parents=True, exist_ok=True)
        limit = os.pathconf(folder.expanduser(), "PC_NAME_MAX")
    except OSError as error:
        raise InvalidArgument(f"cannot make the folder {folder}: {error.strerror}") from None
    files = {name: folder / _file_name(name, limit) for name in partitions}
    for name, path in files.items():
        # The user named only the folder, and may well keep a train.parquet of their own in it.
        if os.path.lexists(path.expanduser()) and not _is_export(path.expanduser(), name):
            raise InvalidArgument(f"{path} exists and is not an export of `{name}`; move it, or choose another folder")
    return files


def _file_name(partition: str, limit: int) -> str:
    """A name that is too long is cut, and ends with a hash. `quote` leaves no `+`, so the two kinds never clash."""
    if len(name := f"{quote(partition, safe='')}.parquet") <= limit:
        return name
    ending = f"+{hashlib.sha256(partition.encode()).hexdigest()[:16]}.parquet"
    encoding = sys.getfilesystemencoding()
    start = re.sub(r"[^\w-]", "_", partition).encode(encoding, "ignore")[: limit - len(ending)]
    return start.decode(encoding, "ignore") + ending


def _is_export(path: Path, partition: str) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(OSError, pa.ArrowException):
        if path.is_file():
            schema = pq.read_schema(path)
            return (schema.metadata or {}).get(b"partition") == partition.encode() and schema.names[0].endswith("_id")
    return False
