"""Saves that go on after their call has returned."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future

from headrace.client import checkpoint
from headrace.client.drivers import Offload, Operation, run
from headrace.client.handle import Handle

log = logging.getLogger("headrace")


def save(handle: Handle, path: str | os.PathLike[str], wait: bool) -> Operation[Future[None] | None]:
    if wait:
        yield from checkpoint.save(handle.session, path)
        return None
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    fixed = threading.Event()

    def work() -> None:  # it holds the handle, which keeps the session open
        try:
            run(checkpoint.save(handle.session, path, fixed))
        except Exception as error:
            log.warning("the save to %s failed: %s", path, error)  # the caller may never look at the future
            future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            handle.session.saves.discard(thread)
            fixed.set()

    # No daemon, so that the interpreter waits for it before the exit handlers close sessions and services.
    thread = threading.Thread(target=work, name="headrace-save", daemon=False)
    handle.session.saves.add(thread)
    try:
        thread.start()
    except RuntimeError:  # no thread is to be had, as in an exit handler
        yield Offload(work)
    yield Offload(fixed.wait)
    return future
