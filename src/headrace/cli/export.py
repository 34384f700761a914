"""`headrace export`."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from headrace.cli.observer import Address, Observer, SecretFile
from headrace.cli.output import replacing
from headrace.cli.text import many, tell
from headrace.errors import InvalidArgument


def export(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The file to write; without PARTITION, a folder.")
    ],
    partition: Annotated[
        str | None, typer.Argument(metavar="[PARTITION]", help="Default: all, each to a file of its own.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read this checkpoint, with no service.")
    ] = None,
    fields: Annotated[
        list[str] | None, typer.Option("--field", "-f", metavar="NAME", help="Only this field. Repeatable.")
    ] = None,
    unpickle: Annotated[
        bool, typer.Option("--unpickle", help="Rebuild pickled objects, which runs their writer's code.")
    ] = False,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Write a partition or a checkpoint to Parquet.

    It consumes nothing, and holds only a few rows' values at a time. Needs `pip install 'headrace[export]'`.
    """
    if find_spec("pyarrow") is None:
        raise InvalidArgument("export needs pyarrow: pip install 'headrace[export]'")
    if checkpoint is not None and address is not None:
        raise InvalidArgument("give --checkpoint or --address, not both")
    with ExitStack() as stack:
        observer = None if checkpoint else stack.enter_context(Observer(address, secret_file))
        from headrace.cli.parquet import Export
        from headrace.cli.sources import Checkpoint, Live

        source = Live(observer, unpickle) if observer else Checkpoint(Path(checkpoint or ""), unpickle)
        files = _in_folder(output, source.partitions()) if partition is None else {partition: output}
        if not files:
            tell("there are no partitions to export")
        for name, path in files.items():
            job = Export(source, name, fields)
            with replacing(path) as file:
                job.write(file)
            tell(f"wrote {many(job.written, 'row')} of `{name}` to {path}")
            if job.gone:
                tell(f"{many(job.gone, 'row')} went during the export; a checkpoint would hold one moment")
            for column, count in job.unread.items():
                hint = "" if unpickle else "; --unpickle reads pickled objects, if you trust their writer"
                tell(f"`{column}` has a placeholder for {many(count, 'value')} that could not be read{hint}")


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
