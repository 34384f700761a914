"""The transfer dock: one topic, with GRPO's columns and consumers."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.client.client import Client
from headrace.client.rows import listed
from headrace.compat.dock._padding import narrowed, to_cells
from headrace.compat.dock._partial import COMPLETED, LENGTH
from headrace.compat.dock._table import RESPONSES, TRAIN
from headrace.compat.dock._topics import DEFAULT, Experience, TopicClient, renamed_gbs_train

COLUMNS = (
    "prompts", "prompt_length", "responses", "response_length", "attention_mask", "labels", "input_ids",
    "input_ids_length", "actor_rollout", "rm_scores", "token_level_rewards", "old_log_prob", "ref_log_prob",
    "advantages", "returns",
)  # fmt: skip
CONSUMERS = (
    "trainer", "actor_rollout", "actor_image_embeds", "actor_log_prob", "ref_log_prob", "actor_train",
    "compute_advantage", "rule_reward", "reward_scores", "grpo_metrics",
)  # fmt: skip
ACTOR_THREADS = 100  # a read by index waits, and must not keep out the write that it waits for


class GRPOTransferDock:
    """Use it directly, hand pickled copies to workers, or make it a Ray actor with `remote`."""

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        metrics: Mapping[str, Any] | None = None,
        max_age: int = 1,
        gbs_train: int = 0,
        addition_columns: Iterable[str] | None = None,
        addition_consumers: Iterable[str] | None = None,
        timeout: float | None = None,
        timeout_interval: float | None = None,
        *,
        GBS_train: int | None = None,
        client: Client | None = None,
    ) -> None:
        """`timeout_interval` has no effect, since no wait polls."""
        gbs_train = renamed_gbs_train(gbs_train, GBS_train)
        columns = [*COLUMNS, *listed(addition_columns or (), "addition_columns")]
        consumers = [*CONSUMERS, *listed(addition_consumers or (), "addition_consumers")]
        self._topics = TopicClient(client, f"dock-{uuid.uuid4().hex[:12]}")
        self._is_original = True
        try:
            self._topics.add_topic(
                prompts_num, n_samples_per_prompt, columns, consumers, timeout, metrics, max_age, gbs_train
            )
        except BaseException:
            self.close()
            raise
        self._partial = max_age > 1

    @staticmethod
    def remote(*args: Any, **kwargs: Any) -> Any:
        """Makes the dock in a Ray actor, and returns the actor's handle."""
        import ray

        return ray.remote(num_cpus=0, max_concurrency=ACTOR_THREADS)(GRPOTransferDock).remote(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_is_original": False}

    def close(self) -> None:
        """Deletes the table. On a pickled copy, only acknowledges what the copy has read."""
        if self._is_original:
            self._is_original = False
            self._topics.reset_all()
            self._topics._registry.partition.clear()
        self._topics.close()

    def put_experience(self, data_dict: Mapping[str, Any], indexes: Any, is_prompt: bool = False) -> None:
        """Stores int64 as int32. With `is_prompt`, under partial rollout, a placeholder response is ignored."""
        cells = narrowed(to_cells(data_dict))
        if is_prompt and self._partial:
            cells = {name: column for name, column in cells.items() if name not in (RESPONSES, LENGTH, COMPLETED)}
        self._topics.put_experience(cells, indexes)

    def get_experience(
        self,
        consumer: str,
        experience_columns: Iterable[str] | None = None,
        experience_count: int | None = None,
        indexes: Any = None,
        get_n_samples: bool = True,
        **options: Any,
    ) -> Experience:
        """As `TopicClient.get_experience`, whose other arguments are given by name."""
        return self._topics.get_experience(
            consumer, experience_columns, experience_count, indexes, get_n_samples, **options
        )

    def clear(self, consumer: str = TRAIN) -> None:
        """Ends a step: empties the table, or under partial rollout evicts what `consumer` had and ages the rest."""
        if not self._partial:
            self._topics.clear_topic()
        else:
            self._topics._end_step(DEFAULT, consumer, grow_older=True)

    def all_consumed(self, consumer: str, get_n_samples: bool = True) -> bool:
        return self._topics.all_consumed(consumer, get_n_samples)

    def all_updated(self, column: str) -> bool:
        return self._topics.all_updated(column)

    def get_update_ready(self, require_max_age_all_finished: bool = True) -> bool:
        return self._topics.get_partial_rollout_stop_signal(require_max_age_all_finished)

    def get_incomplete_response_num(self) -> int:
        return self._topics.get_incomplete_response_num()

    def get_response_versions(self, indexes: Any) -> list[list[int]]:
        return self._topics.get_response_versions(indexes)

    def prefetch_request_index(self, experience_num: int) -> list[int] | None:
        return self._topics.prefetch_request_index(experience_num)

    def reset_consumer_status(self, consumer: str, indexes: Any = None) -> None:
        self._topics.reset_consumer_status(consumer, indexes)

    def clear_data_status(self, columns: Iterable[str], indexes: Any) -> None:
        self._topics.clear_data_status(columns, indexes)

    def register_consumer_columns_dict(self, columns_dict: Mapping[str, Iterable[str]]) -> None:
        self._topics.register_consumer_columns_dict(columns_dict)

    def get_columns(self, consumer: str) -> list[str]:
        return self._topics.get_columns(consumer)

    def update_metrics(self, key: str = "", value: Any = None, cumulate: bool = False) -> None:
        self._topics.update_metrics(key, value, cumulate)

    def get_metrics(self) -> dict[str, Any]:
        return self._topics.get_metrics()

    def get_timings(self) -> dict[str, float]:
        return self._topics.get_timings()
