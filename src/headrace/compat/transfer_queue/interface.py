"""The functions of `transfer_queue`, which share one client in each process."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from headrace.client import lowlevel
from headrace.client.drivers import Offload, Operation, importing
from headrace.client.rows import names
from headrace.compat.transfer_queue import checkpoints, picking, starting, values, writing
from headrace.compat.transfer_queue.address import Running
from headrace.compat.transfer_queue.client import AS_PUT, JAGGED, TransferQueueClient, key_list
from headrace.compat.transfer_queue.errors import KeyNotFound, NotAttached, RequestError
from headrace.compat.transfer_queue.faces import awaitable, blocking
from headrace.compat.transfer_queue.kv_metadata import KVBatchMeta
from headrace.compat.transfer_queue.values import Parser
from headrace.errors import InvalidArgument, InvalidType, NotFound
from headrace.protocol.tags import Tags
from headrace.switch import releases

# Callers set both to None to detach.
_TQ_CLIENT: TransferQueueClient | None = None
_TQ_CONTROLLER: Any = None
_started: list[Running] = []  # by this process, which stays their owner even when detached
_lock = threading.RLock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _started.clear()


os.register_at_fork(after_in_child=_forget_parent)


def _attach(running: Running) -> TransferQueueClient:
    global _TQ_CLIENT, _TQ_CONTROLLER
    client = TransferQueueClient(f"TransferQueueClient_{os.getpid()}", running.info)
    client.initialize_storage_manager("SimpleStorage")
    _TQ_CLIENT, _TQ_CONTROLLER = client, running.controller
    return client


def _is_attached() -> bool:
    try:
        return _TQ_CLIENT is not None and _TQ_CLIENT.get_partition_list() is not None
    except RequestError:
        return False  # its service was closed, and there may be a new one


def init(conf: Any = None) -> Any:
    """Starts the service and returns the merged config; or attaches to the running one and returns `conf`."""
    with _lock:
        if _is_attached():
            return conf
        running, config = starting.find_or_start(conf)
        if config is not None:
            _started.append(running)
        _attach(running)
        return conf if config is None else config


def close() -> None:
    """Stops the service and drops its data, if this process started it. Any other process only detaches."""
    global _TQ_CLIENT, _TQ_CONTROLLER
    with _lock:
        client, _TQ_CLIENT, _TQ_CONTROLLER = _TQ_CLIENT, None, None
        if client is not None:
            client.close()
        while _started:
            _started.pop().stop()


def get_client() -> TransferQueueClient:
    if _TQ_CLIENT is None:
        raise NotAttached("TransferQueue is not initialized in this process: call init() first")
    return _TQ_CLIENT


def _client() -> TransferQueueClient:
    if _TQ_CLIENT is None:
        with _lock:
            if _TQ_CLIENT is None and (running := starting.find()) is not None:
                _attach(running)
    return get_client()


def _attached() -> Operation[TransferQueueClient]:
    """`_client` for an operation. Finding the service blocks, on Ray or on `_lock`, so it leaves the event loop."""
    return _TQ_CLIENT or (yield Offload(_client))


def get_metrics_endpoint() -> str | None:
    """The `host:port` that serves `/metrics`, or None if metrics are off."""
    try:
        return _client()._info.metrics_endpoint
    except NotAttached:
        return None


def save_checkpoint(
    checkpoint_dir: checkpoints.PathLike, *, include_storage: bool = True, metadata: Mapping[str, Any] | None = None
) -> None:
    """Saves one consistent moment. Values live in memory, so they are always included."""
    client = _client()
    blocking(checkpoints.save)(client._session, client._rules, checkpoint_dir, metadata)


def load_checkpoint(checkpoint_dir: checkpoints.PathLike) -> None:
    """Replaces all state with a checkpoint's."""
    client = _client()
    blocking(checkpoints.load)(client._session, client._rules, checkpoint_dir)


def _kv_put(
    key: str, partition_id: str, fields: Any = None, tag: Tags | None = None, data_parser: Parser | None = None
) -> Operation[KVBatchMeta]:
    """Writes one row's fields, from a dict of its values or a TensorDict of one row, and merges its tag."""
    if fields is None and tag is None:
        raise InvalidArgument("a put needs at least one of `fields` and `tag`")
    if isinstance(fields, dict):
        fields = {name: values.one_row(name, value, dense=data_parser is not None) for name, value in fields.items()}
    elif fields is not None and not values.is_tensordict(fields):
        raise InvalidType(f"`fields` must be a dict or a TensorDict, not a {type(fields).__name__}")
    return _upsert(key_list([key]), partition_id, fields, None if tag is None else [tag], data_parser)


