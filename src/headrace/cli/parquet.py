"""Writes one partition as a Parquet file, a few rows at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cli import cells
from headrace.cli.arrow import Numbers, Objects
from headrace.cli.layout import Column
from headrace.cli.sources import Source
from headrace.cli.text import many
from headrace.columns.decoding import cell_shapes, true_extents
from headrace.errors import InvalidType, NotFound
from headrace.protocol.cells import ARRAY, TENSOR, Cells
from headrace.protocol.replies import Table
from headrace.settings import MIB

STEP_BYTES = 16 * MIB  # of values read at once, and of a row group
STEP_ROWS = 4096
READ_TRIES = 20

T = TypeVar("T")
_Step = tuple[list[int], dict[Column, tuple[list[int], Any]]]


class Export:
    """Of the rows, fields and tag names that the partition has when it is made, which are those of `table`."""

    def __init__(self, source: Source, partition: str) -> None:
        self._source, self.partition, self.history = source, partition, source.history
        self.table = source.describe(partition)
        self._fields: dict[str, Numbers | Objects] = {}
        self._unread: Counter[str] = Counter()
        self._gone: set[int] = set()

    def write(self, file: BinaryIO, columns: Mapping[str, Column], rows: list[int], **options: Any) -> int:
        """Returns how many of the rows were still there. The options are for Arrow's Parquet writer."""
        stepped = [column for column in columns.values() if column.kind in ("field", "length")]
        self._unread.clear()
        self._choose_types([column for column in stepped if column.kind == "field"], rows)
        whole = {column: self._known(column) for column in columns.values() if column not in stepped}
        fields = [pa.field(name, *self._type(column, whole)) for name, column in columns.items()]
        schema = pa.schema(fields, {"partition": self.partition})
        position = {row: at for at, row in enumerate(self.table.rows)}
        waiting: list[pa.Table] = []
        written = nbytes = 0
        with pq.ParquetWriter(file, schema, compression="zstd", **options) as writer:
            for some, values in self._steps(stepped, rows):
                at = pa.array([position[row] for row in some], pa.int64())
                arrays = [
                    whole[column][0].take(at) if column in whole else self._convert(column, some, *values[column])
                    for column in columns.values()
                ]
                waiting.append(pa.table(arrays, schema=schema))
                written, nbytes = written + len(some), nbytes + waiting[-1].nbytes
                if nbytes >= STEP_BYTES:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting, nbytes = [], 0
            if waiting:
                writer.write_table(pa.concat_tables(waiting))
        return written

    def remarks(self, what: str) -> Iterator[str]:
        if self._gone:
            yield f"{many(len(self._gone), 'row')} went during the {what}; a checkpoint would hold one moment"
        hint = "" if self._source.unpickle else "; --unpickle reads pickled objects, if you trust their writer"
        for column, count in self._unread.items():
            yield f"`{column}` has a placeholder for {many(count, 'value')} that could not be read{hint}"

    def _choose_types(self, fields: list[Column], rows: list[int]) -> None:
        self._fields = {name: Numbers.of(self.table.fields[name]) or Objects() for _, name in fields}
        objects = {each: found for each in fields if isinstance(found := self._fields[each.name], Objects)}
        for _, values in self._steps(list(objects), rows) if objects else ():
            for column, (_, some) in values.items():
                objects[column].observe(some)

    def _type(
        self, column: Column, whole: Mapping[Column, tuple[pa.Array, dict[str, str]]]
    ) -> tuple[pa.DataType, bool, dict[str, str]]:
        """The type, that it is nullable, and the metadata."""
        if column in whole:
            return whole[column][0].type, True, whole[column][1]
        if column.kind == "length":
            return pa.int64(), True, {}
        return self._fields[column.name].type, True, self._fields[column.name].metadata

    def _known(self, column: Column) -> tuple[pa.Array, dict[str, str]]:
        """A column that comes with the rows' description, and its metadata."""
        table, name = self.table, column.name
        if column.kind == "tag":
            values = [cells.tag_value(tags.get(name), self._source.unpickle) for tags in table.tags]
            return self._whole(f"_tag_{name}", values)
        if name == "group":
            numbered = all(group is None or isinstance(group, int) for group in table.groups)
            return self._whole("_group", [g if numbered or g is None else str(g) for g in table.groups])
        if name in ("finished", "open"):
            names = list(table.fields) if name == "open" else table.tasks
            lists = [[names[at] for at in (fields if name == "open" else done)] for _, fields, done in table.states]
            return pa.array(lists, pa.list_(pa.string())).take(pa.array(table.state_of, pa.int64())), {}
        fates = table.fates or [None] * len(table.rows)
        if name == "gone_at":
            return pa.array([fate and round(fate[0] * 1e6) for fate in fates], pa.timestamp("us", "UTC")), {}
        if name == "gone_why":
            return pa.array([fate and fate[1] for fate in fates], pa.string()), {}
        if name == "key":
            return pa.array(table.keys, pa.string()), {}
        return pa.array(table.rows if name == "id" else table.stamps, pa.int64()), {}

    def _whole(self, name: str, values: list[Any]) -> tuple[pa.Array, dict[str, str]]:
        column = Objects()
        column.observe(values)
        self._count_unread(name, values)
        return column.convert(values), column.metadata

    def _count_unread(self, name: str, values: Sequence[Any]) -> None:
        if count := sum(isinstance(value, cells.Unread) for value in values):
            self._unread[name] += count

    def _convert(self, column: Column, rows: list[int], having: list[int], values: Any) -> pa.Array:
        array = pa.array(values, pa.int64()) if column.kind == "length" else self._values(column.name, values)
        if len(having) == len(rows):
            return array
        position = {row: at for at, row in enumerate(having)}
        return array.take(pa.array([position.get(row) for row in rows], pa.int64()))

    def _values(self, name: str, values: Any) -> pa.Array:
        column = self._fields[name]
        if not len(values):
            return pa.nulls(0, column.type)
        if isinstance(column, Objects):
            self._count_unread(name, values)
        try:
            return column.convert(values).cast(column.type)
        except (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InvalidType(f"field `{name}` changed its type while it was read ({error}); try again") from None

    def _steps(self, columns: list[Column], wanted: list[int]) -> Iterator[_Step]:
        """The rows of each step, and for each column those of them that have it, with their values."""
        fields = [column.name for column in columns if column.kind == "field"]
        for start in range(0, len(wanted), STEP_ROWS):
            table = self._describe(wanted[start : start + STEP_ROWS])
            table, sizes = self._retrying(table, partial(self._sizes, fields))
            for rows in _split(table.rows, sizes):
                some = table if len(rows) == len(table.rows) else self._describe(rows)
                some, values = self._retrying(some, lambda now: {column: self._read(now, column) for column in columns})
                if some.rows:
                    yield some.rows, values

    def _describe(self, rows: list[int]) -> Table:
        table = self._source.describe(self.partition, rows, missing_ok=True)
        if len(table.rows) < len(rows):
            self._gone |= set(rows).difference(table.rows)
        return table

    def _retrying(self, table: Table, read: Callable[[Table], T]) -> tuple[Table, T]:
        for _ in range(READ_TRIES - 1):
            with suppress(NotFound):  # a row or a cell went since the rows were described
                return table, read(table)
            table = self._describe(table.rows)
        return table, read(table)

    def _sizes(self, fields: list[str], table: Table) -> Counter[int]:
        sizes = Counter[int]()
        for field in fields:
            having, is_open = _having(table, field)
            if having:
                found = self._source.shapes(self.partition, field, having, is_open)
                sizes.update(dict(zip(having, _by_row(found, found.sizes))))
        return sizes

    def _read(self, table: Table, column: Column) -> tuple[list[int], Any]:
        having, is_open = _having(table, column.name)
        if not having:
            return having, []
        if column.kind == "length":
            found = self._source.shapes(self.partition, column.name, having, is_open)
            return having, _lengths(found, self.table.fields[column.name].length_axis)
        read = partial(self._source.read, self.partition, column.name, partial=is_open)
        return having, cells.tolerantly(read, having)


def _split(rows: list[int], sizes: Counter[int]) -> Iterator[list[int]]:
    """Into runs of about STEP_BYTES."""
    run: list[int] = []
    total = 0
    for row in rows:
        run.append(row)
        total += sizes[row]
        if total >= STEP_BYTES:
            yield run
            run, total = [], 0
    if run:
        yield run


def _having(table: Table, field: str) -> tuple[list[int], bool]:
    """The rows that have the field, and whether it is open on any."""
    at = list(table.fields).index(field) if field in table.fields else -1
    has = [at in ready or at in still_open for ready, still_open, _ in table.states]
    is_open = any(at in still_open for _, still_open, _ in table.states)
    return [row for row, state in zip(table.rows, table.state_of) if has[state]], is_open


def _by_row(found: Cells, values: list[int]) -> list[int]:
    return values if found.picks is None else [values[pick] for pick in found.picks]


def _lengths(found: Cells, axis: int) -> list[int]:
    if found.form.kind not in (TENSOR, ARRAY) or len(found.form.shape) <= axis:
        raise InvalidType(f"field `{found.name}` changed its type while it was read; try again")
    form, dims = true_extents(found)
    return _by_row(found, [shape[axis] for shape in cell_shapes(form, dims, len(found.sizes))])
