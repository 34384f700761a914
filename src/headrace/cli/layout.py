"""The columns that a partition has in an export and in a query, and their names."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from typing import Literal, NamedTuple

from headrace.protocol.cells import ARRAY, TENSOR
from headrace.protocol.replies import Table

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class Column(NamedTuple):
    kind: Literal["row", "field", "length", "tag"]
    name: str


ID = Column("row", "id")
_PREFIXES = {"row": "_", "length": "_len_", "tag": "_tag_"}


def fold(name: str) -> str:
    """DuckDB ignores the case of ASCII letters in names, and of no others."""
    return name.translate(_LOWER)


def for_export(table: Table, fields: Iterable[str], history: bool) -> dict[str, Column]:
    return {name: column for column, name in _named(_columns(table, fields, history), str).items()}


def for_sql(table: Table, history: bool) -> dict[str, Column]:
    """Names that differ only in case are all numbered, so that a query cannot get one of them for another."""
    shaped = [name for name, form in table.fields.items() if form.kind in (TENSOR, ARRAY) and form.shape]
    columns = [*_columns(table, table.fields, history), *(Column("length", name) for name in shaped)]
    names = {column: name.replace("\0", "\\x00") for column, name in _named(columns, fold).items()}
    uses = Counter(map(fold, names.values()))
    for column in sorted(column for column, name in names.items() if uses[fold(name)] > 1):
        numbered = (f"{names[column]}_{number}" for number in count(1))
        names[column] = next(name for name in numbered if fold(name) not in uses)
        uses[fold(names[column])] = 1
    return {name: column for column, name in names.items()}


def _columns(table: Table, fields: Iterable[str], history: bool) -> list[Column]:
    about = ["key", "group", "version", "finished", "open", *(["gone_at", "gone_why"] if history else [])]
    return [
        ID,
        *(Column("field", name) for name in fields),
        *(Column("row", name) for name in about),
        *(Column("tag", name) for name in dict.fromkeys(name for tags in table.tags for name in tags)),
    ]


def _named(columns: list[Column], same: Callable[[str], str]) -> dict[Column, str]:
    """Fields keep their names. The others all gain underscores until none clashes with a field."""
    taken = {same(column.name) for column in columns if column.kind == "field"}
    ours = {column: _PREFIXES[column.kind] + column.name for column in columns if column.kind != "field"}
    while any(same(name) in taken for name in ours.values()):
        ours = {column: "_" + name for column, name in ours.items()}
    return {column: ours.get(column, column.name) for column in columns}
