"""Helpers for tests of what a call does to its event loop. None of them measures time."""

import asyncio
import itertools
import os
import signal
import types
from contextlib import contextmanager, suppress
from functools import partial

from headrace.client import drivers


async def cancelled_after(steps, call):
    """Cancels the call once it has been resumed so many times. Returns its result if it finished first."""

    @types.coroutine
    def interrupted():
        resume = partial(call.send, None)
        for step in itertools.count():
            try:
                awaited = resume()
            except StopIteration as stop:
                return stop.value
            if step == steps:
                awaited.add_done_callback(lambda _: task.cancel())  # just as what it waits for has come
            try:
                resume = partial(call.send, (yield awaited))
            except asyncio.CancelledError as cancelled:
                resume = partial(call.throw, cancelled)

    async def main():
        return await interrupted()

    task = asyncio.create_task(main())
    with suppress(asyncio.CancelledError):
        return await task


@contextmanager
def frozen(pid):
    """This child process answers nothing meanwhile."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def loop_runs_beside(call):
    """Starts a call that cannot end yet, and returns its task once the loop has turned many times beside it."""
    task = asyncio.ensure_future(call)
    for _ in range(50):
        await asyncio.sleep(0)
    assert not task.done(), task
    return task


def calls_on_the_loop(monkeypatch, *targets):
    """A list that names each of these (owner, name) functions, or the blocking driver's wait, if a loop runs it."""
    seen = []

    def watched(function, name):
        def call(*args, **kwargs):
            if asyncio._get_running_loop() is not None:
                seen.append(name)
            return function(*args, **kwargs)

        return call

    for owner, name in [(drivers, "_poll"), *targets]:
        monkeypatch.setattr(owner, name, watched(getattr(owner, name), name))
    return seen


FILE_CALLS = [(os, name) for name in ("fsync", "mkdir", "rmdir", "rename", "replace", "unlink")]
