"""A `BaseSampler` as the service's sampler process sees it."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from headrace.client import lowlevel
from headrace.client.drivers import run
from headrace.client.rows import row_tags
from headrace.client.session import Session
from headrace.errors import NotFound
from headrace.protocol.replies import SamplerRequest, Table
from headrace.protocol.tags import Tags


class Choice(msgspec.Struct):
    """What the caller of `get_meta` gets from the sampler."""

    rows: list[int] = []
    extra_info: dict[str, int | bool] = {}


class PartitionView:
    """The `partition` that a sampler is given. Rows that were cleared are left out of every answer."""

    def __init__(self, request: SamplerRequest, session: Session) -> None:
        self.partition_id, self._session = request.partition or "", session
        self.final = request.final
        """Whether the last insert was declared, and no other row can still become ready."""

    def _describe(self, rows: Sequence[int] | None) -> Table:
        ids = None if rows is None else list(map(operator.index, rows))
        return run(lowlevel.describe_rows(self._session, self.partition_id, ids))

    @cached_property
    def global_indexes(self) -> set[int]:
        """Every row, whether or not it is ready or consumed."""
        return set(self._describe(None).rows)

    @cached_property
    def production_completed(self) -> bool:
        return self.final or self._describe([]).sealed

    def get_custom_meta(self, global_indexes: Sequence[int]) -> dict[int, Tags]:
        table = self._describe(global_indexes)
        return dict(zip(table.rows, table.tags))

    def set_custom_meta(self, custom_meta: Mapping[int, Tags]) -> None:
        """Replaces the tags of these rows."""
        if custom_meta:
            tags = row_tags([*custom_meta.values()], len(custom_meta), None, None) or []
            by_row = dict(zip(map(operator.index, custom_meta), tags))
            run(lowlevel.replace_tags(self._session, self.partition_id, by_row))

    def get_groups(self, global_indexes: Sequence[int]) -> dict[int, int | str | None]:
        table = self._describe(global_indexes)
        return dict(zip(table.rows, table.groups))

    def present(self, global_indexes: Sequence[int]) -> list[int]:
        return self._describe(global_indexes).rows


class Hosted:
    """The ledger leases the rows that the sampler consumes; those that it samples go to the caller as the result."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.sample = sampler.sample

    def _answer_request(self, request: SamplerRequest, session: Session) -> tuple[list[int], bytes]:
        if request.partition is None:
            hook, arguments = pickle.loads(request.args)
            return [], pickle.dumps(self._hook(hook, *arguments))
        try:
            return self._choose(request, PartitionView(request, session))
        except NotFound:
            return [], b""  # the partition was cleared while the sampler thought

    def _hook(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """None if the sampler has no such method."""
        method = getattr(self._sampler, name, None)
        return method and method(*arguments, **keywords)

    def _choose(self, request: SamplerRequest, view: PartitionView) -> tuple[list[int], bytes]:
        config, batch_size = pickle.loads(request.args), request.batch_size or 0
        stream, by_tokens = (view.partition_id, request.task), "token_budget" in config
        if by_tokens:
            config["production_done"] = request.final
        elif len(request.rows) < batch_size and not self._hook("has_cached_result", *stream, config):
            return [], b""
        sampled, consumed = self._sampler(list(request.rows), batch_size, **{**config, "partition": view})
        choice, offered = Choice(list(map(operator.index, sampled))), set(request.rows)
        if not choice.rows:
            reason = self._why_empty(request, view, config) if by_tokens else None
            return [], msgspec.msgpack.encode(Choice(extra_info={reason: True})) if reason else b""
        window = config.get("rollout_mini_index")
        if window is not None and (count := self._hook("window_dispatched", *stream, window)) is not None:
            choice.extra_info["window_dispatched"] = int(count)
        # A cached answer names rows that were consumed when it was first given.
        fresh = [row for row in dict.fromkeys(map(operator.index, consumed)) if row in offered]
        return fresh, msgspec.msgpack.encode(choice)

    def _why_empty(self, request: SamplerRequest, view: PartitionView, config: Mapping[str, Any]) -> str | None:
        """None if rows may still come. It is decided with the answer, so that every pipeline stage hears the same."""
        stream = view.partition_id, request.task
        if self._hook("is_dummy_round", *stream, config.get("dp_rank"), config.get("batch_index")):
            return "dummy_round"
        ended = request.final and not request.rows
        window = config.get("rollout_mini_index"), config.get("window_quota")
        if not ended and None not in window:
            progress = {"production_done": view.production_completed, "partition_drained": False}
            ended = self._hook("is_window_drained", *stream, *window, **progress)
        return "stream_end" if ended else None
