"""The PyTorch dataset and loader. Importing this module imports torch."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from tensordict import NonTensorData
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from headrace import columns as codec
from headrace.client import lowlevel
from headrace.client.drivers import Operation
from headrace.columns import tensordicts
from headrace.compat.transfer_queue.client import TransferQueueClient
from headrace.compat.transfer_queue.config import idle_seconds
from headrace.compat.transfer_queue.faces import blocking
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.samplers import require_rank
from headrace.compat.transfer_queue.values import row_count
from headrace.errors import InvalidArgument, NotFound, Timeout
from headrace.settings import KIB, LONG_WAIT_SECONDS

log = logging.getLogger("headrace")


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: Sequence[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: Mapping[str, Any],
    batch_index: int,
) -> tuple[Any, BatchMeta]:
    """The next batch and its metadata. The batch is None if there is none yet."""
    config = {**sampling_config, "batch_index": batch_index, "partition_id": partition_id}
    meta = tq_client.get_meta(data_fields, batch_size, partition_id, task_name=task_name, sampling_config=config)
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(td: Any, batch_meta: BatchMeta, micro_batch_size: int = 1) -> list[tuple[Any, BatchMeta]]:
    """Cuts a batch and its metadata alike. The last piece may be short."""
    count = row_count(td)
    if not 1 <= micro_batch_size <= count:
        raise InvalidArgument(f"micro_batch_size must be from 1 to the batch size, {count}, not {micro_batch_size}")
    return _cut(td, batch_meta, micro_batch_size)


def _cut(td: Any, batch_meta: BatchMeta, micro_batch_size: int) -> list[tuple[Any, BatchMeta]]:
    """Also takes a batch smaller than one piece, as the tail after `is_last` can be."""
    count = row_count(td)
    if count <= micro_batch_size:
        return [(td.copy(), batch_meta.copy())]
    # A read never gives a NonTensorData, so the caller added it for the whole batch, even if it is a list.
    columns = {
        name: [column.data] * count if type(column) is NonTensorData else tensordicts.unwrap(column)
        for name, column in td.items()
    }
    parts = [range(count)[start : start + micro_batch_size] for start in range(0, count, micro_batch_size)]
    return [(codec.to_tensordict(codec.select(columns, rows), len(rows)), batch_meta._select(rows)) for rows in parts]


@blocking
def _pause(client: TransferQueueClient, partition: str, changes: int) -> Operation[int]:
    """Until the partition's count of changes differs from this one, or for the idle interval. Returns the count."""
    try:
        return (yield from lowlevel.wait_for_change(client._session, partition, changes, idle_seconds()))
    except Timeout:
        return changes


@blocking
def _why(client: TransferQueueClient, partition: str, task: str) -> Operation[str]:
    try:
        return (yield from lowlevel.why(client._session, partition, task))
    except NotFound as error:
        return f"{task} waits, but {error}"


class _SharedValue:
    """The latest value that a process has posted for its workers, in memory that they share."""

    def __init__(self) -> None:
        self._bytes = torch.zeros(8 * KIB, dtype=torch.uint8)  # room for the longest partition name

    def share(self) -> None:
        self._bytes.share_memory_()  # type: ignore[no-untyped-call]

    def post(self, value: object) -> None:
        data = pickle.dumps(value)
        if len(data) > len(self._bytes):
            raise InvalidArgument("the partition's name is too long")
        self._bytes.numpy().data[: len(data)] = data

    def read(self) -> Any:
        return pickle.loads(self._bytes.numpy().data)


