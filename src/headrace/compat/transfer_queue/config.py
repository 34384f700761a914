"""TransferQueue's configuration, and what it means for a Headrace service."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.compat.transfer_queue import samplers
from headrace.compat.transfer_queue.address import SAMPLER, Rules, ServerInfo
from headrace.compat.transfer_queue.hosting import Hosted
from headrace.errors import InvalidArgument, InvalidType
from headrace.settings import GIB, MIB

OLDER_BACKEND = "AsyncSimpleStorageManager"  # the name that callers of 0.1.5 give, who expect dense results
DEFAULTS: dict[str, Any] = {
    "metrics": {"enabled": False, "port": 0},
    "controller": {"sampler": "SequentialSampler", "polling_mode": False, "zmq_info": None},
    "backend": {
        "storage_backend": "SimpleStorage",
        "SimpleStorage": {
            "total_storage_size": None,
            "num_data_storage_units": 2,
            "required_node_resource": None,
            "zmq_info": None,
            "ssd_offload": {
                "enabled": False,
                "path": None,
                "threshold_bytes": 1048576,
                "glibc_mmap_threshold_bytes": 1048576,
            },
        },
        "MooncakeStore": {
            "auto_init": True,
            "metadata_server": "localhost:50050",
            "master_server_address": "localhost:50051",
            "local_hostname": "",
            "protocol": "tcp",
            "global_segment_size": 4 * GIB,
            "local_buffer_size": 1 * GIB,
            "device_name": "",
        },
        "Yuanrong": {},
        "RayStore": None,
        "Headrace": {},
    },
}
_BUILT_IN: dict[type, Any] = {
    samplers.SequentialSampler: "sequential",
    samplers.GRPOGroupNSampler: "groups",
    samplers.RankAwareSampler: "ranks",
    samplers.SeqlenBalancedSampler: "balanced",
    samplers.StreamingTokenBudgetSampler: "budget",
}


class Launch(NamedTuple):
    """All that it takes to start a service."""

    rules: Rules
    samplers: dict[str, Hosted]
    settings: dict[str, Any]
    node_resource: str | None


def _merged(base: Any, given: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(given, Mapping)):
        return base if given is None and isinstance(base, dict) else given
    return base | {key: _merged(base.get(key), value) for key, value in given.items()}


def merged(conf: Any) -> dict[str, Any]:
    """`conf` over the defaults, as plain containers."""
    from omegaconf import OmegaConf

    if conf is not None and not isinstance(conf, Mapping):
        raise InvalidType(f"conf must be a DictConfig or a dict, not a {type(conf).__name__}")
    given = conf if OmegaConf.is_config(conf) else as_config(dict(conf or {}))
    return _merged(deepcopy(DEFAULTS), OmegaConf.to_container(given, resolve=True))  # type: ignore[no-any-return]


def as_config(plain: dict[str, Any]) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(plain, flags={"allow_objects": True})


def completed(plain: dict[str, Any], info: ServerInfo) -> Any:
    """The config that `init` returns."""
    storage = plain["backend"]["SimpleStorage"]
    plain["controller"]["zmq_info"] = info
    storage["zmq_info"] = {f"TransferQueueStorageUnit#{unit}": info for unit in range(_units(storage))}
    if info.metrics_endpoint is not None:
        plain["metrics"]["endpoint"] = info.metrics_endpoint
    return as_config(plain)


def launch_for(plain: Mapping[str, Any]) -> Launch:
    sampler, backend = _sampler(plain["controller"]["sampler"]), plain["backend"]
    settings = backend_settings(backend)
    if plain["metrics"]["enabled"]:
        settings |= {"metrics_port": plain["metrics"]["port"] or 0, "metrics_names": "transfer_queue"}
    rules = Rules(
        picks=_BUILT_IN.get(type(sampler), "user"),
        polling=bool(plain["controller"]["polling_mode"]),
        reserved_rows=int(_number("TQ_PRE_ALLOC_SAMPLE_NUM", 1)),
        fetch_timeout=max(0.0, _number("TQ_CONTROLLER_GET_METADATA_TIMEOUT", 1, least=-1)),  # Relax may set -1
        put_timeout=0.0 if "max_rows" in settings else _number("TQ_SIMPLE_STORAGE_SEND_RECV_TIMEOUT", 200),
    )
    if isinstance(sampler, samplers.GRPOGroupNSampler):
        group_tag, dp_size = getattr(sampler, "group_tag", None), getattr(sampler, "dp_size", 1)
        rules = replace(rules, group_size=int(sampler.n_samples_per_prompt), group_tag=group_tag, dp_size=int(dp_size))
    hosted = {SAMPLER: Hosted(sampler)} if rules.has_sampler_process else {}
    resource = None if "mooncake" in settings else backend["SimpleStorage"]["required_node_resource"]
    return Launch(rules, hosted, settings, resource)


def require_backend(name: str) -> None:
    if name not in ("SimpleStorage", "MooncakeStore", OLDER_BACKEND):
        raise InvalidArgument(
            f"Headrace has no storage backend {name!r}. Set backend.storage_backend to 'SimpleStorage', which uses "
            "shared memory on one host and TCP between hosts, or to 'MooncakeStore' for RDMA"
        )


def backend_settings(backend: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `serve` for a config's `backend` block."""
    require_backend(backend["storage_backend"])
    if backend["storage_backend"] == "MooncakeStore":
        return {"mooncake": _mooncake(backend["MooncakeStore"]), **backend["Headrace"]}
    storage, settings = backend["SimpleStorage"], dict[str, Any]()
    units, rows, offload = _units(storage), storage["total_storage_size"], storage["ssd_offload"]
    if rows is not None:
        settings["max_rows"] = math.ceil(rows / units) * units
    if offload["enabled"]:
        if not offload["path"]:
            raise InvalidArgument("backend.SimpleStorage.ssd_offload is enabled, so it needs a path")
        settings["spill_dir"] = offload["path"]
    return settings | dict(backend["Headrace"])


