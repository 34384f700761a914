"""Turns a leased batch into the items that the loop sees: reads, splits, collates and pins."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from headrace.client.batch import Batch
from headrace.client.drivers import Operation
from headrace.client.take_request import TakeRequest
from headrace.columns.packing import Packed
from headrace.loader.workers import Workers


class Item(NamedTuple):
    batch: Batch  # the rows to finish when the loop moves on
    value: Any


@dataclass(frozen=True)
class Collation:
    """The part of the work that a worker process can do."""

    micro_batch_size: int | None
    read: bool
    collate: Callable[[Batch], Any] | None = None

    def __call__(self, batch: Batch) -> list[Item]:
        if self.read and len(batch):
            batch.load()
        parts = batch.micro_batches(self.micro_batch_size) if self.micro_batch_size or batch._micro else [batch]
        if self.collate is None:
            return [Item(part, part) for part in parts]
        return [Item(_without_values(part), self.collate(part)) for part in parts]


class Preparer:
    def __init__(self, collation: Collation, workers: Workers | None = None, pin: bool = False) -> None:
        self._collation, self._workers = collation, workers
        # A new thread would pin through device 0, and so make a context there on every rank.
        self._device = torch.accelerator.current_device_index() if pin else None
        self._threads = ThreadPoolExecutor(len(workers) if workers else 1, "headrace-collate")

    def adapt(self, request: TakeRequest) -> TakeRequest:
        """With workers, the take brings no values."""
        return request.without_values() if self._workers else request

    def submit(self, batch: Batch) -> Future[list[Item]]:
        try:
            return self._threads.submit(self._prepare, batch)
        except RuntimeError as error:  # the interpreter is exiting
            failed: Future[list[Item]] = Future()
            failed.set_exception(error)
            return failed

    def watchers(self) -> list[Operation[Any]]:
        """Each raises if a worker dies."""
        return self._workers.watchers() if self._workers else []

    def _prepare(self, batch: Batch) -> list[Item]:
        items: list[Item] = self._workers.call(batch) if self._workers else self._collation(batch)
        for item in items:
            _pack(item.value)
        if self._device is None:
            return items
        torch.accelerator.set_device_index(self._device)
        return [Item(item.batch, _pinned(item.value)) for item in items]


def _pack(value: Any) -> None:
    """So that the loop does not wait for the copy. A worker would have to send the values twice."""
    if isinstance(value, Batch) and value._values is not None and value._narrowing and value._narrowing.pack:
        value._packed = value.packed


def _without_values(batch: Batch) -> Batch:
    bare = copy(batch)
    bare._values = bare._data = bare._packed = None
    return bare


def _pinned(value: Any) -> Any:
    if isinstance(value, Batch):
        value._values, value._data = _pinned(value._values), None
        value._packed = _pinned(value._packed)
        return value
    if isinstance(value, Packed):
        return Packed(**_pinned(vars(value)))
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, dict):
        twin = copy(value)
        twin.update({key: _pinned(entry) for key, entry in value.items()})
        return twin
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(_pinned, value))
    return value
