"""TransferQueue's import paths. Everything behind them is in `headrace.compat.transfer_queue`."""

from typing import Any

from headrace.compat import transfer_queue as _layer
from headrace.switch import releases as _releases

from . import client, interface, metadata, sampler, storage  # noqa: F401

__version__ = _releases.followed().version + _releases.OUR_MARK
__all__ = _layer.__all__


def __getattr__(name: str) -> Any:
    value = globals()[name] = getattr(_layer, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
