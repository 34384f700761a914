"""Makes `import transfer_queue` give Headrace, whatever is installed under that name.

`headrace run` sets two variables, and either one makes a Python process call `switch_on` as it starts:

- `HEADRACE_SWITCH` works through `headrace.pth`, even if a script replaces `PYTHONPATH`.
- `PYTHONPATH` works through `path/sitecustomize.py`, even in an environment that does not have Headrace.

Every Python of a job runs this, so it imports little.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

PATH = os.path.join(os.path.dirname(__file__), "path")  # holds `transfer_queue` and `sitecustomize`


def switched(environment: Mapping[str, str]) -> dict[str, str]:
    paths = [PATH, environment.get("PYTHONPATH")]
    return {**environment, "HEADRACE_SWITCH": "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def switch_on() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def find_drop_in() -> ModuleSpec | None:
    return PathFinder.find_spec("transfer_queue", [PATH])


class _Finder:
    """Comes before `sys.path`, so a program that changes its path cannot bring the original back."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "ray":
            from headrace.switch.ray_jobs import find_ray

            return find_ray(finder for finder in sys.meta_path if finder is not _Finder)
        return find_drop_in() if name == "transfer_queue" else None
