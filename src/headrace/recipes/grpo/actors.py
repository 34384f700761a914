"""Runs each job in a Ray actor."""

from __future__ import annotations

import os
import site
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from headrace import cluster
from headrace.cluster.finding import running_ray
from headrace.cluster.quiet import quiet_variables
from headrace.errors import Error, InvalidArgument, Unavailable
from headrace.recipes.grpo.plan import Job
from headrace.recipes.grpo.processes import Watch, work


@contextmanager
def service(**settings: Any) -> Iterator[cluster.Cluster]:
    """On the Ray that this process has joined, else the one at RAY_ADDRESS, else a private one."""
    if find_spec("ray") is None:
        raise InvalidArgument("running on Ray needs the ray extra: pip install 'headrace[ray]'")
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if running_ray() is None:
            if not os.environ.get("RAY_ADDRESS"):
                home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
                stack.enter_context(_environment(_quiet_variables(Path(home))))
                options = {"address": "local", "include_dashboard": False, "object_store_memory": 100 * 2**20}
                options |= {"_node_ip_address": "127.0.0.1", "_temp_dir": home}
            import ray

            stack.callback(ray.shutdown)
            try:
                ray.init(logging_level="ERROR", log_to_driver=False, **options)
            except (OSError, ValueError) as error:
                raise Unavailable(f"cannot start or join Ray: {error}") from error
        yield stack.enter_context(cluster.start(name=f"grpo-{uuid.uuid4().hex}", **settings))


def _quiet_variables(home: Path) -> dict[str, str]:
    return {
        **quiet_variables(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),  # downloaded models
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


class Stage:
    def work(self, job: Job) -> str | None:
        return work(job)


@contextmanager
def start(jobs: Sequence[Job]) -> Iterator[Watch]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    running = {}
    with ExitStack() as stack:
        for job in jobs:
            # The prompts file is on this node, and the ranks meet on loopback.
            placement = here if job.stage in ("prompts", "update") else "SPREAD"
            actor = ray.remote(Stage).options(num_cpus=0, scheduling_strategy=placement).remote()
            stack.callback(ray.kill, actor)
            running[actor.work.remote(job)] = job
        yield lambda: _watch(running)


def _watch(running: dict[Any, Job]) -> None:
    import ray

    while any(job.stage == "update" for job in running.values()):
        [call], _ = ray.wait(list(running))
        job = running.pop(call)
        try:
            problem = ray.get(call)
        except ray.exceptions.RayError as error:
            problem = f"{job} died: {' '.join(str(error).split())}"
        if problem:
            raise Error(problem)
