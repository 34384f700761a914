"""The Ray actors. Each runs `serve` on its node and restarts it; Ray in turn restarts the actor."""

from __future__ import annotations

import ipaddress
import logging
import pickle
import threading
import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.client.launch import Service, serve
from headrace.cluster.finding import STOP_SECONDS, Endpoint
from headrace.cluster.keeping import Keeper
from headrace.errors import Error, InvalidArgument, SamplerError, Unavailable
from headrace.settings import join_address, split_address

log = logging.getLogger("headrace")

NODE_CHECK_SECONDS = 1.0  # Ray has no public way to wait for a new node
_LEDGER_ONLY = ("listen", "advertise", "metrics_port", "replicas", "max_rows", "host_timeout")


@dataclass(frozen=True)
class Plan:
    starter: str
    settings: dict[str, Any] = field(repr=False)
    samplers: bytes = field(repr=False)
    node_resource: str | None


class Ended(Unavailable):
    """The service has lost its rows for good, so a new one may take its name."""


def on_node(kind: type, node: str) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=strategy)(kind)


def _restarted() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Ray warns of its own use of a deprecated property
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def _live_nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _own_ip() -> str:
    node = ray.get_runtime_context().get_node_id()
    return next(str(each["NodeManagerAddress"]).strip("[]") for each in ray.nodes() if each["NodeID"] == node)


def store_folder(state_dir: Path, node: str, live: Collection[str]) -> Path:
    """The node's own. Ray never reuses a node's id, so a new node takes over the folder of one that has gone."""
    own = state_dir / f"store-{node}"
    for other in sorted(state_dir.glob("store-*")):
        if not own.exists() and other.name.removeprefix("store-") not in live:
            with suppress(OSError):  # another new node was quicker
                other.rename(own)
    return own


class StoreSupervisor:
    def __init__(self, plan: Plan, ledger: Endpoint, insist: bool) -> None:
        self._node, self._ip = ray.get_runtime_context().get_node_id(), _own_ip()
        self._settings = {name: value for name, value in plan.settings.items() if name not in _LEDGER_ONLY}
        self._settings |= {"join": ledger.address, "secret": ledger.secret, "node": self._node}
        self._keeper: Keeper | None = None
        self._problem: Error | None = None
        try:
            self._keeper = Keeper("store", self._launch, restart=True, insist=insist or _restarted())
        except Error as error:
            self._problem = error

    def _launch(self) -> Service:
        settings: dict[str, Any] = dict(self._settings, listen=join_address(self._ip, 0))
        if "state_dir" in settings:
            settings["state_dir"] = store_folder(Path(settings["state_dir"]), self._node, _live_nodes())
        return serve(**settings)

    def problem(self) -> Error | None:
        return self._problem

    def stop(self) -> None:
        if self._keeper is not None:
            self._keeper.stop()


class LedgerSupervisor:
    """The named actor. It owns the stores' actors, so that none outlives it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stores: dict[str, Any] = {}
        self._placing = threading.Lock()
        self._keeper: Keeper | None = None
        self._problem: Error | None = None
        self._endpoint: Endpoint | None = None
        self._stopped = False
        durable, again = "state_dir" in plan.settings, _restarted()
        if again and not durable:
            return
        try:
            if plan.node_resource is not None and not self._wanted():
                raise InvalidArgument(f"no node of this Ray cluster has the resource `{plan.node_resource}`")
            self._keeper = Keeper("ledger", self._launch, restart=durable, insist=again)
            self._place(insist=again)
        except Error as error:
            self._problem = error
            self._stop_processes()
        else:
            threading.Thread(target=self._follow_nodes, args=(self._keeper,), daemon=True).start()

    def _launch(self) -> Service:
        ip = _own_ip()
        settings = {"listen": join_address(ip, 0), **self._plan.settings, "store": False}
        with suppress(ValueError):  # a host name
            if ipaddress.ip_address(split_address(settings["listen"])[0]).is_unspecified:
                settings.setdefault("advertise", ip)
        if "state_dir" in settings:
            settings["state_dir"] = Path(settings["state_dir"], "ledger")
        if self._endpoint is not None and self._endpoint.metrics is not None:
            settings["metrics_port"] = split_address(self._endpoint.metrics)[1]
        try:
            samplers = pickle.loads(self._plan.samplers)
        except Exception as error:
            raise SamplerError(f"the samplers cannot be loaded in a Ray actor: {error!r}") from None
        service = serve(samplers=samplers, **settings)
        port, host = service.metrics_port, split_address(service.address)[0]
        metrics = None if port is None else join_address(host, port)
        self._endpoint = Endpoint(service.address, service.secret, metrics, self._plan.starter)
        return service

    def _wanted(self) -> list[str]:
        needed = self._plan.node_resource
        return [node for node, resources in _live_nodes().items() if needed is None or resources.get(needed)]

    def _place(self, insist: bool) -> None:
        with self._placing:
            if self._endpoint is None or self._stopped:
                return
            wanted = self._wanted()
            new = [node for node in wanted if node not in self._stores]
            self._stores = {node: actor for node, actor in self._stores.items() if node in wanted}
            for node in new:
                self._stores[node] = on_node(StoreSupervisor, node).remote(self._plan, self._endpoint, insist)
        for call in [] if insist else [self._stores[node].problem.remote() for node in new]:
            with suppress(ray.exceptions.RayError):  # the node has gone meanwhile
                if (problem := ray.get(call)) is not None:
                    raise problem

    def _follow_nodes(self, keeper: Keeper) -> None:
        while not keeper.ended.wait(NODE_CHECK_SECONDS):
            try:
                self._place(insist=True)
            except Exception as error:  # Ray's own control plane may be restarting
                log.warning("cannot look for new Ray nodes: %r", error)
        self._stop_stores()

    def endpoint(self) -> Endpoint | Error | None:
        """None once closed. Errors are returned, since Ray would wrap one that is raised."""
        if self._stopped:
            return None
        if self._problem is not None:
            return self._problem
        if self._keeper is None or self._keeper.ended.is_set():
            return Ended("its ledger died, and it had no state_dir; call headrace.cluster.start() for a new one")
        return self._endpoint or Unavailable("its ledger cannot be restarted yet; the actor's log says why")

    def stop(self) -> None:
        self._stopped = True
        self._stop_processes()

    def _stop_processes(self) -> None:
        if self._keeper is not None:
            self._keeper.stop()  # first, or it would count the stores' rows as lost
        self._stop_stores()

    def _stop_stores(self) -> None:
        with self._placing:
            stores, self._stores = list(self._stores.values()), {}
            ray.wait([store.stop.remote() for store in stores], num_returns=len(stores), timeout=STOP_SECONDS / 2)
            for store in stores:
                ray.kill(store)
