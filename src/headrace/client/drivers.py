"""An operation does its own non-blocking I/O, and yields only what it must wait for.

To cancel one, a driver closes it: its `finally` and `except BaseException` blocks run, and they never yield.
"""

from __future__ import annotations

import functools
import math
import select
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
S = TypeVar("S")
P = ParamSpec("P")


class Ready(NamedTuple):
    """Resumes with whether the descriptor became ready in time. With no descriptor, it is a pause."""

    fd: int | None
    writing: bool
    seconds: float


class Offload(NamedTuple):
    """Work that would stall an event loop. Resumes with its result."""

    work: Callable[[], Any]


class Together(NamedTuple):
    """Resumes with the results of all; the first error cancels the others."""

    operations: Sequence[Operation[Any]]


Operation = Generator[Ready | Offload | Together, Any, T]


def run(operation: Operation[T]) -> T:
    try:
        effect = next(operation)
        while True:
            try:
                result = _wait(effect) if type(effect) is Ready else _work(effect)
            except Exception as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        operation.close()


def _wait(effect: Ready) -> bool:
    return bool(_poll([effect], effect.seconds))


def _poll(effects: Sequence[Ready], seconds: float) -> list[tuple[int, int]]:
    poller = select.poll()
    for fd, writing, _ in effects:
        if fd is not None:
            poller.register(fd, select.POLLOUT if writing else select.POLLIN)
    return poller.poll(math.ceil(1000 * min(max(seconds, 0), 2_000_000)))


def _work(effect: Ready | Offload | Together) -> Any:
    if isinstance(effect, Offload):
        return effect.work()
    assert isinstance(effect, Together)
    operations, results = effect.operations, dict[int, Any]()
    waiting: dict[int, tuple[Ready, float]] = {}

    def resume(index: int, value: Any) -> None:
        try:
            step = operations[index].send(value)
            while not isinstance(step, Ready):
                step = operations[index].send(_work(step))
            waiting[index] = (step, time.monotonic() + step.seconds)
        except StopIteration as stop:
            results[index] = stop.value

    try:
        for index in range(len(operations)):
            resume(index, None)
        while waiting:
            soonest = min(deadline for _, deadline in waiting.values())
            ready = {fd for fd, _ in _poll([step for step, _ in waiting.values()], soonest - time.monotonic())}
            now = time.monotonic()
            for index, (step, deadline) in list(waiting.items()):
                if step.fd in ready or deadline <= now:
                    del waiting[index]
                    resume(index, step.fd in ready)
        return [results[index] for index in range(len(operations))]
    finally:
        for operation in operations:
            operation.close()


async def run_async(operation: Operation[T]) -> T:
    try:
        effect = next(operation)
        while True:
            try:
                result = await (_wait_async(effect) if type(effect) is Ready else _work_async(effect))
            except Exception as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        operation.close()


def _settle(future: asyncio.Future[bool], ready: bool) -> None:
    if not future.done():
        future.set_result(ready)


async def _wait_async(effect: Ready) -> bool:
    import asyncio  # here, because a blocking program need not pay for it

    loop, fd = asyncio.get_running_loop(), effect.fd
    future: asyncio.Future[bool] = loop.create_future()
    timer = loop.call_later(effect.seconds, _settle, future, False)
    if fd is not None:
        (loop.add_writer if effect.writing else loop.add_reader)(fd, _settle, future, True)
    try:
        return await future
    finally:
        timer.cancel()
        if fd is not None:
            (loop.remove_writer if effect.writing else loop.remove_reader)(fd)


async def _work_async(effect: Ready | Offload | Together) -> Any:
    import asyncio

    jobs: list[asyncio.Future[Any]]
    if isinstance(effect, Offload):
        jobs = [asyncio.get_running_loop().run_in_executor(None, effect.work)]
    else:
        assert isinstance(effect, Together)
        jobs = [asyncio.ensure_future(run_async(operation)) for operation in effect.operations]
    try:
        if jobs:
            await asyncio.wait(jobs, return_when=asyncio.FIRST_EXCEPTION)
        results = [job.result() for job in jobs if job.done()]
        return results[0] if isinstance(effect, Offload) else results
    finally:
        for job in jobs if isinstance(effect, Together) else ():
            job.cancel()
        # A thread cannot be stopped, and may be copying into memory that the operation is about to give up.
        while not all(job.done() for job in jobs):
            try:
                await asyncio.wait(jobs)
            except asyncio.CancelledError:
                continue


def _named_like(operation: Callable[..., Any], face: Any) -> Any:
    functools.update_wrapper(face, operation)
    face.__name__ = operation.__name__.lstrip("_")
    return face


def blocking(operation: Callable[Concatenate[S, P], Operation[T]]) -> Callable[Concatenate[S, P], T]:
    """The blocking method for an operation."""

    def face(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(operation(self, *args, **kwargs))

    return _named_like(operation, face)  # type: ignore[no-any-return]


def awaitable(
    operation: Callable[Concatenate[S, P], Operation[T]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """The asyncio method for an operation."""

    async def face(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(operation(self, *args, **kwargs))

    return _named_like(operation, face)  # type: ignore[no-any-return]