def _kv_batch_put(
    keys: list[str],
    partition_id: str,
    fields: Any = None,
    tags: Sequence[Tags] | None = None,
    data_parser: Parser | None = None,
) -> Operation[KVBatchMeta]:
    """Writes fields, from a TensorDict with a row for each key, and merges tags."""
    keys = key_list(keys)
    if fields is None and tags is None:
        raise InvalidArgument("a put needs at least one of `fields` and `tags`")
    if fields is not None and (count := values.row_count(fields)) != len(keys):
        raise InvalidArgument(f"`fields` has {count} rows, which does not match the {len(keys)} keys")
    return _upsert(keys, partition_id, fields, tags, data_parser)


def _upsert(
    keys: list[str], partition: str, fields: Any, tags: Sequence[Tags] | None, parser: Parser | None
) -> Operation[KVBatchMeta]:
    client, meta = (yield from _attached()), KVBatchMeta(partition_id=partition)
    fields = yield from values.parsed(fields, parser)
    updated = yield from writing.upsert(client._session, client._rules, partition, keys, fields, tags)
    meta.keys, meta.tags, meta.fields = list(keys), updated.tags, sorted(updated.fields)
    return meta


def _kv_batch_get(
    keys: list[str] | str, partition_id: str, select_fields: list[str] | str | None = None
) -> Operation[Any]:
    """A TensorDict of the fields that all these keys have, or of those among them that are selected."""
    wanted, session, dense = key_list(keys), (yield from _attached())._session, releases.followed().dense_reads
    fields, reading = (
        None if select_fields is None else names(select_fields, "select_fields"),
        AS_PUT if dense else JAGGED,
    )
    yield from importing("tensordict")
    try:
        _, columns = yield from lowlevel.read_rows(session, partition_id, wanted, fields, reading, common_only=True)
    except NotFound as error:
        raise KeyNotFound(str(error)) from None
    if not columns:
        table = None if select_fields is None else (yield from picking.describe(session, partition_id, wanted, False))
        if table is None or not picking.common_fields(table):
            raise InvalidArgument(f"these keys of `{partition_id}` are not ready: no field is written on all of them")
    return values.as_batch(columns, len(wanted), dense)


def _kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: list[str] | str | None = None) -> Operation[Any]:
    """`kv_batch_get` for the keys, partition and fields of `meta`."""
    if meta.partition_id is None:
        raise InvalidArgument("this KVBatchMeta has no partition_id")
    if select_fields is None:
        return _kv_batch_get(meta.keys, meta.partition_id, meta.fields)
    selected = list(names(select_fields, "select_fields"))
    if outside := sorted(set(selected).difference(meta.fields or ())):
        raise InvalidArgument(f"select_fields {outside} not found in the metadata's fields, {meta.fields}")
    return _kv_batch_get(meta.keys, meta.partition_id, selected)


def _kv_list(partition_id: str | None = None) -> Operation[dict[str, dict[str, Tags]]]:
    """`{partition: {key: tag}}`, for one partition or all."""
    client = yield from _attached()
    return (yield from client._kv_list(partition_id))


def _kv_clear(keys: list[str] | str, partition_id: str) -> Operation[None]:
    """Removes these rows. Keys that do not exist are no error."""
    rows, missing_ok = key_list(keys), not releases.followed().needs_every_key
    client = yield from _attached()
    with suppress(NotFound):
        yield from lowlevel.delete_rows(client._session, partition_id, rows, missing_ok=missing_ok)


kv_put, async_kv_put = blocking(_kv_put), awaitable(_kv_put)
kv_batch_put, async_kv_batch_put = blocking(_kv_batch_put), awaitable(_kv_batch_put)
kv_batch_get, async_kv_batch_get = blocking(_kv_batch_get), awaitable(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = blocking(_kv_batch_get_by_meta), awaitable(_kv_batch_get_by_meta)
kv_list, async_kv_list = blocking(_kv_list), awaitable(_kv_list)
kv_clear, async_kv_clear = blocking(_kv_clear), awaitable(_kv_clear)
