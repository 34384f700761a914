"""Finds the service, or starts one: on Ray if Ray is initialised, and otherwise as a child of this process."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from headrace import __version__
from headrace.client.drivers import run
from headrace.client.launch import serve
from headrace.client.session import Session
from headrace.cluster.finding import running_ray
from headrace.compat.transfer_queue import config
from headrace.compat.transfer_queue.address import Rules, Running, ServerInfo
from headrace.compat.transfer_queue.logs import get_logger
from headrace.errors import AuthenticationError, InvalidArgument, Unavailable
from headrace.settings import ADDRESS_VARIABLE, join_address, split_address
from headrace.switch import releases

# Set while an embedded service runs, so that the starter's child processes attach to it. It holds no secret.
EMBEDDED_VARIABLE = "HEADRACE_TRANSFER_QUEUE"


def _embedded() -> Running | None:
    if not (text := os.environ.get(EMBEDDED_VARIABLE)):
        return None
    address, rules, metrics = msgspec.json.decode(text, type=tuple[str, Rules, str | None])
    info = ServerInfo(address, None, rules, metrics)
    session = Session(info.options())
    try:
        run(session.open())
    except (Unavailable, AuthenticationError):
        return None  # its starter has closed it
    finally:
        session.close(wait=False)
    return Running(info)


def find() -> Running | None:
    if (running := _embedded()) is not None:
        return running
    if os.environ.get(ADDRESS_VARIABLE):
        return _join(config.merged(None))
    if running_ray() is not None:
        from headrace.compat.transfer_queue import actors

        return actors.find()
    return None


def find_or_start(conf: Any) -> tuple[Running, Any]:
    """With the merged config if this call is the one that decided it, else with None."""
    release = releases.followed()
    running, merged = _find_or_start(conf)
    if merged is not None:
        # A job that has the original also succeeds, so this line is how a user knows that the switch took.
        get_logger("headrace.transfer_queue", "INFO").info(
            "Headrace %s serves TransferQueue %s's API at %s", __version__, release.version, running.info.address
        )
    return running, merged


def _find_or_start(conf: Any) -> tuple[Running, Any]:
    joins = bool(os.environ.get(ADDRESS_VARIABLE))
    if (running := _embedded() if joins else find()) is not None:
        return running, None
    plain = config.merged(conf)
    if joins:
        running = _join(plain)
    elif running_ray() is not None:
        from headrace.compat.transfer_queue import actors

        return actors.start(plain)
    else:
        running = _embed(config.launch_for(plain))
    return running, config.completed(plain, running.info)


def _join(plain: dict[str, Any]) -> Running:
    """A service that somebody else runs. It has no actor to hold a config, so each process brings its own."""
    launch = config.launch_for(plain)
    if launch.samplers:
        raise InvalidArgument(f"this sampler needs a service that init starts, but {ADDRESS_VARIABLE} names another")
    return Running(ServerInfo(os.environ[ADDRESS_VARIABLE], None, launch.rules))


def _embed(launch: config.Launch) -> Running:
    service = serve(samplers=launch.samplers, **launch.settings)
    port = service.metrics_port
    metrics = None if port is None else join_address(split_address(service.address)[0], port)
    os.environ[EMBEDDED_VARIABLE] = msgspec.json.encode((service.address, launch.rules, metrics)).decode()

    def stop() -> None:
        os.environ.pop(EMBEDDED_VARIABLE, None)
        service.close()

    return Running(ServerInfo(service.address, service.secret, launch.rules, metrics), stop=stop)