def _mooncake(block: Mapping[str, Any]) -> dict[str, Any]:
    if (block.get("offload") or {}).get("enabled"):
        raise InvalidArgument(
            "Headrace does not set up Mooncake's offload. To spill to disk, use SimpleStorage with ssd_offload"
        )
    return {
        "master": block["master_server_address"],
        "start_master": block["auto_init"],
        "metadata_server": "P2PHANDSHAKE" if block["auto_init"] else _metadata_server(block["metadata_server"]),
        "hostname": None if block["local_hostname"] in ("", "localhost") else block["local_hostname"],
        "protocol": block["protocol"],
        "devices": block["device_name"] or "",
        # In TransferQueue each client lends a segment of this size. Here clients lend none, so stores add segments.
        "segment_bytes": _mooncake_bytes(block, "global_segment_size"),
        "grow": True,
        "buffer_bytes": _mooncake_bytes(block, "local_buffer_size"),
    }


def _metadata_server(given: Any) -> str:
    """`p2phandshake`, `HOST:PORT` and `http://HOST:PORT` as Mooncake needs them spelled."""
    if not isinstance(given, str) or not (address := given.strip()):
        raise InvalidArgument(f"metadata_server must be P2PHANDSHAKE, HOST:PORT or a URL, not {given!r}")
    if address.upper() == "P2PHANDSHAKE":
        return "P2PHANDSHAKE"
    url = address if "://" in address else f"http://{address}"
    return url.rstrip("/").removesuffix("/metadata") + "/metadata" if url.startswith("http") else url


def _mooncake_bytes(block: Mapping[str, Any], name: str) -> int:
    try:
        if int(block[name]) >= 0:
            return max(int(block[name]), 16 * MIB)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{name} must be a number of bytes, not {block[name]!r}")


def _units(storage: Mapping[str, Any]) -> int:
    samplers.require_positive(num_data_storage_units=storage["num_data_storage_units"])
    return int(storage["num_data_storage_units"])


def _sampler(given: Any) -> samplers.BaseSampler:
    by_name = {kind.__name__: kind for kind in _BUILT_IN}
    if isinstance(given, str) and given not in by_name:
        raise InvalidArgument(f"there is no sampler {given!r}: give one of {', '.join(by_name)}, or a subclass")
    given = by_name[given] if isinstance(given, str) else given
    sampler = given() if isinstance(given, type) and issubclass(given, samplers.BaseSampler) else given
    if not isinstance(sampler, samplers.BaseSampler):
        raise InvalidType(f"a sampler must be a name, or a subclass or instance of BaseSampler, not {given!r}")
    return sampler


def _number(variable: str, default: float, least: int = 0) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if least <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InvalidArgument(f"{variable} must be a number from {least}, not {text!r}")


def idle_seconds() -> float:
    return _number("TQ_STREAMING_DATASET_EMPTY_BATCH_SLEEP_INTERVAL", 1)
