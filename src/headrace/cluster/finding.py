"""Looks services up by their named actors. Ray is used only if the program has initialised it."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from headrace.errors import Error, InvalidArgument, Timeout, Unavailable

log = logging.getLogger("headrace")

NAMESPACE = "headrace"  # not the job's own, so that any job of the Ray cluster finds the service
DEFAULT_NAME = "headrace"
START_SECONDS = 600.0
STOP_SECONDS = 60.0
_LEDGER_NODE_KEY = b"headrace:ledger_node"


@dataclass(frozen=True)
class Endpoint:
    address: str
    secret: str = field(repr=False)
    metrics: str | None
    starter: str  # names the call of `start` that made the service


# Ray ends an actor when its first handle goes, and a caller may well drop what `start` returned.
_known: dict[str, Cluster] = {}
_forked_from_ray = False


class Cluster:
    """A service on Ray, from `start` or `find`."""

    def __init__(self, name: str, actor: Any, endpoint: Endpoint, created: bool = False) -> None:
        self._name, self._actor, self._endpoint = name, actor, endpoint
        self.created = created
        """Whether this call of `start` made the service, rather than finding it."""
        if name not in _known or _known[name]._endpoint.starter != endpoint.starter or created:
            _known[name] = self

    def __repr__(self) -> str:
        return f"<Cluster {self._name!r} at {self.address}>"

    @property
    def address(self) -> str:
        """What clients pass to `connect`. It holds no secret."""
        return self._endpoint.address

    @property
    def secret(self) -> str:
        """What clients outside the Ray cluster need as well."""
        return self._endpoint.secret

    @property
    def metrics_endpoint(self) -> str | None:
        """HOST:PORT of the Prometheus metrics, if `metrics_port` was set."""
        return self._endpoint.metrics

    def close(self) -> None:
        """Ends the service for everyone, whoever started it."""
        actor, self._actor = self._actor, None
        if self._name in _known and _known[self._name]._endpoint.starter == self._endpoint.starter:
            del _known[self._name]
        if actor is not None and (ray := running_ray()) is not None:
            with suppress(ray.exceptions.RayError):
                ray.get(actor.stop.remote(), timeout=STOP_SECONDS)
                record_ledger_node(self._name, None)
            with suppress(ray.exceptions.RayError):  # the handle may be of an earlier Ray session
                ray.kill(actor)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self.created:
            self.close()


def running_ray() -> Any:
    """The `ray` module, if this process can call it."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and not _forked_from_ray and ray.is_initialized() else None


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"name must be a string that is not empty, not {name!r}")


def actor_gone(ray: Any) -> tuple[type[Exception], ...]:
    """What Ray raises for a named actor that is absent or dying. It fails an assertion if its class has gone."""
    return ValueError, AssertionError, ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError


def get_endpoint(ray: Any, name: str, actor: Any) -> Endpoint | Error | None:
    try:
        answer: Endpoint | Error | None = ray.get(actor.endpoint.remote(), timeout=START_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise Timeout(f"the Ray actor of the service `{name}` did not answer in {START_SECONDS:g} s") from None
    return answer


def find(name: str = DEFAULT_NAME) -> Cluster | None:
    """The service of that name in the current Ray cluster. Waits for one that is starting; raises for one that died."""
    check_name(name)
    if (ray := running_ray()) is None:
        return _known.get(name) if _forked_from_ray else None
    try:
        actor = ray.get_actor(name, namespace=NAMESPACE)
        answer = get_endpoint(ray, name, actor)
    except actor_gone(ray):
        return None
    if isinstance(answer, Error):
        raise Unavailable(f"the service `{name}` of this Ray cluster is down: {answer}")
    return None if answer is None else Cluster(name, actor, answer)


def find_default() -> Cluster | None:
    found = find()
    if found is None and _forked_from_ray:  # a private service in its place would take rows that nobody reads
        raise Unavailable(
            "a forked process cannot ask Ray for the service: connect before forking, or pass the address"
        )
    if found is None and (ray := running_ray()) is not None:
        if _ledger_node_died(ray):
            raise Unavailable(
                "this Ray cluster's service was lost with its ledger's node; call headrace.cluster.start()"
            )
        if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
            log.warning("this Ray cluster has no service, so this task gets a private one; see headrace.cluster.start")
    return found


def record_ledger_node(name: str, node: str | None) -> None:
    """Ray forgets a named actor when its node dies. With this record, `find_default` can still report the loss."""
    from ray.experimental import internal_kv

    if name == DEFAULT_NAME:
        internal_kv._internal_kv_put(_LEDGER_NODE_KEY, (node or "").encode())


def _ledger_node_died(ray: Any) -> bool:
    from ray.experimental import internal_kv

    node = (internal_kv._internal_kv_get(_LEDGER_NODE_KEY) or b"").decode()
    return bool(node) and not any(each["NodeID"] == node and each["Alive"] for each in ray.nodes())


def secret_of(address: str) -> str | None:
    """The secret of whichever service of the current Ray cluster has this address."""
    names = list(_known)
    if (ray := running_ray()) is not None:
        actors = ray.util.list_named_actors(all_namespaces=True)
        names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
    for name in names:
        with suppress(Unavailable):
            if (found := find(name)) is not None and found.address == address:
                return found.secret
    return None


def _note_fork() -> None:
    """Ray's threads do not survive a fork, so a call to it would hang."""
    global _forked_from_ray
    _forked_from_ray = _forked_from_ray or running_ray() is not None


os.register_at_fork(after_in_child=_note_fork)
