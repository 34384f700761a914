"""verl's rules for evicting, refilling and choosing groups."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from headrace.client.handle import Handle
from headrace.client.partition import Partition
from headrace.compat.transfer_queue import KVBatchMeta, interface
from headrace.compat.verl import _settings
from headrace.compat.verl._groups import ENDED, IN_FLIGHT, Groups
from headrace.errors import InvalidArgument, SamplerError, Timeout
from headrace.protocol.options import PartitionSettings

logger = logging.getLogger(__name__)

REPORT_SECONDS = 60.0  # between messages about a long wait
VALIDATION = "val"


class _Unusable(NamedTuple):
    """Ended groups by reason. One group may have several."""

    stale: dict[str, int]  # with its span
    uniform: dict[str, float]  # with its reward
    failed: set[str]

    @property
    def uids(self) -> set[str]:
        return {*self.stale, *self.uniform, *self.failed}


class _EvictionCounts:
    """What one call has evicted, under verl's names."""

    def __init__(self, partition_id: str) -> None:
        self._prefix = "training" if partition_id == "train" else "validation"
        self._spans: list[float] = []
        self._rewards: Counter[float] = Counter()
        self._failed = self.surplus = 0

    def add(self, evicted: _Unusable) -> None:
        self._spans += map(float, evicted.stale.values())
        self._rewards.update(evicted.uniform.values())
        self._failed += len(evicted.failed)

    def metrics(self) -> dict[str, Any]:
        spans = self._spans
        values: dict[str, float] = {
            "off_policy/evicted_samples": len(spans),
            "off_policy/evicted_samples_staleness/mean": sum(spans) / max(len(spans), 1),
            "off_policy/evicted_samples_staleness/max": max(spans, default=0),
            "off_policy/evicted_samples_staleness/min": min(spans, default=0),
            "filter_groups/evicted_samples": self._rewards.total(),
            "filter_groups/discarded_surplus_samples": self.surplus,
            "rollout_failure/evicted_samples": self._failed,
        }
        metrics: dict[str, Any] = {f"{self._prefix}/{name}": value for name, value in values.items() if value}
        return {**metrics, "_dapo_filtered_reward_counts": dict(self._rewards)} if self._rewards else metrics


