"""A `BaseSampler` as the service's sampler process sees it."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from headrace.protocol.replies import Question, Table
from headrace.protocol.tags import Tags

Describe = Callable[[str, Sequence[int]], Table]


class PartitionView:
    """The `partition` that a sampler is given. Rows that were cleared are left out of every answer."""

    def __init__(self, question: Question, describe: Describe) -> None:
        self.partition_id, self._describe = question.partition or "", describe
        self.final = question.final
        """Whether the last insert was declared, and no other row can still become ready."""

    def get_custom_meta(self, global_indexes: Sequence[int]) -> dict[int, Tags]:
        table = self._describe(self.partition_id, global_indexes)
        return dict(zip(table.rows, table.tags))

    def get_groups(self, global_indexes: Sequence[int]) -> dict[int, int | str | None]:
        table = self._describe(self.partition_id, global_indexes)
        return dict(zip(table.rows, table.groups))

    def present(self, global_indexes: Sequence[int]) -> list[int]:
        return self._describe(self.partition_id, global_indexes).rows


class Hosted:
    """The ledger leases the rows that the sampler consumes; those that it samples go to the caller as the result."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.sample = sampler.sample

    def _answer_question(self, question: Question, describe: Describe) -> tuple[list[int], bytes]:
        if question.partition is None:
            hook, arguments = pickle.loads(question.args)
            return [], pickle.dumps(getattr(self._sampler, hook)(*arguments))
        config, batch_size = pickle.loads(question.args), question.batch_size or 0
        if len(question.rows) < batch_size and not self._may_answer_anyway(question, config):
            return [], b""
        view = PartitionView(question, describe)
        sampled, consumed = self._sampler(list(question.rows), batch_size, **{**config, "partition": view})
        sampled, offered = list(map(operator.index, sampled)), set(question.rows)
        if not sampled:
            return [], b""
        # A cached answer names rows that were consumed when it was first given.
        fresh = [row for row in dict.fromkeys(map(operator.index, consumed)) if row in offered]
        return fresh, msgspec.msgpack.encode(sampled)

    def _may_answer_anyway(self, question: Question, config: dict[str, Any]) -> bool:
        cached = getattr(self._sampler, "has_cached_result", None)
        return "token_budget" in config or bool(cached and cached(question.partition, question.task, config))
