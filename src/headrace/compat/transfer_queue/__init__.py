"""TransferQueue's API over Headrace. The distribution in `dropin/` offers it as `import transfer_queue`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from headrace.compat.transfer_queue.client import AsyncTransferQueueClient, TransferQueueClient
from headrace.compat.transfer_queue.errors import StorageKeyNotFoundError
from headrace.compat.transfer_queue.interface import (
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    close,
    get_client,
    get_metrics_endpoint,
    init,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
    load_checkpoint,
    save_checkpoint,
)
from headrace.compat.transfer_queue.kv_metadata import KVBatchMeta
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.samplers import (
    BaseSampler,
    GRPOGroupNSampler,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
    StreamingTokenBudgetSampler,
)

# These import torch or Ray, so they wait until they are asked for.
_LATER = {
    "StreamingDataLoader": "streaming",
    "StreamingDataset": "streaming",
    "SimpleStorageUnit": "actors",
    "TransferQueueController": "wiring",
    "get_placement_group": "actors",
    "process_zmq_server_info": "actors",
}

__all__ = [
    "AsyncTransferQueueClient",
    "BaseSampler",
    "BatchMeta",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "RankAwareSampler",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "StorageKeyNotFoundError",
    "StreamingTokenBudgetSampler",
    "TransferQueueClient",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]
__all__ += ["StreamingDataLoader", "StreamingDataset"]


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module 'transfer_queue' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LATER[name]}"), name)
