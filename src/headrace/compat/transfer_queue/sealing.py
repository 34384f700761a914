"""`is_last`, for a producer that starts its last put before its earlier ones have finished, as Relax does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from headrace.client import lowlevel
from headrace.client.drivers import Operation
from headrace.client.session import Session

T = TypeVar("T")


@dataclass
class _Puts:
    running: int = 0
    owe_seal: bool = False


_puts: dict[tuple[str, str], _Puts] = {}  # this process's, by service and partition
_lock = threading.Lock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _puts.clear()


os.register_at_fork(after_in_child=_forget_parent)


def appending(session: Session, partition: str, is_last: bool, put: Callable[[bool], Operation[T]]) -> Operation[T]:
    """Runs `put(seal)`, which adds new rows. `seal` says whether that put should seal the partition itself.

    A small last put can overtake a large earlier one, which a seal would refuse. So whichever ends last seals.
    """
    key, cancelled = (session.options.address, partition), False
    with _lock:
        puts = _puts.setdefault(key, _Puts())
        puts.running += 1
        alone = puts.running == 1
    try:
        result = yield from put(is_last and alone)
        if is_last and not alone:
            puts.owe_seal = True
        return result
    except BaseException as error:
        cancelled = not isinstance(error, Exception)
        raise
    finally:
        with _lock:
            puts.running -= 1
            if ended := not puts.running:
                del _puts[key]
        if ended and puts.owe_seal and not session.closed:
            if cancelled:
                session.background.start(lowlevel.seal(session, partition))
            else:
                yield from session.background.shield(lowlevel.seal(session, partition))