class ReplayBuffer:
    """Stands in for both of verl's buffers. Each thread that samples needs its own."""

    def __init__(
        self,
        trainer_mode: str,
        trainer_config: Any,
        max_off_policy_threshold: int | None,
        max_off_policy_strategy: str,
        sampler_kwargs: Mapping[str, Any] | None = None,
        refill_fn: Callable[[int], object] | None = None,
    ) -> None:
        """It uses the service of `transfer_queue.init`, which may be called later."""
        given = {
            **(sampler_kwargs or {}),
            "trainer_mode": trainer_mode,
            "max_off_policy_threshold": max_off_policy_threshold,
            "max_off_policy_strategy": max_off_policy_strategy,
        }
        self._settings = _settings.parse(given, refill_fn)
        self._refill = refill_fn or (lambda count: None)
        self._followed: dict[str, tuple[Handle, Groups]] = {}

    def get_sampleable_count(self, global_steps: int, partition_id: str) -> int:
        """How many groups could be sampled now. It evicts nothing."""
        groups = self._groups(partition_id)
        unusable = self._find_unusable(groups, global_steps, partition_id)
        return groups.count(ENDED) - len(unusable.uids)

    def wait_for_sampleable(
        self, global_steps: int, partition_id: str, target_count: int
    ) -> tuple[set[str], dict[str, Any]]:
        """Waits, evicting and refilling meanwhile, and returns every usable uid with the eviction metrics."""
        evictions = _EvictionCounts(partition_id)
        groups = next(self._when_enough(global_steps, partition_id, target_count, evictions))
        return groups.having(ENDED), evictions.metrics()

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Waits for `batch_size` usable groups, and returns the earliest ones' trajectories with eviction metrics."""
        sample: Callable[..., tuple[KVBatchMeta, dict[str, Any]]] = ReplayBuffer._sample
        if (skip := sys.modules.get("verl.utils.skip")) is not None:  # verl's rollout cache saves batches by this hook
            sample = skip.SkipManager.annotate_tq(role="rollout_tq", phase="sample")(sample)
        return sample(self, global_steps, partition_id, batch_size)

    def _sample(self, step: int, partition_id: str, count: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        evictions, strict = _EvictionCounts(partition_id), self._settings.is_sync and partition_id != VALIDATION
        filtering = strict and self._settings.filter_groups_metric is not None
        moments = (self._when_drained if filtering else self._when_enough)(step, partition_id, count, evictions)
        while True:
            groups = next(moments)
            chosen = groups.earliest(count)
            rows = sorted(each for uid in chosen for each in groups.trajectories.get(uid, {}).items())
            if strict and not rows:
                raise SamplerError("no chosen group has a trajectory; sync_refill_failed_groups would replace them")
            surplus = groups.having(ENDED).difference(chosen) if filtering else set()
            if groups.remove(surplus, chosen):
                evictions.surplus = len(surplus)
                keys, tags = [key for _, (key, _) in rows], [dict(tags) for _, (_, tags) in rows]
                return KVBatchMeta(keys=keys, tags=tags, partition_id=partition_id), evictions.metrics()

    def _when_enough(self, step: int, partition_id: str, count: int, evictions: _EvictionCounts) -> Iterator[Groups]:
        """Yields whenever so many groups may go, and replaces evicted ones one for one."""
        settings, groups, wait = self._settings, self._groups(partition_id), self._waiter(partition_id, count)
        while True:
            evicted = self._evict(groups, step, partition_id, evictions).uids
            enough = groups.count(ENDED) >= count
            if evicted and not (settings.is_sync and enough):
                self._refill(len(evicted))
            elif enough and not groups.having(IN_FLIGHT, before=settings.oldest_allowed(step + 1, "wait")):
                yield groups
            else:
                wait()

    def _when_drained(self, step: int, partition_id: str, count: int, evictions: _EvictionCounts) -> Iterator[Groups]:
        """Synchronous filtering: a filtered group earns two prompts, and no prompt may outlive the step."""
        settings, groups, wait = self._settings, self._groups(partition_id), self._waiter(partition_id, count)
        most_in_flight = settings.max_inflight_gen_batches * (settings.train_batch_size or 0)
        credit = 0
        while True:
            evicted = self._evict(groups, step, partition_id, evictions)
            enough, in_flight = groups.count(ENDED) >= count, groups.count(IN_FLIGHT)
            credit = 0 if enough else credit + 2 * len(evicted.uniform) + len(evicted.failed)
            prompts = min(credit, most_in_flight - in_flight) // settings.gen_batch_size * settings.gen_batch_size
            if prompts > 0:
                credit -= prompts
                self._refill(prompts)
            elif enough and not in_flight:
                yield groups
            else:
                wait()

    def _find_unusable(self, groups: Groups, step: int, partition_id: str) -> _Unusable:
        settings = self._settings
        groups.refresh(None if partition_id == VALIDATION else settings.filter_groups_metric)
        if partition_id == VALIDATION:
            return _Unusable({}, {}, set())
        if settings.is_sync:
            failed = groups.having(["failure"]) if settings.sync_refill_failed_groups else set()
            return _Unusable({}, dict(groups.uniform), {uid for uid in failed if uid not in groups.trajectories})
        stale = groups.having(["finished"], before=settings.oldest_allowed(step, "drop"))
        spans = {uid: step - groups.markers[uid].step + 1 for uid in stale}
        return _Unusable(spans, dict(groups.uniform), groups.having(["failure"]))

    def _evict(self, groups: Groups, step: int, partition_id: str, evictions: _EvictionCounts) -> _Unusable:
        """Afterwards every ended group is usable."""
        while True:
            unusable = self._find_unusable(groups, step, partition_id)
            if not (uids := unusable.uids) or groups.remove(uids):
                evictions.add(unusable)
                return unusable

    def _waiter(self, partition_id: str, count: int) -> Callable[[], None]:
        """A function that waits for the partition's next change, within one call's timeout."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise InvalidArgument(f"a number of groups cannot be {count!r}")
        groups, began = self._groups(partition_id), time.monotonic()
        timeout = math.inf if self._settings.timeout is None else self._settings.timeout
        next_report = REPORT_SECONDS

        def wait() -> None:
            nonlocal next_report
            waited = time.monotonic() - began
            if waited >= min(timeout, next_report):
                states = ", ".join(f"{groups.count([status])} {status}" for status in IN_FLIGHT + ENDED)
                text = f"after {waited:.0f} s, {count} groups of `{partition_id}` cannot go yet; it has {states}"
                if waited >= timeout:
                    raise Timeout(text)
                logger.info(text)
                next_report = waited + REPORT_SECONDS
            groups.wait_for_change(min(timeout, next_report) - waited)

        return wait

    def _groups(self, partition_id: str) -> Groups:
        handle = interface._client()._handle
        if partition_id not in self._followed or self._followed[partition_id][0] is not handle:
            self._followed[partition_id] = handle, Groups(Partition(handle, partition_id, PartitionSettings()))
        return self._followed[partition_id][1]
