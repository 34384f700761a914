"""Python imports this as it starts, under `headrace run`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _load(name: str, folders: "list[str]") -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


_here = os.path.dirname(__file__)
if sys.version_info >= (3, 10):  # noqa: UP036 - a job's scripts may call the system's own, older Python
    if "headrace" not in sys.modules:
        # Only this package: the others beside it belong to another environment.
        _load("headrace", [os.path.normpath(os.path.join(_here, "..", "..", ".."))])
    from headrace.switch import switch_on

    switch_on()
_load("sitecustomize", sys.path[sys.path.index(_here) + 1 :])  # the one that this file hides
