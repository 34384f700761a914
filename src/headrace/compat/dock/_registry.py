"""The topics of a namespace, a row each.

Ending a step takes several calls. Whoever does so leases the topic's row, and counts its epoch up before and after.
Readers hold nothing: they wait out an odd epoch, and try again if the epoch has changed under them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from headrace.client import fetching, lowlevel
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.columns import ReadOptions
from headrace.compat.dock._table import Spec, no_topic
from headrace.errors import DuplicateKey, NotFound, Unavailable

_TURN = "layout"
TURN_SECONDS = 60.0  # after which a frozen client no longer holds up the others
_PLAIN = fetching.Reading(ReadOptions(numpy=True))


class Record(NamedTuple):
    row: int
    epoch: int
    spec: Spec
    groups: list[int]  # each one's first row id, in table order
    columns: dict[str, list[str]]  # the defaults of each consumer


class Registry:
    def __init__(self, partition: Partition) -> None:
        self.partition = partition

    def add(self, spec: Spec) -> None:
        try:
            self.partition.put({"spec": [tuple(spec)], "groups": [[]], "epoch": [0]}, keys=[spec.name])
        except DuplicateKey:
            raise DuplicateKey(f"topic `{spec.name}` exists already") from None

    def find(self, topic: str) -> Record:
        try:
            plan, values = run(lowlevel.read_rows(self.partition._session, self.partition.name, [topic], None, _PLAIN))
        except NotFound:
            raise no_topic(topic) from None
        [row], [spec], [groups] = plan.rows, values.pop("spec"), values.pop("groups")
        [epoch] = values.pop("epoch")
        columns = {name.removeprefix("columns:"): column[0] for name, column in values.items()}
        return Record(row, epoch, Spec(*spec), [row + offset for offset in groups], columns)

    def publish(self, spec: Spec, groups: list[int]) -> None:
        """Ids are kept as distances from the topic's own row, since a load may add one number to them all."""
        row = self.find(spec.name).row
        self.partition.update([row], {"spec": [tuple(spec)], "groups": [[first - row for first in groups]]})

    def set_columns(self, topic: str, columns: dict[str, Any]) -> None:
        if columns:
            self.partition.update([topic], {f"columns:{consumer}": [names] for consumer, names in columns.items()})

    def is_current(self, record: Record) -> bool:
        return self.find(record.spec.name)[:2] == record[:2]

    def settled(self, topic: str) -> Record:
        """The record, once nobody is changing the layout."""
        record = self.find(topic)
        while record.epoch % 2:
            with suppress(NotFound):
                run(lowlevel.peek(self.partition._session, self.partition.name, _TURN, rows=[record.row], wait=True))
            record, before = self.find(topic), record
            if record.epoch == before.epoch:
                break  # whoever was changing it has died
        return record

    @contextmanager
    def changing(self, topic: str) -> Iterator[None]:
        try:
            turn = self.partition.take(_TURN, [], rows=[self.find(topic).row], lazy=True, lease_timeout=TURN_SECONDS)
        except NotFound:
            turn = None
        if turn is None:
            raise no_topic(topic)
        try:
            epoch = (self.find(topic).epoch + 1) | 1
            self.partition.update([topic], {"epoch": [epoch]})
            try:
                yield
            finally:
                with suppress(NotFound, Unavailable):  # the topic may have been deleted
                    self.partition.update(turn.rows, {"epoch": [epoch + 1]})
        finally:
            with suppress(Unavailable):
                turn.release()
