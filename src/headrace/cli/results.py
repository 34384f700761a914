"""A query's result as a table for people, as JSON Lines, or as Parquet."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cli import cells
from headrace.cli.parquet import STEP_BYTES
from headrace.cli.sql import Result, is_json
from headrace.cli.text import table, tell
from headrace.cli.tokens import Tokenizer
from headrace.errors import InvalidArgument, InvalidType
from headrace.ledger.commands.lookup import near

TABLE_ROWS = 100
CELL_CHARS = 80


def with_text(result: Result, tokenizer: Tokenizer) -> Result:
    """Lists of token ids become strings."""
    lists = [field.name for field in result.schema if _is_integer_list(field.type)]
    for name in tokenizer.chosen:
        if name not in lists:
            raise InvalidArgument(f"--text {name} is no list of integers in the result{near(name, lists)}")
    names = set(filter(tokenizer.applies_to, lists))
    schema = pa.schema([field.with_type(pa.string()) if field.name in names else field for field in result.schema])

    def decoded(column: pa.Array) -> pa.Array:
        return pa.array([None if ids is None else tokenizer.decode(ids) for ids in column.to_pylist()], pa.string())

    def convert(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [decoded(column) if name in names else column for name, column in zip(schema.names, batch.columns)]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    return Result(schema, map(convert, result.batches))


def _is_integer_list(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and pa.types.is_integer(kind.value_type) and kind.value_type.bit_width > 8)


def print_table(result: Result, full: bool) -> None:
    rows = _rows(result)
    shown = [[_cell(value, full) for value in row] for row in islice(rows, None if full else TABLE_ROWS)]
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    align = "".join(">" if any(test(kind) for test in numeric) else "<" for kind in result.schema.types)
    print("\n".join(table([result.schema.names, *shown], align)))
    if next(rows, None) is not None:
        tell(f"only the first {TABLE_ROWS} rows are shown; --full prints all")


def _cell(value: Any, full: bool) -> str:
    if isinstance(value, float):
        return str(value) if full else f"{value:.6g}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "auto" if full else "seconds")
    text = "NULL" if value is None else str(value if full or not isinstance(value, list) else value[:CELL_CHARS])
    return text if full or len(text) <= CELL_CHARS else text[: CELL_CHARS - 3] + "..."


def json_lines(result: Result) -> Iterator[str]:
    """In ASCII, so that nothing in them can act on a terminal."""
    nested = [is_json(field) for field in result.schema]
    for row in _rows(result):
        values = (json.loads(value) if parse and value is not None else value for parse, value in zip(nested, row))
        yield json.dumps(dict(zip(result.schema.names, map(_for_json, values)))).replace("\x7f", "\\u007f") + "\n"


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_json(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [item if type(item) is int else _for_json(item) for item in value]
    if isinstance(value, Decimal):  # as a sum of integers is
        return int(value) if value == value.to_integral_value() else float(value)
    if value is None or isinstance(value, (str, int, bytes)) or (isinstance(value, float) and math.isfinite(value)):
        return cells.jsonable(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _rows(result: Result) -> Iterator[tuple[Any, ...]]:
    for batch in result.batches:
        for at in range(len(batch)):  # one at a time, since a row's Python objects are several times its size
            try:
                row = tuple(_python(column[at].as_py()) for column in batch.columns)
            except (OverflowError, ValueError, pa.ArrowException) as error:
                raise InvalidType(f"cannot print a value ({error}); cast its column to VARCHAR") from None
            yield row


def _python(value: Any) -> Any:
    if isinstance(value, pa.MonthDayNano):
        parts = {"months": value.months, "days": value.days, "seconds": value.nanoseconds / 1e9}
        return " ".join(f"{amount} {unit}" for unit, amount in parts.items() if amount) or "0 seconds"
    return value


def write_parquet(result: Result, file: BinaryIO) -> int:
    """Returns the number of rows."""
    try:
        writer = pq.ParquetWriter(file, result.schema, compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise InvalidType(f"Parquet cannot hold one of the columns ({error}); cast it to another type") from None
    waiting: list[pa.RecordBatch] = []
    rows = nbytes = 0
    with writer:
        for batch in result.batches:
            waiting.append(batch)
            rows, nbytes = rows + len(batch), nbytes + batch.nbytes
            if nbytes >= STEP_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting, nbytes = [], 0
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))
    return rows
