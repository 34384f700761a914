"""The Ray actors that callers look up by name or wire by hand. Importing this module imports Ray."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace import cluster
from headrace.cluster.finding import DEFAULT_NAME, STOP_SECONDS, actor_gone
from headrace.compat.transfer_queue import config, mixed_jobs
from headrace.compat.transfer_queue.address import Rules, Running, ServerInfo
from headrace.compat.transfer_queue.client import TransferQueueClient
from headrace.compat.transfer_queue.errors import RequestError
from headrace.errors import Error, InvalidArgument

NAME, NAMESPACE = "TransferQueueController", "transfer_queue"
START_SECONDS = 120.0  # for Ray to free the name of a controller that has died
_STARTER_KEY = b"headrace:transfer_queue"  # which start of the default service was a controller's


def _start_service(name: str, launch: config.Launch) -> cluster.Cluster:
    begin = partial(
        cluster.start, name=name, node_resource=launch.node_resource, samplers=launch.samplers, **launch.settings
    )
    service = begin()
    if not service.created and internal_kv._internal_kv_get(_STARTER_KEY) == service._endpoint.starter.encode():
        service.close()  # its controller was killed to reset the system, and Ray has yet to end it
        service = begin()
    if service.created and name == DEFAULT_NAME:
        internal_kv._internal_kv_put(_STARTER_KEY, service._endpoint.starter.encode())
    if launch.samplers and not service.created:
        raise InvalidArgument("this sampler needs a service that init starts, but this Ray cluster has one already")
    return service


class _Controller:
    """Owns the service, so that killing this actor ends it. No row passes through here."""

    def __init__(self, sampler: Any = "SequentialSampler", polling_mode: bool = False, conf: Any = None) -> None:
        self._service: cluster.Cluster | None = None
        self._outcome: ServerInfo | Error
        try:
            # A trainer that wires by hand may have several controllers.
            name = DEFAULT_NAME if conf else f"{NAMESPACE}-{uuid.uuid4().hex}"
            self._conf = conf or config.merged({"controller": {"sampler": sampler, "polling_mode": polling_mode}})
            launch = config.launch_for(self._conf)
            service = self._service = _start_service(name, launch)
            self._outcome = ServerInfo(service.address, service.secret, launch.rules, service.metrics_endpoint)
        except Error as error:
            self._outcome = error

    def outcome(self) -> ServerInfo | Error:
        """An error is returned, since Ray would change the type of one that is raised."""
        return self._outcome

    def get_zmq_server_info(self) -> ServerInfo:
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome

    def get_config(self) -> Any:
        """The original's `init` calls this too, and is then told that the job mixes the two."""
        if isinstance(self._outcome, Error):
            return None
        return mixed_jobs.OnlyForTheDropIn(config.completed(self._conf, self._outcome))

    def _client(self) -> TransferQueueClient:
        client = TransferQueueClient(NAME, self.get_zmq_server_info())
        client.initialize_storage_manager("SimpleStorage")
        return client

    def list_partitions(self) -> list[str]:
        return self._client().get_partition_list()

    def clear_partition(self, partition_id: str) -> None:
        self._client().clear_partition(partition_id)

    def stop(self) -> None:
        if self._service is not None and self._service.created:
            self._service.close()


class _Forwarder:
    """Has the controller's name in the job's own namespace, where releases before 0.1.8 look for it."""

    def outcome(self) -> None:
        """Marks this actor as ours."""

    def get_config(self) -> Any:
        controller = ray.get_actor(NAME, namespace=NAMESPACE)
        conf = ray.get(controller.get_config.remote())
        return conf and mixed_jobs.OnlyForTheDropIn(conf)


class _StorageUnit:
    """Holds nothing: the controller's service has a store on each node, with a budget in bytes."""

    def __init__(self, storage_unit_size: int | None = None) -> None:
        pass

    def get_zmq_server_info(self) -> ServerInfo:
        return ServerInfo("a storage unit", None, Rules())


TransferQueueController: Any = ray.remote(num_cpus=0)(_Controller)
SimpleStorageUnit: Any = ray.remote(num_cpus=0)(_StorageUnit)


def get_placement_group(num_ray_actors: int, num_cpus_per_actor: float = 1) -> Any:
    group = ray.util.placement_group([{"CPU": num_cpus_per_actor}] * num_ray_actors, strategy="SPREAD")
    ray.get(group.ready())
    return group


def process_zmq_server_info(handlers: Any) -> Any:
    """The address of an actor, or a dict of them for a dict of actors."""
    if isinstance(handlers, Mapping):
        return dict(zip(handlers, ray.get([actor.get_zmq_server_info.remote() for actor in handlers.values()])))
    return ray.get(handlers.get_zmq_server_info.remote())


def _named(namespace: str | None) -> Any:
    """The actor that has the controller's name there, which must be ours."""
    try:
        actor = ray.get_actor(NAME, namespace=namespace)
    except actor_gone(ray):
        return None
    if not hasattr(actor, "outcome"):
        raise mixed_jobs.started_by_the_original()
    return actor


def find() -> Running | None:
    """Waits for a start in progress. Ray ends that wait if the starter dies, since the actor dies with it."""
    _named(None)  # where an original before 0.1.8 would have its controller
    if (actor := _named(NAMESPACE)) is None:
        return None
    try:
        outcome = ray.get(actor.outcome.remote())
    except RayActorError:
        return None
    return Running(outcome, actor) if isinstance(outcome, ServerInfo) else None


def start(plain: dict[str, Any]) -> tuple[Running, Any]:
    """With the merged config if this call won the race to start the service, else with None."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": NAME, "num_cpus": 0, "scheduling_strategy": here}
    named = TransferQueueController.options(namespace=NAMESPACE, **options)
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            actor = named.remote(conf=plain)
            break
        except ValueError as taken:
            if (running := find()) is not None:
                return running, None
            if time.monotonic() > deadline:
                raise RequestError(f"cannot start the actor {NAME}: {taken}") from None
            time.sleep(0.05)  # Ray has no way to wait for a name to come free
    try:
        forwarder = ray.remote(_Forwarder).options(get_if_exists=True, **options).remote()
        _named(None)
        outcome = ray.get(actor.outcome.remote())
        if isinstance(outcome, Error):
            raise outcome
    except BaseException:
        ray.kill(actor)
        raise
    return Running(outcome, actor, partial(_stop, actor, forwarder)), config.completed(plain, outcome)


def _stop(actor: Any, forwarder: Any) -> None:
    if ray.is_initialized():
        with suppress(RayError, ValueError):  # it may have been killed, or belong to a Ray session that is over
            ray.get(actor.stop.remote(), timeout=STOP_SECONDS)
            ray.kill(actor)
        with suppress(RayError, ValueError):
            ray.kill(forwarder)
