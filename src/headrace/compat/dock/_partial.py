"""Partial rollout: a response is an open cell, `gbs_train` is the partition's quota, and a step is a version."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from headrace.client import lowlevel
from headrace.client.batch import Batch
from headrace.client.drivers import run
from headrace.compat.dock._padding import Cells, cut
from headrace.compat.dock._table import PROMPTS, RESPONSES, ROLLOUT, TRAIN, Read, Table, Tags
from headrace.errors import InvalidArgument, LeaseLost
from headrace.protocol.options import Order

AGE, COMPLETED, LENGTH = "age", "rollout_completed", "response_length"
KEPT_AS_TAGS = (AGE, COMPLETED)


class PartialTable(Table):
    # Writing

    def write(self, rows: list[int], cells: Cells, ready: bool) -> None:
        cells = dict(cells)
        cells.pop(AGE, None)  # only the end of a step changes it
        flags, responses = cells.pop(COMPLETED, None), cells.pop(RESPONSES, None)
        if responses is None:
            if cells:
                super().write(rows, cells, ready)
            return
        if LENGTH in cells:
            responses = cut(RESPONSES, responses, [length.flatten().tolist()[0] for length in cells[LENGTH]])
        elif LENGTH in self.spec.columns:
            cells[LENGTH] = [torch.tensor([len(response)], dtype=torch.int32) for response in responses]
        done = [ready] * len(rows) if flags is None else [bool(flag.all()) for flag in flags]
        self._write_responses(rows, dict(zip(rows, zip(responses, done))), cells)

    def _write_responses(self, rows: list[int], given: dict[int, tuple[torch.Tensor, bool]], others: Cells) -> None:
        """The worker sends each whole response. Only its new end is stored, so that tokens keep their versions."""
        parts = self._claim(rows)
        try:
            if others:  # first, since finishing a row shows it to the other consumers
                super().write(rows, others, ready=True)
            while parts:
                self._extend(parts[-1], *zip(*map(given.__getitem__, parts[-1].rows)))
                parts.pop()
        finally:
            for part in parts:
                part.release()

    def _claim(self, rows: list[int]) -> list[Batch]:
        if missing := self.holds.lacks(ROLLOUT, rows):
            batch = self.partition.take(ROLLOUT, [], rows=missing, min_size=0, lazy=True)
            assert batch is not None
            if len(batch) < len(missing):
                batch.release()
                index = self.rows_of(self.groups).index(min(set(missing) - set(batch.rows)))
                raise LeaseLost(f"the response at index {index} is finished already, or another worker has it")
            self.holds.add(ROLLOUT, batch)
        return self.holds.pop(ROLLOUT, rows)

    def _extend(self, part: Batch, responses: tuple[torch.Tensor, ...], done: tuple[bool, ...]) -> None:
        before = self.fetch(part.rows, [], [RESPONSES])[RESPONSES]
        kept = [len(old) if new[: len(old)].tolist() == old.tolist() else 0 for old, new in zip(before, responses)]
        if rewritten := [row for row, old, length in zip(part.rows, before, kept) if length < len(old)]:
            self.erase(rewritten, [RESPONSES])
        ends = [response[length:] for response, length in zip(responses, kept)]
        tags = [{COMPLETED: flag, "generated": len(response) > 0} for flag, response in zip(done, responses)]
        # A placeholder's dtype must not become the column's.
        part.extend({RESPONSES: ends} if any(done) or any(map(len, ends)) else None, done=done, tags=tags)

    def acknowledge(self, consumers: Iterable[str] | None = None, rows: list[int] | None = None) -> None:
        """Only a response finishes a row for the rollout."""
        super().acknowledge(set(self.spec.consumers if consumers is None else consumers) - {ROLLOUT}, rows)

    def reset(self, consumer: str, rows: list[int] | None) -> None:
        super().reset(consumer, rows)
        if consumer == ROLLOUT:
            self.partition.update(self.rows_of(self.groups) if rows is None else rows, tags={COMPLETED: False})

    # Reading

    def _as_they_stand(self, read: Read) -> bool:
        return read.consumer == ROLLOUT or read.allow_partial

    def _stored(self, read: Read) -> list[str]:
        derived = (*KEPT_AS_TAGS, RESPONSES, LENGTH) if self._as_they_stand(read) else KEPT_AS_TAGS
        return [name for name in read.columns if name not in derived]

    def needs(self, read: Read) -> dict[str, Any]:
        return super().needs(read._replace(columns=self._stored(read) or [PROMPTS]))  # a free slot is never ready

    def sample(self, read: Read, count: int, whole_groups: bool, balanced: bool) -> Batch | None:
        if read.consumer == ROLLOUT:
            return self.lease(read, batch_size=count, min_size=1, order=Order("lowest", "index"))
        return super().sample(read, count, whole_groups, balanced)

    def draw(self, read: Read, units: int, whole_groups: bool, balanced: bool) -> Batch | None:
        return self.lease(read, order=Order("lowest", "index"), **{"groups" if whole_groups else "batch_size": units})

    def values(self, read: Read, rows: list[int], tags: Tags) -> Cells:
        growing = self._as_they_stand(read) and not {RESPONSES, LENGTH}.isdisjoint(read.columns)
        cells = self.fetch(rows, self._stored(read), [RESPONSES] if growing else [])
        numbers = {name: [int(each.get(name, 0)) for each in tags] for name in KEPT_AS_TAGS}
        if growing:
            numbers[LENGTH] = list(map(len, cells[RESPONSES]))
            if not any(numbers[LENGTH]):  # the column may have no dtype yet, and is about to be joined to the prompt
                cells[RESPONSES] = [prompt[:0] for prompt in cells.get(PROMPTS, cells[RESPONSES])]
        for name, column in numbers.items():
            cells[name] = list(torch.tensor(column, dtype=torch.int32).unsqueeze(1))
        return {name: cells[name] for name in ([*read.columns, AGE] if read.consumer == ROLLOUT else read.columns)}

    def versions(self, rows: list[int]) -> list[list[int]]:
        return run(lowlevel.token_versions(self.partition._session, self.partition.name, rows, RESPONSES))

    # Progress

    def left(self, consumer: str) -> int:
        return self.spec.gbs_train * self.spec.group_size - (self.size - super().left(consumer))

    def all_consumed(self, consumer: str) -> bool:
        if consumer == ROLLOUT:
            return self.partition.status().complete_groups >= self.spec.gbs_train
        return super().all_consumed(consumer)

    def may_update(self, wait_for_oldest: bool) -> bool:
        overdue = {AGE: self.spec.max_age - 1, COMPLETED: {"!=": True}}
        return self.all_consumed(ROLLOUT) and not (wait_for_oldest and self.partition.count(overdue))

    # The end of a step

    def evict(self, consumer: str = TRAIN) -> int:
        """Replaces what the consumer has had with free slots at the end. Returns how many rows that was."""
        self.acknowledge()
        unseen = set(self.look(consumer).rows)
        kept = [first for first in self.groups if unseen.issuperset(self.rows_of([first]))]
        if len(kept) * self.spec.group_size < len(unseen):
            raise InvalidArgument(f"`{consumer}` has consumed only part of a group, so the step cannot end yet")
        gone = [row for row in self.rows_of(self.groups) if row not in unseen]
        if gone:
            self.require_no_rollout()
            self.partition.delete(gone)
            self.partition.advance()
            self._arrange(kept)
            self.allocate(len(gone) // self.spec.group_size)
        return len(gone)

    def grow_older(self) -> None:
        loaded = self.look(None, fields=(PROMPTS,))
        ages = {row: tags.get(AGE, 0) + tags.get("generated", False) for row, tags in zip(loaded.rows, loaded.tags)}
        oldest = {first: max(ages.get(row, -1) for row in self.rows_of([first])) for first in self.groups}
        tags = [{AGE: max(age, 0)} for age in oldest.values() for _ in range(self.spec.group_size)]
        self.partition.update(self.rows_of(oldest), tags=tags)
        self._arrange(sorted(self.groups, key=lambda first: -oldest[first]))

    def require_no_rollout(self) -> None:
        """This client's own rows count too, since it may hold them for other callers."""
        if held := self.partition.status().tasks[ROLLOUT].leased:
            raise InvalidArgument(
                f"rollout workers have yet to write back {held} rows, whose indexes would change; "
                f"one that never will can give them up with reset_consumer_status({ROLLOUT!r}, indexes)"
            )

    def _arrange(self, groups: list[int]) -> None:
        self.groups = groups
        if groups:
            self.partition.update(self.rows_of(groups), tags=[{"index": index} for index in range(self.size)])
