"""The samplers that pick a number of rows.

The ledger does the work of these exact classes itself; `sample` serves subclasses and direct calls.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from headrace.compat.transfer_queue.hosting import PartitionView
from headrace.compat.transfer_queue.pieces import chunk_ranges
from headrace.errors import InvalidArgument
from headrace.scheduling.balance import balance

Picked = tuple[list[int], list[int]]  # sampled, consumed
LENGTH_TAG = "total_lengths"


class CannotBalance(InvalidArgument, AssertionError):
    """The items cannot be split as asked."""


def get_seqlen_balanced_partitions(seqlen_list: Sequence[int], k_partitions: int, equal_size: bool) -> list[list[int]]:
    """`k_partitions` ascending lists of positions whose lengths have similar sums."""
    if not 0 < k_partitions <= len(seqlen_list) or (equal_size and len(seqlen_list) % k_partitions):
        kind = "equal" if equal_size else "non-empty"
        raise CannotBalance(f"{len(seqlen_list)} items cannot be split into {k_partitions} {kind} parts")
    return list(map(sorted, balance(list(map(int, seqlen_list)), k_partitions, equal_size)))


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if number <= 0:
            raise InvalidArgument(f"{name} must be positive, not {number}")


def require_rank(dp_rank: int) -> None:
    if dp_rank < 0:
        raise InvalidArgument(f"dp_rank must be greater than or equal to 0, not {dp_rank}")


def require_whole_groups(batch_size: int, group_size: int) -> None:
    if batch_size % group_size:
        raise InvalidArgument(f"batch_size ({batch_size}) must be a multiple of n_samples_per_prompt ({group_size})")


def lengths_of(rows: Sequence[int], partition: Any, default: int = 1) -> dict[int, int]:
    tags = {} if partition is None else partition.get_custom_meta(rows)
    return {row: int(tags.get(row, {}).get(LENGTH_TAG, default)) for row in rows}


class BaseSampler(ABC):
    """Chooses among ready rows. A subclass runs in a process of its own, one call at a time."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    @abstractmethod
    def sample(self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any) -> Picked:
        """The rows to hand out, and those to mark as consumed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Picked:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: Mapping[str, Any] | None = None
    ) -> bool:
        config = sampling_config or {}
        found: Any = self._states
        for key in (partition_id, task_name, config.get("dp_rank"), config.get("batch_index")):
            found = found.get(key) if isinstance(found, Mapping) else None  # subclasses keep anything in here
        return config.get("dp_rank") is not None and found is not None

    def clear_cache(self, partition_id: str) -> None:
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        return {"_states": deepcopy(self._states)}

    def load_checkpoint(self, state: Mapping[str, Any]) -> None:
        self._states = deepcopy(state.get("_states", {}))

    def _answer_given(self, partition_id: str, task_name: str, dp_rank: Any, batch_index: Any) -> Any:
        return self._states.get(partition_id, {}).get(task_name, {}).get(dp_rank, {}).get(batch_index)

    def _recall(self, partition_id: str, task_name: str, dp_rank: Any, batch_index: Any, partition: Any) -> list[int]:
        """The rows of an earlier answer that have not been cleared since."""
        cached = self._answer_given(partition_id, task_name, dp_rank, batch_index) or []
        rows = list(cached[0] if isinstance(cached, tuple) else cached)
        return partition.present(rows) if rows and isinstance(partition, PartitionView) else rows

    def _remember(self, partition_id: str, task_name: str, dp_rank: Any, batch_index: Any, answer: Any) -> None:
        ranks = self._states.setdefault(partition_id, {}).setdefault(task_name, {})
        ranks.setdefault(dp_rank, {})[batch_index] = answer


class SequentialSampler(BaseSampler):
    """The oldest rows."""

    def sample(self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any) -> Picked:
        return ready_indexes[:batch_size], ready_indexes[:batch_size]


class RankAwareSampler(BaseSampler):
    """The oldest rows, and the same ones again for the same `dp_rank` and `batch_index`."""

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        dp_rank: int,
        batch_index: int,
        task_name: str,
        partition_id: str,
        *args: Any,
        **kwargs: Any,
    ) -> Picked:
        require_rank(dp_rank)
        rows = self._recall(partition_id, task_name, dp_rank, batch_index, kwargs.get("partition"))
        if not rows and 0 < batch_size <= len(ready_indexes):
            rows = ready_indexes[:batch_size]
            self._remember(partition_id, task_name, dp_rank, batch_index, list(rows))
        return rows, list(rows)


class GRPOGroupNSampler(BaseSampler):
    """Whole groups: `n_samples_per_prompt` rows in the order put, or rows put with one value of `group_tag`."""

    def __init__(self, n_samples_per_prompt: int = 1, *, group_tag: str | None = None) -> None:
        super().__init__()
        require_positive(n_samples_per_prompt=n_samples_per_prompt)
        self.n_samples_per_prompt, self.group_tag = n_samples_per_prompt, group_tag

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Picked:
        dp_rank, partition = kwargs.get("dp_rank"), kwargs.get("partition")
        slot = partition_id, task_name, dp_rank, kwargs.get("batch_index")
        rows = self._recall(*slot, partition)
        if not rows:
            rows = [row for group in self._fill(ready_indexes, batch_size, partition) for row in group]
            if rows and dp_rank is not None:
                self._remember(*slot, (list(rows), list(rows)))
        return rows, list(rows)

    def _fill(self, rows: Sequence[int], batch_size: int, partition: Any) -> list[list[int]]:
        """Groups for exactly so many rows, or none."""
        require_whole_groups(batch_size, self.n_samples_per_prompt)
        wanted = batch_size // self.n_samples_per_prompt
        groups = self._complete_groups(rows, partition)
        return groups[:wanted] if len(groups) >= wanted else []

    def _complete_groups(self, rows: Sequence[int], partition: Any) -> list[list[int]]:
        size, groups = self.n_samples_per_prompt, dict[Any, list[int]]()
        if size > 1 and isinstance(partition, PartitionView):
            for row, name in partition.get_groups(sorted(rows)).items():
                groups.setdefault(name, []).append(row)
        else:  # called with indexes alone, so runs are all there is to go by
            run: list[int] = []
            for row in sorted(rows):
                if not 0 < len(run) < size or row != run[-1] + 1:
                    run = groups[row] = []
                run.append(row)
        return [group for group in groups.values() if len(group) == size]

    def _unreserved(self, rows: Sequence[int], partition_id: str, task_name: str) -> list[int]:
        ranks = self._states.get(partition_id, {}).get(task_name, {})
        reserved = {row for batches in ranks.values() for sampled, _ in batches.values() for row in sampled}
        return [row for row in rows if row not in reserved]


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Assigns whole groups to `dp_size` ranks, evening out their sums of the tag `total_lengths`."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1, *, group_tag: str | None = None) -> None:
        super().__init__(n_samples_per_prompt, group_tag=group_tag)
        require_positive(dp_size=dp_size)
        self.dp_size = dp_size

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Picked:
        dp_rank, batch_index, partition = (
            kwargs.get("dp_rank", 0),
            kwargs.get("batch_index", 0),
            kwargs.get("partition"),
        )
        require_whole_groups(batch_size, self.n_samples_per_prompt)
        if not 0 <= dp_rank < self.dp_size:
            return [], []
        if not any(self._recall(partition_id, task_name, rank, batch_index, partition) for rank in range(self.dp_size)):
            free = self._unreserved(ready_indexes, partition_id, task_name)
            groups = self._fill(free, batch_size * self.dp_size, partition)
            for rank, shard in enumerate(self._split_over_ranks(groups, partition) if groups else ()):
                rows = [row for position in shard for row in groups[position]]
                self._remember(partition_id, task_name, rank, batch_index, (rows, list(rows)))
        rows = self._recall(partition_id, task_name, dp_rank, batch_index, partition)
        return rows, list(rows)

    def _split_over_ranks(self, groups: list[list[int]], partition: Any) -> Sequence[Sequence[int]]:
        if partition is None:
            return chunk_ranges(len(groups), self.dp_size)
        lengths = lengths_of([row for group in groups for row in group], partition)
        return get_seqlen_balanced_partitions([sum(map(lengths.__getitem__, g)) for g in groups], self.dp_size, True)
