"""The topics of a namespace, a row each. A lease on that row is a turn at the topic's layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from headrace.client import fetching
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.columns import ReadOptions
from headrace.compat.dock._table import Spec, no_topic
from headrace.errors import DuplicateKey, NotFound, Unavailable
from headrace.protocol import commands

_TURN = "layout"
_PLAIN = fetching.Reading(ReadOptions(numpy=True))


class Record(NamedTuple):
    row: int
    spec: Spec
    groups: list[int]  # each one's first row id, in table order
    columns: dict[str, list[str]]  # the defaults of each consumer


class Registry:
    def __init__(self, partition: Partition) -> None:
        self.partition = partition

    def add(self, spec: Spec) -> None:
        try:
            self.partition.put({"spec": [tuple(spec)], "groups": [[]]}, keys=[spec.name])
        except DuplicateKey:
            raise DuplicateKey(f"topic `{spec.name}` exists already") from None

    def find(self, topic: str) -> Record:
        command = commands.Get(partition=self.partition.name, rows=[topic])
        try:
            plan, values = run(fetching.get(self.partition._handle.session, command, _PLAIN))
        except NotFound:
            raise no_topic(topic) from None
        [row], [spec], [groups] = plan.rows, values.pop("spec"), values.pop("groups")
        columns = {name.removeprefix("columns:"): column[0] for name, column in values.items()}
        return Record(row, Spec(*spec), [row + offset for offset in groups], columns)

    def publish(self, spec: Spec, groups: list[int]) -> None:
        """Ids are kept as distances from the topic's own row, since a load may add one number to them all."""
        row = self.find(spec.name).row
        self.partition.update([row], {"spec": [tuple(spec)], "groups": [[first - row for first in groups]]})

    def set_columns(self, topic: str, columns: dict[str, Any]) -> None:
        if columns:
            self.partition.update([topic], {f"columns:{consumer}": [names] for consumer, names in columns.items()})

    @contextmanager
    def turn(self, topic: str) -> Iterator[None]:
        """Ending a step takes several calls, and no read may come between them. A dead client's turn ends with it."""
        try:
            lease = self.partition.take(_TURN, [], rows=[self.find(topic).row], lazy=True)
        except NotFound:
            lease = None
        if lease is None:
            raise no_topic(topic)
        try:
            yield
        finally:
            with suppress(Unavailable):
                lease.release()
