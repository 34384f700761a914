"""Puts: new rows, writes to rows by index, and upserts by key."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import Any

from headrace.client import lowlevel, sending
from headrace.client.drivers import Operation
from headrace.client.rows import row_tags
from headrace.client.session import Session
from headrace.compat.transfer_queue import values
from headrace.compat.transfer_queue.address import Rules
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.picking import describe
from headrace.compat.transfer_queue.schema import Described
from headrace.errors import DuplicateKey, InvalidArgument
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Updated
from headrace.protocol.tags import Tags

MaybeTags = Sequence[Tags | None] | None


@cache
def _settings(group_size: int) -> PartitionSettings | None:
    return PartitionSettings(group_size=group_size) if group_size > 1 else None


def _described(encoded: sending.Values | None) -> dict[str, Described]:
    return {column.name: column for column in encoded.write.columns} if encoded else {}


def _groups(rules: Rules, tags: MaybeTags) -> list[int | str] | None:
    if rules.group_tag is None:
        return None
    names = [(each or {}).get(rules.group_tag) for each in tags or [None]]
    if any(name is None for name in names):
        raise InvalidArgument(
            f"the sampler groups rows by the tag `{rules.group_tag}`, so a new row needs it from the start: "
            "pass custom_meta= to put, or tags to a key-value put"
        )
    return [int(name) if isinstance(name, Integral) else str(name) for name in names]


def _add(
    session: Session, rules: Rules, partition: str, count: int, encoded: sending.Values | None, **more: Any
) -> Operation[list[int]]:
    settings = _settings(rules.group_size)
    return lowlevel.add_rows(session, partition, count, encoded, settings=settings, timeout=rules.put_timeout, **more)


def append(
    session: Session, rules: Rules, partition: str, count: int, data: Any, tags: MaybeTags = None, seal: bool = False
) -> Operation[BatchMeta]:
    if count < 1:
        raise InvalidArgument("a put needs at least one row")
    encoded = values.encoded(data, count)
    stored_tags, groups = row_tags(tags, count, None, None), _groups(rules, tags)
    rows = yield from _add(session, rules, partition, count, encoded, tags=stored_tags, groups=groups, seal=seal)
    meta = BatchMeta._of(partition, rows, _described(encoded), data is not None)
    if tags is not None:
        meta.update_custom_meta(tags)
        meta._tags_were_stored()
    return meta


def write_back(session: Session, meta: BatchMeta, data: Any, given: MaybeTags = None) -> Operation[None]:
    encoded, tags = values.encoded(data, meta.size), row_tags(meta._changed_tags(), meta.size, None, None)
    if given is not None:
        tags = [a | b for a, b in zip(tags or [{}] * meta.size, row_tags(given, meta.size, None, None) or ())]
    if (partition := only_partition(meta)) is not None:
        yield from lowlevel.update_rows(session, partition, meta.global_indexes, encoded, tags)
    else:
        columns = values.plain_columns(data, warn=False)  # encoding it has warned already
        for partition, positions in meta._positions_by_partition().items():
            part, rows = values.encoded(values.take_rows(columns, positions), len(positions)), meta.global_indexes
            own_tags = tags and [tags[at] for at in positions]
            yield from lowlevel.update_rows(session, partition, [rows[at] for at in positions], part, own_tags)
    meta._were_written(_described(encoded))
    if tags is not None:
        meta.update_custom_meta(given)
        meta._tags_were_stored()


def only_partition(meta: BatchMeta) -> str | None:
    first = meta.partition_ids[0]
    return first if meta.partition_ids.count(first) == meta.size else None


def upsert(
    session: Session, rules: Rules, partition: str, keys: list[Any], data: Any, tags: MaybeTags
) -> Operation[Updated]:
    encoded, stored_tags = values.encoded(data, len(keys)), row_tags(tags, len(keys), None, None)
    if rules.group_tag is not None and (yield from _add_to_groups(session, rules, partition, keys, encoded, tags)):
        encoded = stored_tags = None
    settings, timeout = _settings(rules.group_size), rules.put_timeout
    return (
        yield from lowlevel.upsert_rows(
            session, partition, keys, encoded, stored_tags, settings=settings, timeout=timeout
        )
    )


def _add_to_groups(
    session: Session, rules: Rules, partition: str, all_keys: list[Any], encoded: sending.Values | None, tags: MaybeTags
) -> Operation[bool]:
    """An upsert cannot name groups, so this adds the keys that are new. Returns whether it wrote all the data too."""
    while True:
        table = yield from describe(session, partition, all_keys, shapes=False)
        known = set(table.keys if table else ())
        fresh = [at for at, key in enumerate(all_keys) if key not in known]
        if not fresh:
            return False
        keys, groups = [str(all_keys[at]) for at in fresh], _groups(rules, tags and [tags[at] for at in fresh])
        data, stored_tags = (None, None) if known else (encoded, row_tags(tags, len(keys), None, None))
        try:
            yield from _add(session, rules, partition, len(keys), data, keys=keys, tags=stored_tags, groups=groups)
        except DuplicateKey:
            if len(set(keys)) < len(keys):
                raise
        else:
            return not known
