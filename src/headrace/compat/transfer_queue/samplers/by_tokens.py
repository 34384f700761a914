"""The token-budget sampler of Relax's fork.

Relax's `IdentityWindowSampler` is a subclass that replaces `_prepare_batch_index`, and uses `_cache_result`,
`_select_up_to_budget` and the tables made in `__init__`. So those names, arguments and layouts must stay as they are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from headrace.compat.transfer_queue.hosting import PartitionView
from headrace.compat.transfer_queue.samplers.buckets import Buckets
from headrace.compat.transfer_queue.samplers.by_count import GRPOGroupNSampler, Picked, lengths_of, require_positive
from headrace.errors import InvalidArgument

_Stream = tuple[str, str]  # partition, task
_TABLES = ("_buckets", "_resolved_lengths", "_assigned_global", "_unclaimed", "_dispatched", "_dummy_rounds")


class StreamingTokenBudgetSampler(GRPOGroupNSampler):
    """Spreads the rows of complete groups over ranks, and serves each as many as fit its `token_budget`.

    A *round* is the micro-batches that the ranks get for one `batch_index`. A *window* is the rounds of one optimizer
    step: `rollout_mini_index` names it, and it ends after `window_quota` rows.
    """

    def __init__(
        self, n_samples_per_prompt: int = 1, balance_unit_multiplier: int = 1, *, group_tag: str | None = None
    ) -> None:
        super().__init__(n_samples_per_prompt, group_tag=group_tag)
        require_positive(balance_unit_multiplier=balance_unit_multiplier)
        self.balance_unit_multiplier = balance_unit_multiplier
        self._buckets: dict[_Stream, dict[int, list[int]]] = {}  # by rank
        self._resolved_lengths: dict[_Stream, dict[int, int]] = {}  # by row
        self._assigned_global: dict[_Stream, set[int]] = {}  # for subclasses: the rows that they have reserved
        # By rank and batch index. These rows are still ready, since their rank has yet to ask for them.
        self._unclaimed: dict[_Stream, dict[tuple[int, int], list[int]]] = {}
        self._dispatched: dict[_Stream, dict[int, int]] = {}  # the number of rows in each window
        self._dummy_rounds: dict[_Stream, set[tuple[int, int]]] = {}  # rank and batch index

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Picked:
        budget, partition = kwargs.get("token_budget"), kwargs.get("partition")
        if budget is None:
            return super().sample(ready_indexes, batch_size, task_name, partition_id, *args, **kwargs)
        rank, ranks, index = kwargs.get("dp_rank", 0), kwargs.get("dp_size", 1), kwargs.get("batch_index")
        require_positive(token_budget=budget, dp_size=ranks)
        if not 0 <= rank < ranks:
            raise InvalidArgument(f"there is no dp_rank {rank} among {ranks}")
        stream, underfill = (partition_id, task_name), kwargs.get("allow_underfill", True)
        done = bool(kwargs.get("production_done", isinstance(partition, PartitionView) and partition.final))
        if index is None:
            buckets = self._fill_buckets(stream, ranks, [rank], budget, ready_indexes, partition, done, in_rounds=False)
            rows = buckets.pop(rank, self._batch_size(buckets, rank, budget, underfill or done))
            return rows, list(rows)
        slot = partition_id, task_name, rank, index
        rows = self._recall(*slot, partition)
        if not rows and not self.is_dummy_round(*slot):
            self._states.get(partition_id, {}).get(task_name, {}).get(rank, {}).pop(index, None)  # its rows are cleared
            window = kwargs.get("rollout_mini_index"), kwargs.get("window_quota")
            self._prepare_batch_index(*stream, index, ranks, budget, underfill, ready_indexes, partition, done, *window)
            rows = self._recall(*slot, None)
        self._unclaimed.get(stream, {}).pop((rank, index), None)
        return rows, list(rows)

    def _prepare_batch_index(
        self,
        partition_id: str,
        task_name: str,
        batch_index: int,
        dp_size: int,
        token_budget: int,
        allow_underfill: bool,
        ready_indexes: list[int],
        partition: Any,
        production_done: bool = False,
        window_id: int | None = None,
        window_quota: int | None = None,
    ) -> None:
        """Caches a micro-batch for each rank that has rows, and has none in this round yet."""
        stream, ranks = (partition_id, task_name), range(dp_size)

        def answer(rank: int) -> Any:
            return self._answer_given(*stream, rank, batch_index)

        waiting = [rank for rank in ranks if answer(rank) is None]
        buckets = self._fill_buckets(stream, dp_size, waiting, token_budget, ready_indexes, partition, production_done)
        sizes = {
            rank: self._batch_size(buckets, rank, token_budget, allow_underfill or production_done) for rank in waiting
        }
        closed = production_done
        if window_id is not None:
            if window_quota is not None:
                left = max(window_quota - self.window_dispatched(*stream, window_id), 0)
                sizes = _within_quota(sizes, left, [rank for rank in ranks if buckets.rows[rank]])
                closed = closed or sum(sizes.values()) == left
            dispatched = self._dispatched.setdefault(stream, {})
            dispatched[window_id] = dispatched.get(window_id, 0) + sum(sizes.values())
        for rank, size in sizes.items():
            if rows := buckets.pop(rank, size):
                self._cache_result(*stream, rank, batch_index, (rows, list(rows)))
                self._unclaimed.setdefault(stream, {})[rank, batch_index] = list(rows)
        if closed and any(answer(rank) and answer(rank)[0] for rank in ranks):
            for rank in waiting:
                if answer(rank) is None:
                    self._cache_result(*stream, rank, batch_index, ([], []))
                    self._dummy_rounds.setdefault(stream, set()).add((rank, batch_index))

    def _fill_buckets(
        self,
        stream: _Stream,
        dp_size: int,
        waiting: Sequence[int],
        budget: int,
        ready: Sequence[int],
        partition: Any,
        done: bool,
        in_rounds: bool = True,
    ) -> Buckets:
        """Assigns units of complete groups until every rank can fill its budget. Once `done`, also the rest.

        Without rounds, it assigns only whole units, and only until the rank that is `waiting` can fill its budget.
        """
        buckets = Buckets(self._buckets.setdefault(stream, {}), self._resolved_lengths.setdefault(stream, {}), dp_size)
        free = set(ready)
        for rows in buckets.rows:
            rows[:] = filter(free.__contains__, rows)  # the others were cleared
        free = free.difference(*buckets.rows, *self._unclaimed.get(stream, {}).values())

        def enough() -> bool:
            return all(buckets.tokens(rank) >= budget for rank in (range(dp_size) if in_rounds else waiting))

        # A row of unknown length counts as a whole budget, so that it cannot overfill a micro-batch.
        if not enough():
            rows = [row for group in self._complete_groups(sorted(free), partition) for row in group]
            unit = dp_size * self.n_samples_per_prompt * self.balance_unit_multiplier
            for start in range(0, len(rows) - (0 if in_rounds else unit - 1), unit):
                buckets.assign(lengths_of(rows[start : start + unit], partition, default=budget), waiting)
                free.difference_update(rows[start : start + unit])
                if enough():
                    break
        if done and free and (in_rounds or not enough()):
            buckets.assign_tail(lengths_of(sorted(free), partition, default=budget))
        return buckets

    def _batch_size(self, buckets: Buckets, rank: int, budget: int, underfill: bool) -> int:
        if underfill or buckets.tokens(rank) >= budget:
            return self._select_up_to_budget(buckets.rows[rank], buckets.lengths, budget)
        return 0

    def _select_up_to_budget(self, bucket: list[int], resolved_lengths: dict[int, int], token_budget: int) -> int:
        """How many of the first rows fit. A row that is longer than the budget goes alone."""
        used = 0
        for count, row in enumerate(bucket):
            length = resolved_lengths.get(row, 0)
            if used and used + max(length, 1) > token_budget:
                return count
            used += length
        return len(bucket)

    def _cache_result(
        self, partition_id: str, task_name: str, dp_rank: int, batch_index: int | None, result: Picked
    ) -> None:
        if batch_index is not None:
            self._remember(partition_id, task_name, dp_rank, batch_index, result)

    def is_dummy_round(self, partition_id: str, task_name: str, dp_rank: int, batch_index: int) -> bool:
        """Whether other ranks have rows in this round and this one will get none, so that it must run a dummy."""
        return (dp_rank, batch_index) in self._dummy_rounds.get((partition_id, task_name), ())

    def window_dispatched(self, partition_id: str, task_name: str, window_id: int) -> int:
        """How many rows the window has given to all ranks."""
        return self._dispatched.get((partition_id, task_name), {}).get(window_id, 0)

    def is_window_drained(
        self,
        partition_id: str,
        task_name: str,
        window_id: int,
        window_quota: int | None,
        production_done: bool,
        partition_drained: bool,
    ) -> bool:
        """Whether the window has met its quota, or the partition has no more rows for it."""
        full = window_quota is not None and self.window_dispatched(partition_id, task_name, window_id) >= window_quota
        return full or bool(production_done and partition_drained)

    def clear_cache(self, partition_id: str) -> None:
        super().clear_cache(partition_id)
        for table in (getattr(self, name) for name in _TABLES):
            for stream in [stream for stream in table if stream[0] == partition_id]:
                del table[stream]

    def save_checkpoint(self) -> dict[str, Any]:
        return super().save_checkpoint() | {name: deepcopy(getattr(self, name)) for name in _TABLES}

    def load_checkpoint(self, state: Mapping[str, Any]) -> None:
        super().load_checkpoint(state)
        for name in _TABLES:
            setattr(self, name, deepcopy(state.get(name, {})))
        # The first release saved `_queues`: by partition, task and rank, each row with its length.
        for partition_id, tasks in state.get("_queues", {}).items():
            for task_name, queues in tasks.items():
                stream = partition_id, task_name
                self._buckets[stream] = {rank: list(queue) for rank, queue in queues.items()}
                self._resolved_lengths[stream] = {row: n for queue in queues.values() for row, n in queue.items()}


def _within_quota(sizes: Mapping[int, int], left: int, holders: list[int]) -> dict[int, int]:
    """Shares what is `left` of a window evenly among the ranks that hold rows, and cuts `sizes` down to that."""
    if left < len(holders):  # so few rows must not be kept for a rank that has had its turn
        holders = [rank for rank in holders if rank in sizes]
    limits = {rank: len(range(at, left, len(holders))) for at, rank in enumerate(holders)}
    return {rank: min(size, limits.get(rank, 0)) for rank, size in sizes.items()}
