"""Processes that work on batches for a loader. They hold no lease, so their death loses nothing.

Torch's own workers ask for several batches before they hand out the first, which would deadlock an on-policy pipeline.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import random
import signal
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.client.batch import Batch
from headrace.client.drivers import Operation, Ready
from headrace.errors import Unavailable

Work = Callable[[Batch], Any]
_parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection

    def death(self) -> Unavailable:
        self.process.join(1)
        code = self.process.exitcode
        how = f"was killed by signal {-code}" if code and code < 0 else f"exited with status {code}"
        return Unavailable(f"a loader worker (pid {self.process.pid}) {how}; its rows have gone back to the task")


class Workers:
    def __init__(self, count: int, work: Work, context: Any, init: Callable[[int], None] | None) -> None:
        self._all: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _stop, self._all, self._owner)
        seed = int(torch.randint(2**31, ()))
        for number in range(count):
            ours, theirs = context.Pipe()
            _parent_ends.add(ours)
            process = context.Process(target=_serve, args=(theirs, work, init, number, seed + number), daemon=True)
            with theirs:
                process.start()
            self._all.append(_Worker(process, ours))
            self._idle.put(self._all[-1])

    def __len__(self) -> int:
        return len(self._all)

    def are_alive(self) -> bool:
        return os.getpid() == self._owner and all(worker.process.is_alive() for worker in self._all)

    def watchers(self) -> list[Operation[Any]]:
        return [_watch(worker) for worker in self._all]

    def call(self, batch: Batch) -> Any:
        """Batches in the result share the lease of this one, as if the work had been done here."""
        twin = copy(batch)
        twin._lease = replace(batch._lease, passed_on=set())  # pickling would count as passing the rows on
        worker = self._idle.get()
        try:
            worker.pipe.send(twin)
            result, error, trace = _Unpickler(worker.pipe.recv_bytes(), batch._lease).load()
        except (EOFError, ConnectionError, FileNotFoundError):
            raise worker.death() from None
        finally:
            self._idle.put(worker)
        if error is not None:
            raise error from _InWorker(trace)
        return result


class _InWorker(Exception):
    """Shows the worker's traceback above the loop's."""


class _Pickler(ForkingPickler):
    """Torch has taught its base class to move tensors through shared memory."""

    lease: object

    def persistent_id(self, value: object) -> str | None:
        return "lease" if value is self.lease else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, lease: object) -> None:
        super().__init__(io.BytesIO(data))
        self._lease = lease

    def persistent_load(self, _: object) -> object:
        return self._lease


def _serve(pipe: Connection, work: Work, init: Callable[[int], None] | None, number: int, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the loop to handle
    torch.set_num_threads(1)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    with suppress(EOFError, ConnectionError):  # the loader has gone
        while True:
            batch, buffer = pipe.recv(), io.BytesIO()
            try:
                if init is not None:
                    init(number)
                    init = None
                pickler = _Pickler(buffer)
                pickler.lease = batch._lease
                pickler.dump((work(batch), None, ""))
            except Exception as error:
                pipe.send((None, _portable(error), traceback.format_exc()))
            else:
                pipe.send_bytes(buffer.getbuffer())


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _watch(worker: _Worker) -> Operation[None]:
    while not (yield Ready(worker.process.sentinel, False, math.inf)):
        pass
    raise worker.death()


def _stop(workers: list[_Worker], owner: int) -> None:
    for worker in workers if os.getpid() == owner else ():
        worker.process.kill()
        worker.process.join()


def _close_inherited() -> None:
    """Or a worker would not see the loader's process die."""
    for pipe in list(_parent_ends):
        pipe.close()


os.register_at_fork(after_in_child=_close_inherited)
