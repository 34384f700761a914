"""The clients. Each method is one operation, in a blocking and an asyncio form."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from headrace import columns as codec
from headrace.client import fetching, lowlevel
from headrace.client.drivers import Operation, importing
from headrace.client.handle import Handle
from headrace.client.listing import list_all
from headrace.client.rows import names, row_tags
from headrace.client.session import Session
from headrace.compat.transfer_queue import checkpoints, picking, progress, sealing, values, writing
from headrace.compat.transfer_queue.address import ServerInfo
from headrace.compat.transfer_queue.config import OLDER_BACKEND, require_backend
from headrace.compat.transfer_queue.errors import RequestError, StorageKeyNotFoundError
from headrace.compat.transfer_queue.faces import awaitable, blocking
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.samplers import require_positive
from headrace.errors import InvalidArgument, InvalidType, NotFound
from headrace.protocol.tags import Tags
from headrace.switch import releases

JAGGED = fetching.Reading(codec.ReadOptions(jagged=True, own_dtypes=True))
AS_PUT = fetching.Reading(codec.ReadOptions(own_dtypes=True))
Path = str | os.PathLike[str]


def key_list(keys: Any) -> list[Any]:
    if isinstance(keys, str):
        keys = [keys]
    if not isinstance(keys, list):
        raise InvalidType(f"keys must be a string or a list of strings, not a {type(keys).__name__}")
    if not keys:
        raise InvalidArgument("keys is an empty list")
    if set(map(type, keys)) == {str}:
        return keys
    if not all(isinstance(key, str) for key in keys):
        raise InvalidType("all keys must be strings")
    return list(map(str.__str__, keys))  # numpy's strings, say


class AsyncTransferQueueClient:
    """A client of the service at `controller_info`. It is tied to no thread, event loop or Ray job."""

    def __init__(
        self,
        client_id: str,
        controller_info: ServerInfo | None,
        zmq_io_threads: int | None = None,
        zmq_max_sockets: int | None = None,
    ) -> None:
        if controller_info is None:
            raise InvalidArgument("controller_info cannot be None: pass `controller.zmq_info` of the config from init")
        if not isinstance(controller_info, ServerInfo):
            raise InvalidType(f"controller_info must be a config's zmq_info, not a {type(controller_info).__name__}")
        self.client_id, self._info, self._rules = client_id, controller_info, controller_info.rules
        self._handle = Handle(controller_info.options())
        self._backend: str | None = None

    def initialize_storage_manager(self, manager_type: str, config: Any = None) -> None:
        """Connects. The service knows its own stores, so `config` is not needed."""
        require_backend(manager_type)
        if self._backend is None:
            blocking(self._session.open)()
        self._backend = manager_type

    def close(self) -> None:
        """Ends this client, and nothing else."""
        self._session.close()

    @property
    def _session(self) -> Session:
        return self._handle.session

    def _require_storage(self) -> None:
        if self._backend is None:
            raise RequestError("Storage manager not initialized: call initialize_storage_manager first")

    def _put(
        self,
        data: Any,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: values.Parser | None = None,
        custom_meta: Sequence[Tags] | None = None,
        is_last: bool = False,
    ) -> Operation[BatchMeta]:
        """Appends rows to a partition, or writes to the rows of `metadata`. `is_last` says that no more will come."""
        self._require_storage()
        if metadata is None and partition_id is None:
            raise InvalidArgument("partition_id must be provided if metadata is not given")
        if metadata is not None and not metadata:
            raise InvalidArgument("metadata cannot be empty")
        count = values.row_count(data)
        if metadata is None:
            assert partition_id is not None
            session, rules = self._session, self._rules

            def append(seal: bool) -> Operation[BatchMeta]:
                parsed = yield from values.parsed(data, data_parser)
                return (yield from writing.append(session, rules, partition_id, count, parsed, custom_meta, seal))

            return (yield from sealing.appending(session, partition_id, is_last, append))
        data = yield from values.parsed(data, data_parser)
        yield from writing.write_back(self._session, metadata, data, custom_meta)
        for partition in dict.fromkeys(metadata.partition_ids) if is_last else ():
            yield from lowlevel.seal(self._session, partition)
        return metadata

    def _get_meta(
        self,
        data_fields: Iterable[str],
        batch_size: int | None = None,
        partition_id: str | None = None,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
    ) -> Operation[BatchMeta]:
        """Consumes ready rows for a task ("fetch"), makes new ones ("insert") or lists all ("force_fetch")."""
        if partition_id is None:
            raise InvalidArgument("get_meta needs a partition_id")
        fields = tuple(dict.fromkeys(names(data_fields, "data_fields")))
        size = None if batch_size is None else operator.index(batch_size)
        if mode == "fetch":
            if task_name is None:
                raise InvalidArgument("a fetch needs a task_name")
            session, rules, config = self._session, self._rules, sampling_config or {}
            return (
                yield from picking.fetch(session, rules, partition_id, task_name, fields, size, config, token_budget)
            )
        if mode == "insert":
            require_positive(batch_size=size or 0)
            meta = yield from writing.append(self._session, self._rules, partition_id, size or 0, None)
            meta._described = dict.fromkeys(fields)
            return meta
        if mode != "force_fetch":
            raise InvalidArgument(f"mode must be 'fetch', 'insert' or 'force_fetch', not {mode!r}")
        table = yield from lowlevel.describe_rows(self._session, partition_id, None, shapes=True)
        return picking.meta_of(partition_id, table, fields)

    def _get_data(self, metadata: BatchMeta) -> Operation[Any]:
        """A TensorDict of the metadata's fields and rows."""
        self._require_storage()
        yield from importing("tensordict")
        fields = tuple(metadata.field_names) if metadata else ()
        dense = self._backend == OLDER_BACKEND or releases.followed().dense_reads
        if not fields:
            return values.as_batch({}, 0)
        rows, reading = metadata.global_indexes, AS_PUT if dense else JAGGED
        if (partition := writing.only_partition(metadata)) is not None:
            return values.as_batch((yield from self._read(partition, rows, fields, reading)), len(rows), dense)
        columns: dict[str, Any] = {name: [None] * len(rows) for name in fields}
        for partition, positions in metadata._positions_by_partition().items():
            part = yield from self._read(partition, [rows[at] for at in positions], fields, AS_PUT)
            for name, column in part.items():
                for position, cell in zip(positions, values.rows_of(column)):
                    columns[name][position] = cell
        return values.as_batch(columns, len(rows), dense)

    def _read(
        self, partition: str, rows: list[Any], fields: tuple[str, ...], reading: fetching.Reading
    ) -> Operation[dict[str, Any]]:
        try:
            return (yield from lowlevel.read_rows(self._session, partition, rows, fields, reading)).values
        except NotFound as error:
            table = yield from picking.describe(self._session, partition, rows[:1], shapes=False)
            if table is not None and table.rows and not table.fields.keys() >= set(fields):
                raise
            raise StorageKeyNotFoundError(str(error)) from None

    def _set_custom_meta(self, metadata: BatchMeta) -> Operation[None]:
        """Replaces the rows' stored tags with those in `metadata`."""
        tags = row_tags(metadata.custom_meta, metadata.size, None, None) or []
        for partition, positions in metadata._positions_by_partition().items():
            by_row = {metadata.global_indexes[at]: tags[at] for at in positions}
            yield from lowlevel.replace_tags(self._session, partition, by_row)
        metadata._tags_were_stored()

    def _clear_samples(self, metadata: BatchMeta) -> Operation[None]:
        self._require_storage()
        for partition, positions in metadata._positions_by_partition().items():
            rows = [metadata.global_indexes[at] for at in positions]
            yield from lowlevel.delete_rows(self._session, partition, rows, missing_ok=True)

    def _clear_partition(self, partition_id: str) -> Operation[None]:
        self._require_storage()
        yield from lowlevel.clear(self._session, partition_id)
        if self._rules.has_sampler_process:
            yield from picking.call_hook(self._session, "clear_cache", partition_id)

    def _get_partition_list(self) -> Operation[list[str]]:
        return lowlevel.partition_names(self._session)

    def _get_production_status(self, data_fields: Iterable[str], partition_id: str) -> Operation[progress.Flags]:
        """The rows' indexes, and for each row and field whether it is ready."""
        return progress.produced_flags(self._session, self._rules, partition_id, names(data_fields, "data_fields"))

    def _get_consumption_status(self, task_name: str, partition_id: str) -> Operation[progress.Flags]:
        """The rows' indexes, and for each row whether the task has consumed it."""
        return progress.consumed_flags(self._session, self._rules, partition_id, task_name)

    def _check_production_status(self, data_fields: Iterable[str], partition_id: str) -> Operation[bool]:
        status, fields = (yield from progress.status(self._session, partition_id)), names(data_fields, "data_fields")
        return bool(fields) and not progress.reserved(self._rules, status) and progress.all_produced(status, fields)

    def _check_consumption_status(self, task_name: str, partition_id: str) -> Operation[bool]:
        status = yield from progress.status(self._session, partition_id)
        return bool(status.rows) and not progress.reserved(self._rules, status) and progress.done(status, task_name)

    def _check_production_completed(self, partition_id: str) -> Operation[bool]:
        """Whether the last insert was declared, and every row has been written to."""
        return progress.completed(self._session, partition_id)

    def _check_stream_drained(self, task_name: str, partition_id: str) -> Operation[bool]:
        """Whether the last insert was declared, and the task has consumed every row."""
        return progress.stream_drained((yield from progress.status(self._session, partition_id)), task_name)

    def _check_window_drained(
        self, task_name: str, partition_id: str, window_id: int, window_quota: int | None = None
    ) -> Operation[bool]:
        """Whether the sampler has no more rows for this window, which is the rows of one optimizer step."""
        return progress.window_drained(self._session, self._rules, partition_id, task_name, window_id, window_quota)

    def _reset_consumption(self, partition_id: str, task_name: str | None = None) -> Operation[bool]:
        yield from lowlevel.reset(self._session, partition_id, task_name)
        return True

    def _kv_retrieve_meta(self, keys: list[str] | str, partition_id: str, create: bool = False) -> Operation[BatchMeta]:
        """The rows of these keys, with the fields that all have. Missing keys are left out, or created."""
        wanted = key_list(keys)
        if create:
            yield from writing.upsert(self._session, self._rules, partition_id, [*dict.fromkeys(wanted)], None, None)
        table = yield from picking.describe(self._session, partition_id, wanted)
        if table is None or (len(table.rows) < len(wanted) and releases.followed().needs_every_key):
            return BatchMeta.empty()
        return picking.meta_of(partition_id, table)

    def _kv_retrieve_keys(self, global_indexes: list[int] | int, partition_id: str) -> Operation[list[str | None]]:
        rows: Any = [global_indexes] if isinstance(global_indexes, Integral) else global_indexes
        if not isinstance(rows, list) or not all(isinstance(row, Integral) for row in rows):
            raise InvalidType("global_indexes must be an int or a list of ints")
        if not rows:
            raise InvalidArgument("global_indexes is an empty list")
        table = yield from lowlevel.describe_rows(self._session, partition_id, list(map(int, rows)))
        return list(map(dict(zip(table.rows, table.keys)).get, rows))

    def _kv_list(self, partition_id: str | None = None) -> Operation[dict[str, dict[str, Tags]]]:
        """`{partition: {key: tag}}`, for one partition or all."""
        if isinstance(partition_id, str):
            listing = yield from list_all(self._session, partition_id, keyed_only=True)
            return {} if listing is None else {partition_id: listing}
        return (yield from lowlevel.list_keys(self._session, partition_id))

    def _save_controller_checkpoint(self, path: Path) -> Operation[None]:
        """Rows and values are saved together, so this file holds everything."""
        return checkpoints.save_file(self._session, self._rules, path)

    def _load_controller_checkpoint(self, path: Path) -> Operation[None]:
        return checkpoints.load_file(self._session, self._rules, path)

    def _save_storage_checkpoint(self, checkpoint_dir: Path) -> Operation[None]:
        """Rows and values are saved together, so this too holds everything."""
        self._require_storage()
        return checkpoints.save_state(self._session, self._rules, checkpoint_dir)

    def _load_storage_checkpoint(self, checkpoint_dir: Path) -> Operation[None]:
        self._require_storage()
        return checkpoints.load_state(self._session, self._rules, checkpoint_dir)

    async_put = awaitable(_put)
    async_get_meta = awaitable(_get_meta)
    async_get_data = awaitable(_get_data)
    async_set_custom_meta = awaitable(_set_custom_meta)
    async_clear_samples = awaitable(_clear_samples)
    async_clear_partition = awaitable(_clear_partition)
    async_get_partition_list = awaitable(_get_partition_list)
    async_get_production_status = awaitable(_get_production_status)
    async_get_consumption_status = awaitable(_get_consumption_status)
    async_check_production_status = awaitable(_check_production_status)
    async_check_consumption_status = awaitable(_check_consumption_status)
    async_check_production_completed = awaitable(_check_production_completed)
    async_check_stream_drained = awaitable(_check_stream_drained)
    async_check_window_drained = awaitable(_check_window_drained)
    async_reset_consumption = awaitable(_reset_consumption)
    async_kv_retrieve_meta = awaitable(_kv_retrieve_meta)
    async_kv_retrieve_keys = awaitable(_kv_retrieve_keys)
    async_kv_list = awaitable(_kv_list)
    async_save_controller_checkpoint = awaitable(_save_controller_checkpoint)
    async_load_controller_checkpoint = awaitable(_load_controller_checkpoint)
    async_save_storage_checkpoint = awaitable(_save_storage_checkpoint)
    async_load_storage_checkpoint = awaitable(_load_storage_checkpoint)
    async_clear = async_clear_partition  # its name in 0.1.5


