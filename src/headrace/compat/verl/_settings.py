"""The settings that verl gives its own buffer but keeps from a custom one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.errors import InvalidArgument

_Positive = Annotated[int, Meta(ge=1)]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    trainer_mode: str
    max_off_policy_threshold: _Positive | None
    max_off_policy_strategy: Literal["drop", "wait"]
    filter_groups_metric: Annotated[str, Meta(min_length=1)] | None = None
    sync_refill_failed_groups: bool = False
    train_batch_size: _Positive | None = None
    gen_batch_size: _Positive = 1
    max_inflight_gen_batches: _Positive = 1
    timeout: Annotated[float, Meta(ge=0)] | None = None

    @property
    def is_sync(self) -> bool:
        return self.trainer_mode == "sync"

    def oldest_allowed(self, step: int, strategy: str) -> float:
        """The earliest submission step that can be trained at this one, if that strategy is in force."""
        if self.is_sync or self.max_off_policy_threshold is None or self.max_off_policy_strategy != strategy:
            return float("-inf")
        return step + 1 - self.max_off_policy_threshold


def parse(given: Mapping[str, Any], refill_fn: Any) -> Settings:
    try:
        settings = msgspec.convert({**_of_trainer(refill_fn), **given}, Settings)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"bad replay buffer setting: {error}") from None
    filtering = settings.filter_groups_metric is not None
    if refill_fn is None and (filtering or settings.sync_refill_failed_groups):
        raise InvalidArgument("filter_groups_metric and sync_refill_failed_groups need a refill_fn, to replace groups")
    if settings.is_sync and filtering and settings.train_batch_size is None:
        raise InvalidArgument("synchronous filtering needs train_batch_size, to bound the prompts in flight")
    if settings.is_sync and settings.sync_refill_failed_groups and settings.gen_batch_size != 1:
        raise InvalidArgument("sync_refill_failed_groups replaces single prompts, so gen_batch_size must be 1")
    return settings


def _of_trainer(refill_fn: Any) -> dict[str, Any]:
    """`refill_fn` is a method of verl's trainer. Without its configuration, a DAPO run would go unfiltered."""
    config = getattr(getattr(refill_fn, "__self__", None), "config", None)
    found = {
        "train_batch_size": _at(config, "data.train_batch_size"),
        "sync_refill_failed_groups": _at(config, "trainer.v1.sampler.sync_refill_failed_groups"),
    }
    if _at(config, "algorithm.filter_groups.enable"):
        found["filter_groups_metric"] = _at(config, "algorithm.filter_groups.metric") or ""
        found["max_inflight_gen_batches"] = _at(config, "algorithm.filter_groups.max_inflight_gen_batches")
    return {name: value for name, value in found.items() if value is not None}


def _at(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config
