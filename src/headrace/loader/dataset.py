"""The dataset says what to take, and the loader how to bring it."""

from __future__ import annotations

import inspect
import multiprocessing
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from headrace.client import lowlevel
from headrace.client.batch import Batch
from headrace.client.drivers import run
from headrace.client.partition import Partition
from headrace.client.session import _deadline
from headrace.client.take_request import take_request
from headrace.errors import InvalidArgument, InvalidType
from headrace.loader.feed import Feed
from headrace.loader.preparing import Collation, Preparer
from headrace.loader.workers import Workers


class StreamingDataset(IterableDataset[Batch]):
    """The batches of `partition.stream(task, fields, batch_size, **take_options)`, or their micro-batches.

    An `endless` dataset outlasts the end of the stream: it waits for a reset, a step or a new partition of that name.
    """

    def __init__(
        self,
        partition: Partition,
        task: str,
        fields: str | Iterable[str],
        batch_size: int | None = None,
        *,
        micro_batch_size: int | None = None,
        endless: bool = False,
        **take_options: Any,
    ) -> None:
        if micro_batch_size is not None:
            _require_count("micro_batch_size", micro_batch_size, 1)
            if take_options.get("micro_tokens") is not None:
                raise InvalidArgument("give micro_batch_size or micro_tokens, not both")
        _deadline(take_options.get("timeout"))
        self._partition = _require_partition(partition)
        self._request = take_request(partition, task, fields, batch_size, **take_options)
        self._micro_batch_size, self._endless = micro_batch_size, endless
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_feeds": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _feeds=weakref.WeakSet())

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise InvalidArgument(
                "a plain DataLoader's workers would finish rows before the loop has used them: "
                "use headrace.StreamingDataLoader(dataset, num_workers=...)"
            )
        if _items_gathered(self) > 1:
            raise InvalidArgument(
                "a DataLoader that gathers several items would finish the earlier ones before the loop has used them: "
                "give it batch_size=None, and give the dataset the number of rows in a batch"
            )
        return _Loop(self._feed(Preparer(self._collation(None)), depth=0))

    def step(self, partition: Partition | str) -> None:
        """Moves to another partition, loops in progress included. What they had prefetched goes back."""
        if isinstance(partition, str):
            settings = run(lowlevel.open_partition(self._partition._session, partition))
            partition = Partition(self._partition._handle, partition, settings)
        self._partition = _require_partition(partition)
        self._request = self._request.on(partition)
        for feed in list(self._feeds):
            feed.switch(self._request)

    def reset(self) -> None:
        """Starts another pass over the partition, for every worker of this task."""
        for feed in list(self._feeds):
            feed.release_current()
        self._partition.reset(self._request.command.task)
        self.step(self._partition)

    def _collation(self, collate: Callable[[Batch], Any] | None) -> Collation:
        return Collation(self._micro_batch_size, self._request.command.read == "values", collate)

    def _feed(self, preparer: Preparer, depth: int) -> Feed:
        feed = Feed(self._request, preparer, depth, self._endless)
        self._feeds.add(feed)
        return feed


class StreamingDataLoader(DataLoader[Any]):
    """Prefetches `prefetch_factor` batches for each worker, or for one thread if there are no workers.

    An item is finished when the loop asks for the next. If the loop breaks, raises or dies, its rows go back.
    """

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        *,
        prefetch_factor: int | None = 2,
        pin_memory: bool = False,
        collate_fn: Callable[[Batch], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise InvalidType(f"a StreamingDataLoader needs a StreamingDataset, not {type(dataset).__name__}")
        prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        _require_count("num_workers", num_workers, 0)
        _require_count("prefetch_factor", prefetch_factor, 0)
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if num_workers else None,
        )
        self.prefetch_factor = prefetch_factor
        self._collation = dataset._collation(collate_fn)
        self._depth = prefetch_factor * max(num_workers, 1)
        self._workers: Workers | None = None
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.num_workers and not (self._workers and self._workers.are_alive()):
            context = self.multiprocessing_context or multiprocessing.get_context()
            self._workers = Workers(self.num_workers, self._collation, context, self.worker_init_fn)
        pin = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not pin:
            warnings.warn("pin_memory has no effect without an accelerator", stacklevel=2)
        feed = self.dataset._feed(Preparer(self._collation, self._workers, pin), self._depth)
        self._feeds.add(feed)
        return _Loop(feed)

    def step(self, partition: Partition | str) -> None:
        """Moves to another partition, a loop in progress included. What was prefetched goes back."""
        self.dataset.step(partition)

    def reset(self) -> None:
        """Starts another pass over the partition, for every worker of this task."""
        self.dataset.reset()

    def close(self) -> None:
        """Ends any loop, from any thread, gives its unfinished rows back and stops the workers."""
        for feed in list(self._feeds):
            feed.close()
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def __enter__(self) -> StreamingDataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Loop:
    """Only the `for` statement holds this, so leaving the loop in any way closes the feed."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.close = weakref.finalize(self, feed.close)

    def __iter__(self) -> _Loop:
        return self

    def __next__(self) -> Any:
        return next(self._feed)


def _items_gathered(dataset: StreamingDataset) -> int:
    """The `batch_size` of the DataLoader that is starting on the dataset. PyTorch does not pass it on."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is DataLoader.__iter__.__code__ and frame.f_locals["self"].dataset is dataset:
            return int(frame.f_locals["self"].batch_size or 1)
    return 1


def _require_partition(partition: object) -> Partition:
    if not isinstance(partition, Partition):
        raise InvalidType(f"partition must come from `Client.partition`, not be a {type(partition).__name__}")
    return partition


def _require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InvalidArgument(f"{name} must be a whole number from {least}, not {value!r}")
