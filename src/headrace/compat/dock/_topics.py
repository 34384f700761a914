"""The topic client. All that it knows lies in the service, so clients in many processes agree."""

from __future__ import annotations

import random
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from headrace.client.client import Client
from headrace.client.partition import Partition
from headrace.client.rows import listed
from headrace.compat.dock._holds import Holds
from headrace.compat.dock._notes import Notes
from headrace.compat.dock._padding import LENGTHS, padded, to_cells
from headrace.compat.dock._partial import KEPT_AS_TAGS, PartialTable
from headrace.compat.dock._registry import Registry
from headrace.compat.dock._table import PROMPTS, RESPONSES, ROLLOUT, TRAIN, Found, Read, Spec, Table, whole_numbers
from headrace.entry import connect
from headrace.errors import InvalidArgument, InvalidType, NotFound, Unavailable
from headrace.settings import MAX_ROWS_PER_CALL

T = TypeVar("T")

DEFAULT = "default_topic"
FILLER_INDEX = -2
Experience = tuple[dict[str, Any], list[int]] | tuple[None, None]


class TopicClient:
    """Clients of one service and namespace share their topics. It can be pickled, and shared between threads."""

    def __init__(self, client: Client | None = None, namespace: str = "topics") -> None:
        if not isinstance(namespace, str) or not namespace or "/" in namespace:
            raise InvalidArgument(f"a namespace is a name without a slash, not {namespace!r}")
        self._client, self._owns_client = client or connect(), client is None
        self._namespace = namespace
        self._registry = Registry(self._client.partition(namespace))
        self._partitions: dict[Spec, tuple[Partition, Notes]] = {}
        self._holds: defaultdict[str, Holds] = defaultdict(Holds)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._client, self._namespace)

    def __enter__(self) -> TopicClient:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(failed=error is not None)

    def close(self) -> None:
        """Acknowledges what this client has read. The topics stay."""
        self._close(failed=False)

    def _close(self, failed: bool) -> None:
        for topic in list(self._holds):
            with suppress(NotFound, Unavailable):
                table = self._table(topic)
                table.acknowledge([] if failed else None)
                for consumer in table.spec.consumers:
                    table.holds.release(consumer)
        self._holds.clear()
        if self._owns_client:
            self._client.close()

    # Finding a topic

    def _table(self, topic: str) -> Table:
        record = self._registry.settled(_name(topic))
        return self._open(record.spec, record.groups)

    def _read_consistently(
        self, topic: str, read: Callable[[Table], T], undo: Callable[[Table, T], None] | None = None
    ) -> T:
        """Reads a table, and does so again if a step has ended meanwhile."""
        while True:
            record = self._registry.settled(_name(topic))
            table = self._open(record.spec, record.groups)
            try:
                result = read(table)
            except (NotFound, InvalidArgument):
                if self._registry.is_current(record):
                    raise
                continue
            if self._registry.is_current(record):
                return result
            if undo is not None:
                undo(table, result)

    @contextmanager
    def _changing(self, topic: str) -> Iterator[Table]:
        with self._registry.changing(_name(topic)):
            record = self._registry.find(topic)
            yield self._open(record.spec, record.groups)

    def _open(self, spec: Spec, groups: list[int]) -> Table:
        partial = spec.max_age > 1
        if spec not in self._partitions:
            rules: dict[str, Any] = {"generator": ROLLOUT, "quota": spec.gbs_train} if partial else {}
            rows = self._client.partition(f"{self._namespace}/rows/{spec.name}", group_size=spec.group_size, **rules)
            self._partitions[spec] = rows, Notes(self._client.partition(f"{self._namespace}/notes/{spec.name}"))
        return (PartialTable if partial else Table)(spec, groups, self._partitions[spec][0], self._holds[spec.name])

    def _notes(self, table: Table) -> Notes:
        return self._partitions[table.spec][1]

    def _publish(self, table: Table) -> None:
        self._registry.publish(table.spec, table.groups)

    # Declaring and clearing

    def add_topic(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        experience_columns: Iterable[str],
        experience_consumers: Iterable[str],
        timeout: float | None = 5.0,
        metrics: Mapping[str, Any] | None = None,
        max_age: int = 1,
        gbs_train: int = 0,
        topic: str = DEFAULT,
        *,
        GBS_train: int | None = None,
    ) -> None:
        """Declares a table of `prompts_num * n_samples_per_prompt` empty rows."""
        gbs_train = renamed_gbs_train(gbs_train, GBS_train)
        columns, consumers = _names(experience_columns, "columns"), _names(experience_consumers, "consumers")
        if LENGTHS in columns:
            raise InvalidArgument(f"`{LENGTHS}` is the name of a batch's true lengths, so it cannot be a column's")
        if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
            raise InvalidArgument(f"timeout must be None or a number of seconds, not {timeout!r}")
        if _count("max_age", max_age) > 1:
            if not _count("gbs_train", gbs_train, least=0):
                raise InvalidArgument(f"max_age={max_age} needs gbs_train, the number of groups trained in a step")
            columns = _names([*columns, PROMPTS, RESPONSES, *KEPT_AS_TAGS], "columns")
            consumers = _names([*consumers, ROLLOUT, TRAIN], "consumers")
        seed = random.SystemRandom().getrandbits(62)
        spec = Spec(_name(topic), n_samples_per_prompt, columns, consumers, timeout, max_age, gbs_train, seed)
        spec, first_metrics = _sized(spec, prompts_num, n_samples_per_prompt), _metrics(metrics)
        self._registry.add(spec)
        try:
            with self._changing(topic):
                self._notes(self._renew(spec, prompts_num)).add_metrics(first_metrics)
        except BaseException:
            self._registry.partition.delete([topic])
            raise

    def _renew(self, spec: Spec, prompts_num: int) -> Table:
        table = self._open(spec, [])
        self._empty(table)
        table.allocate(prompts_num)
        self._publish(table)
        return table

    def _empty(self, table: Table) -> None:
        table.partition.clear()
        self._notes(table).clear()
        self._holds.pop(table.spec.name, None)

    def clear_topic(self, topic: str = DEFAULT) -> None:
        with self._changing(topic) as table:
            self._renew(table.spec, len(table.groups))

    def clear_and_resize_topic(self, prompts_num: int, n_samples_per_prompt: int, topic: str = DEFAULT) -> None:
        with self._changing(topic) as table:
            spec = _sized(table.spec, prompts_num, n_samples_per_prompt)
            self._empty(table)
            self._renew(spec, prompts_num)

    def delete_topic(self, topic: str = DEFAULT) -> None:
        with self._changing(topic) as table:
            self._empty(table)
            self._registry.partition.delete([topic])
            self._partitions.pop(table.spec, None)

    def reset_all(self) -> None:
        """Deletes every topic of the namespace."""
        for topic in self._registry.partition.list():
            self.delete_topic(str(topic))

    def reset_consumer_status(self, consumer: str, indexes: Any = None, topic: str = DEFAULT) -> None:
        table = self._table(topic)
        table.declared("consumer", [consumer])
        table.reset(consumer, None if indexes is None else table.rows_at(indexes))

    def clear_data_status(self, columns: Iterable[str], indexes: Any, topic: str = DEFAULT) -> None:
        table = self._table(topic)
        table.erase(table.rows_at(indexes), table.declared("column", columns))

    def register_consumer_columns_dict(self, columns_dict: Mapping[str, Iterable[str]], topic: str = DEFAULT) -> None:
        """Sets the columns that these consumers get when they name none."""
        table = self._table(topic)
        consumers = table.declared("consumer", columns_dict)
        self._registry.set_columns(topic, {name: table.declared("column", columns_dict[name]) for name in consumers})

    def get_columns(self, consumer: str, topic: str = DEFAULT) -> list[str]:
        self._table(topic).declared("consumer", [consumer])
        return list(self._registry.find(topic).columns.get(consumer, ()))

    # Experience

    def put_experience(
        self,
        data_dict: Mapping[str, Any],
        indexes: Any,
        unpad: bool = True,
        data_status: str = "ready",
        topic: str = DEFAULT,
    ) -> None:
        """Writes or overwrites cells, skipping negative indexes. It acknowledges these rows, if they were read here."""
        began, table = time.perf_counter(), self._table(topic)
        if data_status not in ("ready", "partial_ready"):
            raise InvalidArgument(f"data_status must be 'ready' or 'partial_ready', not {data_status!r}")
        cells, indexes = to_cells(data_dict, unpad), whole_numbers(indexes)
        for name in table.declared("column", cells):
            if len(cells[name]) != len(indexes):
                raise InvalidArgument(f"column `{name}` has {len(cells[name])} rows for {len(indexes)} indexes")
        if last := {index: position for position, index in enumerate(indexes) if index >= 0}:
            cells = {name: [column[position] for position in last.values()] for name, column in cells.items()}
            table.write(table.rows_at(last), cells, data_status == "ready")
        self._notes(table).add_time("put", time.perf_counter() - began)

    def get_experience(
        self,
        consumer: str,
        experience_columns: Iterable[str] | None = None,
        experience_count: int | None = None,
        indexes: Any = None,
        get_n_samples: bool = True,
        pad: bool = True,
        use_batch_seqlen_balance: bool = False,
        dp_size: int = 1,
        require_dp_padding: bool = False,
        allow_partial_ready_data: bool = False,
        topic: str = DEFAULT,
    ) -> Experience:
        """Returns `(batch, indexes)`, or `(None, None)` if too few rows are ready. It acknowledges the last read."""
        began, table = time.perf_counter(), self._table(topic)
        table.declared("consumer", [consumer])
        asked = self.get_columns(consumer, topic) if experience_columns is None else experience_columns
        read = Read(consumer, table.declared("column", asked), allow_partial_ready_data)
        if not read.columns:
            raise InvalidArgument(f"`{consumer}` names no columns, and has none registered")
        dp_size = _count("dp_size", dp_size)
        if indexes is not None:
            found = self._named(topic, read, whole_numbers(indexes))
        else:
            count, group = _count("experience_count", experience_count), table.spec.group_size
            if get_n_samples and count % group and not (isinstance(table, PartialTable) and consumer == ROLLOUT):
                raise InvalidArgument(f"experience_count={count} is not a multiple of the group size, {group}")
            table.acknowledge([consumer])
            found = self._read_consistently(
                topic, lambda t: t.sampled(read, count, get_n_samples, use_batch_seqlen_balance), Table.undo
            )
        if not found.rows:
            return None, None
        try:
            fill = -len(found.rows) % dp_size if require_dp_padding else 0
            cells = {name: column + [column[-1].clone() for _ in range(fill)] for name, column in found.cells.items()}
            batch: dict[str, Any] = padded(cells) if pad else cells
            self._notes(table).add_time("get", time.perf_counter() - began)
        except BaseException:
            self._holds[topic].release(consumer, found.rows)
            raise
        return batch, found.indexes + [FILLER_INDEX] * fill

    def _named(self, topic: str, read: Read, indexes: list[int]) -> Found:
        """Waits for the rows, consumed or not. After the topic's timeout, gives those that are ready."""
        began = time.monotonic()

        def wait_and_read(table: Table) -> Found:
            rows, timeout = table.rows_at(indexes), table.spec.timeout
            table.acknowledge([read.consumer])
            return table.named(read, rows, timeout and max(0.0, began + timeout - time.monotonic()))

        return self._read_consistently(topic, wait_and_read, Table.undo)

    def prefetch_request_index(self, experience_num: int, topic: str = DEFAULT) -> list[int] | None:
        """Reserves the next rows: fewer near the end, and None once the table is full."""
        count = _count("experience_num", experience_num)
        with self._changing(topic) as table:
            start = self._notes(table).reserve(count)
        return list(range(start, min(start + count, table.size))) or None

    # Progress

    def all_consumed(self, consumer: str, get_n_samples: bool = True, topic: str = DEFAULT) -> bool:
        """Whether the consumer has been handed all its rows of this step. It acknowledges the last read."""

        def ask(table: Table) -> bool:
            table.acknowledge(table.declared("consumer", [consumer]))
            return table.all_consumed(consumer)

        return self._read_consistently(topic, ask)

    def all_updated(self, column: str, topic: str = DEFAULT) -> bool:
        return self._read_consistently(
            topic, lambda table: table.written(*table.declared("column", [column])) == table.size
        )

    def get_incomplete_response_num(self, topic: str = DEFAULT) -> int:
        self._table(topic).declared("column", [PROMPTS, RESPONSES])
        return self._read_consistently(topic, lambda table: table.written(PROMPTS) - table.written(RESPONSES))

    def get_partial_rollout_stop_signal(self, require_max_age_all_finished: bool = True, topic: str = DEFAULT) -> bool:
        """Whether a step's groups are complete, and by default the rows in their last round too."""
        self._table(topic).declared("consumer", [ROLLOUT])
        return self._read_consistently(topic, lambda table: table.may_update(require_max_age_all_finished))

    def get_response_versions(self, indexes: Any, topic: str = DEFAULT) -> list[list[int]]:
        """Under partial rollout: for each token of these responses, how many steps had ended when it was generated."""
        indexes = whole_numbers(indexes)
        return self._read_consistently(topic, lambda table: _partial(table).versions(table.rows_at(indexes)))

    def refine_topic_for_partial_rollout(self, topic: str = DEFAULT, *, consumer: str = TRAIN) -> int:
        """Ends a step: evicts the rows that were trained, and returns how many. Indexes change."""
        return self._end_step(topic, consumer, grow_older=False)

    def _end_step(self, topic: str, consumer: str, grow_older: bool) -> int:
        with self._changing(topic) as table:
            table.declared("consumer", [consumer])
            if evicted := _partial(table).evict(consumer):
                if grow_older:
                    _partial(table).grow_older()
                self._publish(table)
            self._notes(table).clear()
            self._notes(table).reserve(table.written(PROMPTS))
        return evicted

    def increment_ages(self, topic: str = DEFAULT) -> None:
        """Ages the groups that have generated something, and puts the oldest first."""
        with self._changing(topic) as table:
            _partial(table).require_no_rollout()
            _partial(table).grow_older()
            self._publish(table)

    # Metrics

    def update_metrics(self, key: str = "", value: Any = None, cumulate: bool = False, topic: str = DEFAULT) -> None:
        """Without a key, `value` is a dict of several."""
        self._notes(self._table(topic)).add_metrics({key: value} if key else _metrics(value), cumulate)

    def get_metrics(self, topic: str = DEFAULT) -> dict[str, Any]:
        return self._notes(self._table(topic)).metrics()

    def get_timings(self, topic: str = DEFAULT) -> dict[str, float]:
        """The seconds that all clients have spent in this step, under "put" and "get"."""
        return self._notes(self._table(topic)).timings()


