"""`is_last`, for a producer that starts its last put before its earlier ones have finished, as Relax does."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from headrace.client.drivers import run
from headrace.client.session import Session
from headrace.protocol import commands
from headrace.protocol.replies import Done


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


@contextmanager
def appending(session: Session, partition: str, is_last: bool) -> Iterator[bool]:
    """Surrounds a put of new rows, and says whether that put should seal the partition itself.

    A small last put can overtake a large earlier one, which a seal would refuse. So whichever ends last seals.
    """
    key = session.options.address, partition
    with _lock:
        puts = _puts.setdefault(key, _Puts())
        puts.running += 1
        alone = puts.running == 1
    try:
        yield is_last and alone
        if is_last and not alone:
            puts.owe_seal = True
    finally:
        with _lock:
            puts.running -= 1
            if ended := not puts.running:
                del _puts[key]
        if ended and puts.owe_seal and not session.closed:
            run(session.call(commands.Seal(partition=partition), Done))  # blocking, as a cancelled put cannot wait
