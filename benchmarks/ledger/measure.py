"""Ways to watch a service from outside, and to print what was seen."""

import ctypes
import gc
import multiprocessing
import os
import re
import time
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter as now

import numpy as np

import headrace

_libc = ctypes.CDLL(None)


def require(condition, message):
    if not condition:
        raise SystemExit(f"verification failed: {message}")


def print_head(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@contextmanager
def serving(**settings):
    """A new service, and a client of it."""
    with headrace.serve(**settings) as service, headrace.connect(service.address) as client:
        yield service, client


@contextmanager
def one_core():
    """For this process and the services that it starts.

    A lone caller on another core lets the service's core fall idle between calls. On a virtual machine, waking it
    can cost more than the call itself, which would hide what the ledger adds.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def cpu_seconds(service):
    """Of all its threads, those that have ended too. Exact while they sleep, and at most a tick behind otherwise."""
    clock = ctypes.c_int()
    require(_libc.clock_getcpuclockid(service.pid, ctypes.byref(clock)) == 0, "the service has ended")
    return time.clock_gettime(clock.value)


def private_bytes(service):
    """The resident memory of the process, without the store's shared memory, which holds the values."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{service.pid}/status").read_text())[1])


@contextmanager
def bystander(service, gap=0.0):
    """Another client, which updates one row again and again. Afterwards, the list has its calls' (start, end).

    It has a process of its own, so that it never waits for this one's interpreter.
    """
    context, calls = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    process = context.Process(target=_keep_calling, args=(service.address, theirs, gap), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield calls
        ours.send("stop")
        calls += ours.recv()
    finally:
        process.kill()
        process.join()


def _keep_calling(address, pipe, gap):
    gc.disable()  # a pause here would be blamed on the service
    with headrace.connect(address) as client:
        partition, calls = client.partition("bystander"), []
        row = partition.put({"calls": np.zeros(1, np.int64)})
        pipe.send("ready")
        try:
            while not calls or not pipe.poll(gap):
                began = now()
                partition.update(row, tags={"calls": len(calls)})
                calls.append((began, now()))
            require(partition.list() == {row[0]: {"calls": len(calls) - 1}}, "the bystander's last update")
            partition.clear()
        except headrace.Unavailable:  # the service was silent for so long that the client gave up
            calls.append((began, now()))
        pipe.recv()
        pipe.send(calls)
