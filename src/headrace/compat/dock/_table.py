"""A topic's rows as a partition: a consumer is a task, and an index is a place in a list of groups."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.client import lowlevel
from headrace.client.batch import Batch
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.client.rows import listed
from headrace.client.take_request import take_request
from headrace.compat.dock._holds import Holds
from headrace.compat.dock._padding import Cells
from headrace.errors import InvalidArgument, NotFound, Timeout
from headrace.protocol.options import Order
from headrace.protocol.replies import Granted
from headrace.scheduling.balance import balance

ROLLOUT, TRAIN = "actor_rollout", "actor_train"
PROMPTS, RESPONSES = "prompts", "responses"
Tags = list[dict[str, Any]]


class Spec(NamedTuple):
    """What `add_topic` declared."""

    name: str
    group_size: int
    columns: tuple[str, ...]
    consumers: tuple[str, ...]
    timeout: float | None
    max_age: int
    gbs_train: int
    seed: int


class Read(NamedTuple):
    consumer: str
    columns: list[str]
    allow_partial: bool


class Found(NamedTuple):
    consumer: str
    rows: list[int]
    indexes: list[int]
    cells: Cells


class Table:
    """Made for one call, since another process may have changed the layout since the last."""

    def __init__(self, spec: Spec, groups: list[int], partition: Partition, holds: Holds) -> None:
        self.spec, self.partition, self.holds = spec, partition, holds
        self.groups = groups  # each one's first row id, in table order

    @property
    def size(self) -> int:
        return len(self.groups) * self.spec.group_size

    def rows_of(self, groups: Iterable[int]) -> list[int]:
        return [first + offset for first in groups for offset in range(self.spec.group_size)]

    def rows_at(self, indexes: Any) -> list[int]:
        n, rows = self.spec.group_size, []
        for index in whole_numbers(indexes):
            if not 0 <= index < self.size:
                raise InvalidArgument(f"index {index} is outside topic `{self.spec.name}`, which has {self.size} rows")
            rows.append(self.groups[index // n] + index % n)
        return rows

    def declared(self, kind: str, names: str | Iterable[str]) -> list[str]:
        known = self.spec.columns if kind == "column" else self.spec.consumers
        names = listed(names, f"{kind}s")
        for name in names:
            if name not in known:
                raise InvalidArgument(f"topic `{self.spec.name}` has no {kind} {name!r}; it has {', '.join(known)}")
        return list(dict.fromkeys(names))

    def allocate(self, count: int) -> None:
        """Appends free groups."""
        tags = [{"index": self.size + row} for row in range(count * self.spec.group_size)]
        self.groups = self.groups + self.partition.put(None, tags=tags)[:: self.spec.group_size]

    # Writing

    def write(self, rows: list[int], cells: Cells, ready: bool) -> None:
        self.partition.update(rows, cells, tags={f"partial:{name}": not ready for name in cells})
        self.acknowledge(rows=rows)

    def erase(self, rows: list[int], columns: list[str]) -> None:
        run(lowlevel.erase_fields(self.partition._session, self.partition.name, rows, columns))

    def acknowledge(self, consumers: Iterable[str] | None = None, rows: list[int] | None = None) -> None:
        for consumer in self.spec.consumers if consumers is None else consumers:
            self.holds.commit(consumer, rows)

    def reset(self, consumer: str, rows: list[int] | None) -> None:
        self.holds.release(consumer, rows)
        self.partition.reset(consumer, rows)

    # Reading

    def needs(self, read: Read) -> dict[str, Any]:
        """The options of a take that say when a row is ready."""
        where = None if read.allow_partial else {f"partial:{name}": {"!=": True} for name in read.columns}
        return {"fields": tuple(read.columns), "where": where}

    def lease(self, read: Read, **options: Any) -> Batch | None:
        request = take_request(self.partition, read.consumer, lazy=True, **self.needs(read), **options)
        batch = run(lowlevel.take(request, wait=False))
        if batch:
            self.holds.add(read.consumer, batch)
        return batch or None

    def _peek(self, task: str | None, **options: Any) -> Granted:
        return run(lowlevel.peek(self.partition._session, self.partition.name, task, **options))

    def look(self, task: str | None, rows: list[int] | None = None, **options: Any) -> Granted:
        """Those of the rows that the task could have now, whatever the quota."""
        rows = self.rows_of(self.groups) if rows is None else rows
        return self._peek(task, rows=rows, **options)

    def sample(self, read: Read, count: int, whole_groups: bool, balanced: bool) -> Batch | None:
        count = min(count, self.left(read.consumer))
        if count <= 0:
            return None
        unit = self.spec.group_size if whole_groups else 1
        return self.draw(read, -(-count // unit), whole_groups, balanced)

    def draw(self, read: Read, units: int, whole_groups: bool, balanced: bool) -> Batch | None:
        if balanced:
            rows = self._balanced(read, units, self.spec.group_size if whole_groups else 1)
            return self.lease(read, rows=rows, min_size=len(rows)) if rows else None
        amount = {"groups" if whole_groups else "batch_size": units}
        return self.lease(read, order=Order("random", seed=self.spec.seed), **amount)

    def _balanced(self, read: Read, units: int, unit: int) -> list[int]:
        """One part of an even split of what is ready. Later reads find the other parts."""
        ready = self.look(read.consumer, shapes=True, **self.needs(read))
        sizes = [cells.sizes for cells in ready.plan.fields] if ready.plan else []
        cost = dict(zip(ready.rows, map(sum, zip(*sizes))))
        rows = self.rows_of(self.groups)
        members = [rows[at : at + unit] for at in range(0, len(rows), unit)]
        whole = [each for each in members if all(row in cost for row in each)]
        parts = len(whole) // units
        if not parts:
            return []
        costs = [sum(cost[row] for row in each) for each in whole[: parts * units]]
        return [row for position in balance(costs, parts, equal_counts=True)[0] for row in whole[position]]

    def sampled(self, read: Read, count: int, whole_groups: bool, balanced: bool) -> Found:
        leased = self.sample(read, count, whole_groups, balanced)
        return self._found(read, leased.rows, leased.tags) if leased else self._found(read, [], [])

    def named(self, read: Read, rows: list[int], timeout: float | None) -> Found:
        """Waits for the rows, consumed or not. After the timeout, gives those that are ready."""
        distinct = list(dict.fromkeys(rows))
        with suppress(Timeout):
            self._peek(None, rows=distinct, wait=True, timeout=timeout, **self.needs(read))
        ready = self.look(None, distinct, **self.needs(read))
        self.lease(read, rows=ready.rows, min_size=0)
        tags = dict(zip(ready.rows, ready.tags))
        return self._found(read, [row for row in rows if row in tags], [tags[row] for row in rows if row in tags])

    def _found(self, read: Read, rows: list[int], tags: Tags) -> Found:
        try:
            cells = self.values(read, rows, tags) if rows else {}
        except BaseException:
            self.holds.release(read.consumer, rows)
            raise
        return Found(read.consumer, rows, [each["index"] for each in tags], cells)

    def undo(self, found: Found) -> None:
        self.holds.release(found.consumer, found.rows)

    def values(self, read: Read, rows: list[int], tags: Tags) -> Cells:
        return self.fetch(rows, read.columns)

    def fetch(self, rows: list[int], columns: list[str], partial: Iterable[str] = ()) -> Cells:
        data = self.partition.get(rows, columns, partial=partial)
        return {name: list(data[name].unbind()) for name in (*columns, *partial)}

    # Progress

    def left(self, consumer: str) -> int:
        """How many more rows the consumer is to be handed in this step."""
        return self._peek(consumer).ready

    def all_consumed(self, consumer: str) -> bool:
        return self.left(consumer) <= 0

    def written(self, column: str) -> int:
        return self._peek(None, **self.needs(Read("", [column], False))).ready

    def may_update(self, wait_for_oldest: bool) -> bool:
        return self.all_consumed(ROLLOUT)


def whole_numbers(indexes: Any) -> list[int]:
    try:
        return [index.__index__() for index in listed(indexes, "indexes")]
    except (AttributeError, TypeError):
        raise InvalidArgument(f"indexes must be a list of whole numbers, not {indexes!r:.80}") from None


def no_topic(name: str) -> NotFound:
    return NotFound(f"there is no topic {name!r}; declare it with add_topic")