class StreamingDataset(IterableDataset[Any]):
    """Micro-batches for one rank of one task, as `(TensorDict, BatchMeta)`, as soon as their rows are ready."""

    def __init__(
        self,
        config: Any,
        batch_size: int,
        micro_batch_size: int,
        data_fields: list[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., tuple[Any, Any]] | None = None,
        process_batch_fn: Callable[..., Any] | None = None,
    ) -> None:
        if micro_batch_size < 1:
            raise InvalidArgument(f"micro_batch_size must be at least 1, not {micro_batch_size}")
        if not data_fields:
            raise InvalidArgument("data_fields must name at least one field")
        require_rank(dp_rank)
        self.config, self.batch_size, self.micro_batch_size = config, batch_size, micro_batch_size
        self.data_fields, self.partition_id, self.task_name = data_fields, partition_id, task_name
        self.dp_rank, self.should_check_consumption_status = dp_rank, should_check_consumption_status
        self.fetch_batch_fn = fetch_batch_fn or default_fetch_batch_fn
        self.process_batch_fn: Callable[..., Any] = process_batch_fn or chunk_batch_fn
        self.sampling_config: dict[str, Any] = {"dp_rank": dp_rank, "task_name": task_name}
        self.buffer: list[tuple[Any, Any]] = []
        self.batch_index = 0
        self._tq_client: TransferQueueClient | None = None
        self._has_met_partition = False
        self._steps = self._resets = 0
        self._position: _SharedValue | None = None

    def _share_position(self) -> None:
        """A persistent worker keeps its own copy of the dataset, which must hear of each `step` and `reset`."""
        self._position = self._position or _SharedValue()
        self._position.share()
        self._post_position()

    def _post_position(self) -> None:
        if self._position is not None and get_worker_info() is None:
            self._position.post((self._steps, self._resets, self.partition_id))

    def _follow_position(self, position: _SharedValue) -> None:
        steps, resets, partition_id = position.read()
        if steps != self._steps:
            self.step(partition_id)
        elif resets != self._resets:
            self.reset()
        self._steps, self._resets = steps, resets

    def _connect(self) -> TransferQueueClient:
        if self._tq_client is None:
            client = TransferQueueClient(f"StreamingDataset_{self.task_name}", self.config["controller"]["zmq_info"])
            client.initialize_storage_manager(self.config["backend"]["storage_backend"])
            client._rules = replace(client._rules, polling=True)  # the dataset does the waiting
            self._tq_client = client
        return self._tq_client

    def __iter__(self) -> Iterator[Any]:
        client, worker = self._connect(), get_worker_info()
        if worker is not None and self._position is not None:
            self._follow_position(self._position)
        if worker is not None and worker.id and client._rules.picks != "sequential":
            return  # a rank's batches are one numbered series, which its peers must see in the same order
        process = _cut if self.process_batch_fn is chunk_batch_fn else self.process_batch_fn
        self._has_met_partition = False
        while self.batch_index < len(self.buffer) or self._fetch(client):
            data, meta = self.buffer[self.batch_index]
            self.batch_index += 1
            yield from process(data, meta, micro_batch_size=self.micro_batch_size)

    def _fetch(self, client: TransferQueueClient) -> bool:
        """Waits for a batch, and adds it to the buffer. False at the end."""
        changes, log_at = -1, time.monotonic() + LONG_WAIT_SECONDS
        while True:
            # Asked before the fetch, so that a batch which a peer consumed meanwhile is still found in the cache.
            over = self.should_check_consumption_status and (
                client.check_consumption_status(self.task_name, self.partition_id)
                or client.check_stream_drained(self.task_name, self.partition_id)
            )
            data, meta = self.fetch_batch_fn(
                tq_client=client,
                data_fields=self.data_fields,
                batch_size=self.batch_size,
                partition_id=self.partition_id,
                task_name=self.task_name,
                sampling_config=self.sampling_config,
                batch_index=self.batch_index,
            )
            if data is not None:
                self.buffer.append((data, meta))
                self._has_met_partition = True
                return True
            if over:
                return False
            changes = _pause(client, self.partition_id, changes)
            if changes:
                self._has_met_partition = True
            elif self._has_met_partition and self.should_check_consumption_status:
                return False  # a driver clears a step once its last stage is done, which may be before this one looks
            if time.monotonic() >= log_at:
                log.warning("still waiting: %s", _why(client, self.partition_id, self.task_name))
                log_at = math.inf

    def reset(self) -> None:
        """Rewinds, to serve the buffer again."""
        self.batch_index = 0
        self._resets += 1
        self._post_position()

    def step(self, partition_id: str) -> None:
        """Moves on to another partition."""
        self.buffer, self.batch_index, self.partition_id = [], 0, partition_id
        self._has_met_partition = False
        self._steps += 1
        self._post_position()


def _unchanged(item: Any) -> Any:
    return item


class StreamingDataLoader(DataLoader[Any]):
    """Passes a `StreamingDataset`'s items through, without batching them."""

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
    ) -> None:
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=collate_fn or _unchanged,
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if persistent_workers and isinstance(dataset, StreamingDataset):
            dataset._share_position()

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[tuple[Any, Any]]:
        return self.dataset.buffer
