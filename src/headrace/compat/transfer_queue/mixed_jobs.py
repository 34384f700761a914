"""The errors for a Ray job in which some processes have the drop-in, and others the original TransferQueue."""

from __future__ import annotations

from typing import Any

import cloudpickle

from headrace.compat.transfer_queue.errors import RequestError

_MIXED = "this job mixes Headrace and the original TransferQueue"
_ADVICE = "Start the job with `headrace run COMMAND`, which switches every process on every node"


def started_by_the_original() -> RequestError:
    return RequestError(f"{_MIXED}: this process has Headrace, but the original started the controller. {_ADVICE}")


class OnlyForTheDropIn:
    """Arrives as `value` in a process that has the drop-in, and as an error in one that has the original."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray sends a nested function's code along, so it runs where Headrace is not installed.
        def arrive(pickled: bytes) -> Any:
            import pickle
            import socket
            import sys

            package = sys.modules.get("transfer_queue")
            if package is not None and not getattr(package, "__version__", "").endswith("+headrace"):
                where = f"this process on {socket.gethostname()} imported the original from {package.__file__}"
                raise RuntimeError(f"{_MIXED}: Headrace started the controller, but {where}. {_ADVICE}")
            return pickle.loads(pickled)

        return arrive, (cloudpickle.dumps(self._value),)