class TransferQueueClient(AsyncTransferQueueClient):
    """Adds a blocking twin of each method, which also works inside a running event loop."""

    put = blocking(AsyncTransferQueueClient._put)
    get_meta = blocking(AsyncTransferQueueClient._get_meta)
    get_data = blocking(AsyncTransferQueueClient._get_data)
    set_custom_meta = blocking(AsyncTransferQueueClient._set_custom_meta)
    clear_samples = blocking(AsyncTransferQueueClient._clear_samples)
    clear_partition = blocking(AsyncTransferQueueClient._clear_partition)
    get_partition_list = blocking(AsyncTransferQueueClient._get_partition_list)
    get_production_status = blocking(AsyncTransferQueueClient._get_production_status)
    get_consumption_status = blocking(AsyncTransferQueueClient._get_consumption_status)
    check_production_status = blocking(AsyncTransferQueueClient._check_production_status)
    check_consumption_status = blocking(AsyncTransferQueueClient._check_consumption_status)
    check_production_completed = blocking(AsyncTransferQueueClient._check_production_completed)
    check_stream_drained = blocking(AsyncTransferQueueClient._check_stream_drained)
    check_window_drained = blocking(AsyncTransferQueueClient._check_window_drained)
    reset_consumption = blocking(AsyncTransferQueueClient._reset_consumption)
    kv_retrieve_meta = blocking(AsyncTransferQueueClient._kv_retrieve_meta)
    kv_retrieve_keys = blocking(AsyncTransferQueueClient._kv_retrieve_keys)
    kv_list = blocking(AsyncTransferQueueClient._kv_list)
    save_controller_checkpoint = blocking(AsyncTransferQueueClient._save_controller_checkpoint)
    load_controller_checkpoint = blocking(AsyncTransferQueueClient._load_controller_checkpoint)
    save_storage_checkpoint = blocking(AsyncTransferQueueClient._save_storage_checkpoint)
    load_storage_checkpoint = blocking(AsyncTransferQueueClient._load_storage_checkpoint)
    clear = clear_partition
