"""Runs a user's SQL over a partition. The columns that it needs are copied to a temporary file, which DuckDB reads."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cli import layout
from headrace.cli.layout import fold
from headrace.cli.mentions import Mentions
from headrace.cli.parquet import Export
from headrace.cli.text import BadQuery
from headrace.cli.tokens import Tokenizer
from headrace.errors import Error, InvalidArgument, OutOfSpace
from headrace.ledger.commands.lookup import near

TABLE = "rows"
BATCH_ROWS = 256
# The last of several must give rows. A PIVOT counts as one of the others, and a SELECT.
_QUERIES, _PREPARATIONS = {"SELECT", "MULTI"}, {"CREATE"}


class Result(NamedTuple):
    schema: pa.Schema  # a column of JSON text has `encoding: json` in its metadata
    batches: Iterator[pa.RecordBatch]


@contextmanager
def run(job: Export, sql: str, memory: str, tokenizer: Tokenizer | None = None) -> Iterator[Result]:
    columns = layout.for_sql(job.table, job.history)
    tables = list(dict.fromkeys([TABLE, fold(job.partition).replace("\0", "")]))
    with _scratch() as folder, _explained(list(columns)), _connect(folder, memory) as database:
        mentions = Mentions(_parse(database, sql), tables)
        needed = {name: column for name, column in columns.items() if column == layout.ID or mentions.needs(name)}
        path, stored = folder / "rows.parquet", {name: f"c{at}" for at, name in enumerate(needed)}
        with _writing(folder), path.open("wb") as file:
            # Parquet's statistics leave NaN out, so DuckDB would skip rows that have it.
            rows = job.table.rows[: mentions.first_rows()]
            job.write(
                file, dict(zip(stored.values(), needed.values())), rows, write_statistics=False, use_dictionary=False
            )
        schema = pq.read_schema(path)
        values = {name: own + ("::JSON" if is_json(schema.field(own)) else "") for name, own in stored.items()}
        listed = [name for name in columns if name in needed or mentions.excludes(name)]
        select = ", ".join(f"{values.get(name, 'NULL')} AS {quoted(name)}" for name in listed)
        pattern = re.sub(r"[*?[]", r"[\g<0>]", str(path)).replace("'", "''")
        for table in tables:
            source = f"read_parquet('{pattern}', hive_partitioning = false)"
            database.execute(f"CREATE VIEW {quoted(table)} AS SELECT {select} FROM {source}")
        if tokenizer is not None:
            database.create_function("detokenize", tokenizer.decode, [duckdb.list_type("BIGINT")], "VARCHAR")
        yield _result(database.sql(sql))


def matching_rows(job: Export, condition: str, memory: str) -> list[int]:
    name = next(iter(layout.for_sql(job.table, job.history)))
    with run(job, f"SELECT {name} FROM {TABLE} WHERE (\n{condition}\n)", memory) as result:
        chosen = {row for batch in result.batches for row in batch.column(0).to_pylist()}
    return [row for row in job.table.rows if row in chosen]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def is_json(field: pa.Field) -> bool:
    return bool((field.metadata or {}).get(b"encoding") == b"json")


@contextmanager
def _scratch() -> Iterator[Path]:
    with _writing(Path(tempfile.gettempdir())):
        folder = tempfile.TemporaryDirectory(prefix="headrace-query-")
    with folder as name:
        yield Path(name)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise OutOfSpace(f"cannot write to {folder}: {error.strerror or error}; TMPDIR names another place") from None


def _connect(folder: Path, memory: str) -> duckdb.DuckDBPyConnection:
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        database = duckdb.connect(config={**settings, "memory_limit": memory, "temp_directory": str(folder / "spill")})
    except duckdb.Error as error:
        raise InvalidArgument(f"--memory takes a size such as 8GB: {error}") from None
    database.execute("SET enable_progress_bar = false")
    database.execute("SET enable_external_file_cache = false")  # it would keep the whole temporary file in memory
    database.execute("SET python_enable_replacements = false")  # else a table's name could mean a variable here
    return database


def _parse(database: duckdb.DuckDBPyConnection, sql: str) -> dict[str, object] | None:
    """None where DuckDB has no tree to give, as for a PIVOT."""
    if "\0" in sql or re.search("[\ud800-\udfff]", sql):
        raise InvalidArgument("the query is not valid text")
    kinds = [statement.type.name for statement in database.extract_statements(sql)]
    if not kinds or kinds[-1] not in _QUERIES or not set(kinds[:-1]) <= _PREPARATIONS:
        raise InvalidArgument(f"expected one query, such as SELECT count(*) FROM {TABLE}")
    [(tree,)] = database.execute("SELECT json_serialize_sql(?::VARCHAR)", [sql]).fetchall()
    try:
        [statement] = json.loads(tree).get("statements", [None])
    except RecursionError:
        return None
    return dict(statement) if statement else None


@contextmanager
def _explained(columns: list[str]) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        lines = [line for line in str(error).splitlines() if line]
        if missing := re.search(r'(?:Referenced column|a column named|Column) "(.*?)"(?: not| in|$)', lines[0]):
            # DuckDB's own candidates come from only those columns that the query names.
            lines = [line for line in lines if not line.startswith("Candidate bindings")]
            alike = [name for name in columns if fold(missing[1]) in fold(name)][:5]
            hint = f" (did you mean {' or '.join(f'`{name}`' for name in alike)}?)" if alike else ""
            lines.append(
                f"there is no column `{missing[1]}`{hint or near(missing[1], columns)}; "
                "`headrace query PARTITION` lists them"
            )
        elif re.match("Catalog Error: Table with name", lines[0]):
            lines = [lines[0], f"the table is `{TABLE}`"]
        elif re.match("Catalog Error: .* detokenize ", lines[0]):
            lines = ["detokenize needs --tokenizer"]
        elif isinstance(error, duckdb.OutOfMemoryException):
            lines = [lines[0], "allow the query more with --memory"]
        raise BadQuery("\n".join(lines)) from None


def _result(found: duckdb.DuckDBPyRelation) -> Result:
    kinds = list(map(str, found.types))
    reader = (getattr(found, "to_arrow_reader", None) or found.fetch_arrow_reader)(BATCH_ROWS)  # renamed in 1.5
    fields: dict[str, pa.Field] = {}
    for field, kind in zip(reader.schema, kinds):
        name, number = field.name, 0
        while name in fields or (number and name in reader.schema.names):  # a file or a JSON object takes no name twice
            name = f"{field.name}_{(number := number + 1)}"
        fields[name] = pa.field(name, field.type, metadata={"encoding": "json"} if kind == "JSON" else None)
    schema = pa.schema(fields.values())

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for batch in reader:
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)
        except (OSError, pa.ArrowException) as error:  # how a mistake that shows late comes through Arrow
            raise BadQuery(str(error)) from None

    return Result(schema, batches())
