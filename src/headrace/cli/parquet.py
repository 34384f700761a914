"""Writes one partition as a Parquet file, a few rows at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cli import cells
from headrace.cli.arrow import Numbers, Objects
from headrace.cli.sources import Source
from headrace.errors import InvalidType, NotFound
from headrace.ledger.commands.lookup import near
from headrace.protocol import commands
from headrace.protocol.replies import Table
from headrace.settings import MIB

STEP_BYTES = 16 * MIB  # of values read at once, and of a row group
STEP_ROWS = 4096
READ_TRIES = 20


class Export:
    """Of the rows, fields and tag names that the partition has when it is made."""

    def __init__(self, source: Source, partition: str, fields: Sequence[str] | None) -> None:
        self._source, self._partition = source, partition
        self._all = source.describe(commands.Describe(partition=partition, shapes=False))
        known = self._all.fields
        for name in fields or ():
            if name not in known:
                raise NotFound(f"there is no field `{name}` in `{partition}`{near(name, known)}")
        self._fields = {name: Numbers.of(known[name]) or Objects() for name in fields or known}
        self.written = self.gone = 0
        self.unread: Counter[str] = Counter()

    def write(self, file: BinaryIO) -> None:
        objects = {name: column for name, column in self._fields.items() if isinstance(column, Objects)}
        for _, values in self._steps(list(objects)) if objects else ():
            for name, (_, found) in values.items():
                objects[name].observe(found)
        about = self._about_rows()
        own = [pa.field(name, column.type, metadata=column.metadata) for name, column in self._fields.items()]
        schema = pa.schema([about.schema[0], *own, *list(about.schema)[1:]], {"partition": self._partition})
        position = {row: at for at, row in enumerate(self._all.rows)}
        waiting: list[pa.Table] = []
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for rows, values in self._steps(list(self._fields)):
                ids, *rest = about.take([position[row] for row in rows]).columns
                columns = [self._convert(name, rows, *values[name]) for name in self._fields]
                waiting.append(pa.table([ids, *columns, *rest], schema=schema))
                self.written += len(rows)
                if sum(table.nbytes for table in waiting) >= STEP_BYTES:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting.clear()
            if waiting:
                writer.write_table(pa.concat_tables(waiting))
        self.gone = len(position) - self.written

    def _about_rows(self) -> pa.Table:
        """The columns that the ledger knows without any store."""
        table, names = self._all, list(self._all.fields)
        finished = [[table.tasks[at] for at in done] for _, _, done in table.states]
        still_open = [[names[at] for at in fields] for _, fields, _ in table.states]
        texts, state_of = pa.list_(pa.string()), pa.array(table.state_of, pa.int64())
        numbered = all(group is None or isinstance(group, int) for group in table.groups)
        columns = {
            "_id": (pa.array(table.rows, pa.int64()), {}),
            "_key": (pa.array(table.keys, pa.string()), {}),
            "_group": self._whole("_group", [g if numbered or g is None else str(g) for g in table.groups]),
            "_version": (pa.array(table.stamps, pa.int64()), {}),
            "_finished": (pa.array(finished, texts).take(state_of), {}),
            "_open": (pa.array(still_open, texts).take(state_of), {}),
        }
        for tag in dict.fromkeys(name for tags in table.tags for name in tags):
            values = [cells.tag_value(tags.get(tag), self._source.unpickle) for tags in table.tags]
            columns[f"_tag_{tag}"] = self._whole(f"_tag_{tag}", values)
        prefix = ""
        while any(prefix + name in self._fields for name in columns):
            prefix += "_"
        schema = [pa.field(prefix + name, array.type, metadata=metadata) for name, (array, metadata) in columns.items()]
        return pa.table([array for array, _ in columns.values()], schema=pa.schema(schema))

    def _whole(self, name: str, values: list[Any]) -> tuple[pa.Array, dict[str, str]]:
        column = Objects()
        column.observe(values)
        self._count_unread(name, values)
        return column.convert(values), column.metadata

    def _count_unread(self, name: str, values: Sequence[Any]) -> None:
        if count := sum(isinstance(value, cells.Unread) for value in values):
            self.unread[name] += count

    def _convert(self, name: str, rows: list[int], having: list[int], values: Any) -> pa.Array:
        column = self._fields[name]
        if not having:
            return pa.nulls(len(rows), column.type)
        if isinstance(column, Objects):
            self._count_unread(name, values)
        try:
            array = column.convert(values).cast(column.type)
        except (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InvalidType(f"field `{name}` changed its type during the export ({error}); try again") from None
        if len(having) == len(rows):
            return array
        position = {row: at for at, row in enumerate(having)}
        return array.take(pa.array([position.get(row) for row in rows], pa.int64()))

    def _steps(self, fields: list[str]) -> Iterator[tuple[list[int], dict[str, tuple[list[int], Any]]]]:
        """The rows of each step, and for each field those of them that have it, with their values."""
        for start in range(0, len(self._all.rows), STEP_ROWS):
            for rows in self._split(self._all.rows[start : start + STEP_ROWS], fields):
                for tries_left in reversed(range(READ_TRIES)):
                    table = self._describe(rows)
                    try:
                        values = {field: self._read(table, field) for field in fields}
                        break
                    except NotFound:  # a row or a cell went between the two calls
                        if not tries_left:
                            raise
                if table.rows:
                    yield table.rows, values

    def _describe(self, rows: list[int], shapes: bool = False) -> Table:
        command = commands.Describe(partition=self._partition, rows=[*rows], missing_ok=True, shapes=shapes)
        return self._source.describe(command)

    def _split(self, rows: list[int], fields: list[str]) -> Iterator[list[int]]:
        """Into runs of about STEP_BYTES. The ledger gives sizes only for fields that all the rows asked about have."""
        table, sizes = self._describe(rows), Counter[int]()
        alike: dict[int, list[int]] = {}
        for row, state in zip(table.rows, table.state_of):
            alike.setdefault(state, []).append(row)
        for some in alike.values():
            described = self._describe(some, shapes=True)
            for each in described.shapes:
                if each.name in fields:
                    own = each.sizes if each.picks is None else np.take(each.sizes, each.picks).tolist()
                    sizes.update(dict(zip(described.rows, own)))
        run: list[int] = []
        total = 0
        for row in table.rows:
            run.append(row)
            total += sizes[row]
            if total >= STEP_BYTES:
                yield run
                run, total = [], 0
        if run:
            yield run

    def _read(self, table: Table, field: str) -> tuple[list[int], Any]:
        at = list(table.fields).index(field) if field in table.fields else -1
        has = [at in ready or at in still_open for ready, still_open, _ in table.states]
        having = [row for row, state in zip(table.rows, table.state_of) if has[state]]
        is_open = any(at in still_open for _, still_open, _ in table.states)
        read = partial(self._source.read, self._partition, field, partial=is_open)
        return having, cells.tolerantly(read, having) if having else []
