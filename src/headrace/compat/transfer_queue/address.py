"""What stands in a config's `zmq_info`: where the service is, and the rules that all its clients follow."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from headrace.client.session import Options
from headrace.settings import SECRET_VARIABLE, TRANSPORT_VARIABLE

SAMPLER = "transfer_queue"  # the service's name for a sampler that runs in a process of its own


class Rules(Struct, frozen=True, kw_only=True):
    """The ledger keeps no settings for this layer, so they travel with its address."""

    picks: Literal["sequential", "groups", "ranks", "balanced", "budget", "user"] = "sequential"
    group_size: int = 1
    group_tag: str | None = None
    dp_size: int = 1
    polling: bool = False
    reserved_rows: int = 1
    fetch_timeout: float = 1.0
    put_timeout: float = 200.0

    @property
    def has_sampler_process(self) -> bool:
        return self.picks in ("budget", "user")


class ServerInfo:
    """Not a dataclass, which OmegaConf would flatten. `address` is what `headrace.connect` takes."""

    def __init__(self, address: str, secret: str | None, rules: Rules, metrics_endpoint: str | None = None) -> None:
        self.address, self.secret, self.rules, self.metrics_endpoint = address, secret, rules, metrics_endpoint

    def __repr__(self) -> str:
        return f"ServerInfo({self.address})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServerInfo) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.address)

    def options(self) -> Options:
        secret = self.secret or os.environ.get(SECRET_VARIABLE) or None
        return Options(self.address, secret, os.environ.get(TRANSPORT_VARIABLE) or "auto")  # type: ignore[arg-type]


class Running(NamedTuple):
    """A service that `init` has found or started."""

    info: ServerInfo
    controller: Any = None  # the Ray actor, if there is one
    stop: Callable[[], None] = lambda: None