def _partial(table: Table) -> PartialTable:
    if not isinstance(table, PartialTable):
        raise InvalidArgument(f"topic `{table.spec.name}` has max_age=1, so it has no partial rollout")
    return table


def renamed_gbs_train(gbs_train: int, old: int | None) -> int:
    if old is None:
        return gbs_train
    warnings.warn("GBS_train is now spelled gbs_train", DeprecationWarning, stacklevel=3)
    if gbs_train not in (0, old):
        raise InvalidArgument(f"gbs_train={gbs_train} contradicts GBS_train={old}")
    return old


def _sized(spec: Spec, prompts_num: int, group_size: int) -> Spec:
    prompts_num, group_size = _count("prompts_num", prompts_num), _count("n_samples_per_prompt", group_size)
    if prompts_num * group_size > MAX_ROWS_PER_CALL:
        raise InvalidArgument(f"a topic holds at most {MAX_ROWS_PER_CALL} rows, not {prompts_num * group_size}")
    if spec.max_age > 1 and spec.gbs_train > prompts_num:
        raise InvalidArgument(f"a table of {prompts_num} groups can never supply gbs_train={spec.gbs_train}")
    return spec._replace(group_size=group_size)


def _count(what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InvalidArgument(f"{what} must be a whole number from {least}, not {value!r}")
    return int(value)


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"topics, columns and consumers are named by strings, not {name!r}")
    return name


def _names(names: Iterable[str], what: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_name, listed(names, what))))


def _metrics(metrics: Any) -> Mapping[str, Any]:
    values = {} if metrics is None else getattr(metrics, "metric", metrics)  # MindSpeed-RL's Metric wraps a dict
    if not isinstance(values, Mapping):
        raise InvalidType(f"metrics must be a dict, not {type(metrics).__name__}")
    return values
