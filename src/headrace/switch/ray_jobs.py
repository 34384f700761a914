"""Sends Headrace and the drop-in to a Ray job's workers, on every node, as the job's `py_modules`.

`ray.init` is wrapped because Ray's own hooks fall short: it skips `RAY_RUNTIME_ENV_HOOK` under `uv run`, and a job
config in the environment would also reach programs on other nodes, where its paths do not exist.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

from headrace.switch import PATH, releases

_SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # what `ray job submit` was given


def find_ray(finders: Iterable[Any]) -> ModuleSpec | None:
    """Ray as the other finders have it, with `ray.init` wrapped once it is loaded."""
    spec: Any = next(filter(None, (finder.find_spec("ray", None) for finder in finders)), None)
    if spec is not None and spec.origin is not None:
        load = spec.loader.exec_module

        def load_and_wrap(ray: Any) -> None:
            load(ray)
            if hasattr(ray, "init"):  # not a user's own ray.py
                ray.init = _sending_headrace(ray.init)

        spec.loader.exec_module = load_and_wrap
    return spec  # type: ignore[no-any-return]


def _with_modules(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    ours = [os.path.dirname(os.path.dirname(PATH)), os.path.join(PATH, "transfer_queue")]
    theirs = [each for each in runtime_env.get("py_modules") or () if each not in ours]
    return {**runtime_env, "py_modules": ours + theirs}


def _for_workers(runtime_env: Mapping[str, Any]) -> Mapping[str, Any]:
    """Ray refuses a setting that both `ray job submit` and `ray.init` have, so each goes to only one of them."""
    job = json.loads(os.environ.get(_SUBMITTED, "{}"))
    submitted = job.get("runtime_env") or {}
    if releases.VARIABLE not in (submitted.get("env_vars") or ()):  # workers may have another original, or none
        variables = {releases.VARIABLE: releases.followed().version, **(runtime_env.get("env_vars") or {})}
        runtime_env = {**runtime_env, "env_vars": variables}
    if "py_modules" in submitted and "py_modules" not in runtime_env:
        os.environ[_SUBMITTED] = json.dumps({**job, "runtime_env": _with_modules(submitted)})
        return runtime_env
    return _with_modules(runtime_env)


def _sending_headrace(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def wrapper(*args: Any, runtime_env: Mapping[str, Any] | None = None, **options: Any) -> Any:
        given = runtime_env or getattr(options.get("job_config"), "runtime_env", None) or {}
        return init(*args, runtime_env=_for_workers(given), **options)

    return wrapper
