"""The data, checks and measures that the benchmarks share. It needs neither Headrace nor TransferQueue."""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import sys
import threading
import time
from statistics import median
from time import perf_counter as now
from unittest import mock

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from benchmarks.quiet import quiet_environment

PAGE = 4096
MIB = 2**20
TOKEN_FIELDS = {
    "input_ids": torch.int64,
    "position_ids": torch.int64,
    "attention_mask": torch.int64,
    "loss_mask": torch.int64,
    "old_log_probs": torch.float32,
    "ref_log_probs": torch.float32,
}


def descendants():
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            children.setdefault(int(stat.read().rpartition(")")[2].split()[1]), []).append(int(pid))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def proc_bytes(path):
    with contextlib.suppress(OSError), open(path) as lines:
        return {w[0].rstrip(":"): int(w[1]) * 1024 for w in map(str.split, lines) if w[-1] == "kB"}
    return {}


def footprint():
    """`pss` misses shared memory that only a client maps, so `held` counts it machine-wide."""
    rollups = [r for r in (proc_bytes(f"/proc/{p}/smaps_rollup") for p in descendants()) if r]
    return {
        "processes": len(rollups),
        "pss": sum(r["Pss"] for r in rollups),
        "held": sum(r["Pss_Anon"] for r in rollups) + proc_bytes("/proc/meminfo")["Shmem"],
    }


def flat(column):
    """The elements of a dense or jagged column, in row order."""
    return (column._values if hasattr(column, "_offsets") else column).numpy().reshape(-1)


def lengths(column):
    return column.offsets().diff().tolist() if column.is_nested else [column.shape[1]] * column.shape[0]


def touch(batch):
    """Read one byte of every page of every tensor."""
    for column in batch.values():
        if isinstance(column, torch.Tensor):
            flat(column).view(np.uint8)[::PAGE].tobytes()
    return batch


def payload_bytes(batch):
    return sum(flat(c).nbytes for c in batch.values() if isinstance(c, torch.Tensor))


def require(condition, message):
    if not condition:
        raise SystemExit(f"verification failed: {message}")


def require_same(got, sent):
    """Equal-length rows may come back dense or jagged."""
    require(set(got.keys()) == set(sent.keys()), "field names")
    for name, column in sent.items():
        if isinstance(column, torch.Tensor):
            require(got[name].dtype == column.dtype, f"dtype of {name}")
            require(lengths(got[name]) == lengths(column), f"row lengths of {name}")
            require(np.array_equal(flat(got[name]), flat(column)), f"values of {name}")
        else:
            require(list(got[name]) == column.tolist(), f"objects of {name}")


def token_values(name, count):
    if TOKEN_FIELDS[name].is_floating_point:
        return -torch.rand(count)
    return torch.randint(2 if name.endswith("mask") else 150_000, (count,))


def bulk_batch(rows=1024):
    return TensorDict({f"f{i}": torch.rand(rows, 16384) for i in range(4)}, batch_size=[rows])


def ragged_batch(rows=1024):
    sigma = 0.7
    sizes = np.random.default_rng(0).lognormal(np.log(2000) - sigma**2 / 2, sigma, rows).astype(np.int64) + 1
    offsets = torch.from_numpy(np.concatenate([[0], sizes.cumsum()]))
    columns = {
        name: torch.nested.nested_tensor_from_jagged(token_values(name, int(sizes.sum())), offsets)
        for name in TOKEN_FIELDS
    }
    columns["prompt"] = NonTensorStack(*(f"question {i}: " + "why? " * 40 for i in range(rows)))
    columns["info"] = NonTensorStack(*({"source": "math", "index": i, "answer": str(i * i)} for i in range(rows)))
    return TensorDict(columns, batch_size=[rows])


def numbered_rows(start, stop):
    return TensorDict({"x": torch.arange(start, stop).unsqueeze(1)}, batch_size=[stop - start])


def renewed(batch):
    """Changes it in place, so that stale pages fail the check, and the store has none of its values."""
    for column in batch.values():
        if isinstance(column, torch.Tensor):
            flat(column)[::128] += 1
    return batch


def time_put_then_get(batch, put, get, clear, repeats=7):
    """Each of the three takes a partition's name. The first round, into fresh memory, is reported apart."""
    size, puts, gets = payload_bytes(batch), [], []
    for step in range(repeats + 1):
        renewed(batch)
        partition = f"step{step}"
        t0 = now()
        put(partition)
        t1 = now()
        got = touch(get(partition))
        t2 = now()
        puts.append(t1 - t0)
        gets.append(t2 - t1)
        clear(partition)
        require_same(got, batch)  # after the clear: a result must outlive its rows
        del got
        gc.collect()
    return {
        "put_gbps": size / median(puts[1:]) / 1e9,
        "get_gbps": size / median(gets[1:]) / 1e9,
        "first_put_gbps": size / puts[0] / 1e9,
        "first_get_gbps": size / gets[0] / 1e9,
    }


def wake_delay_ms(put, wait, read, repeats, pause):
    """Median time from the start of a put until `wait()`, already running in a thread, returns."""
    delays = []
    for trial in range(repeats + 1):
        rows, woke = numbered_rows(trial * 8, trial * 8 + 8), []
        thread = threading.Thread(target=lambda woke=woke: woke.extend((wait(), now())), daemon=True)
        thread.start()
        time.sleep(pause(trial))
        t0 = now()
        put(rows)
        thread.join(30)
        require(woke, "the consumer never woke")
        require_same(read(woke[0]), rows)
        delays.append(woke[1] - t0)
    return median(delays[1:]) * 1e3


def run_workloads(workloads, description):
    """The command line of a benchmark. The last line printed is one JSON object."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ray", action="store_true", help="call ray.init first")
    parser.add_argument("workloads", nargs="+", choices=[f.__name__ for f in workloads])
    args = parser.parse_args()
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: a daemonised service stays our descendant
    torch.manual_seed(0)
    results = {}
    with quiet_environment() as variables, mock.patch.dict(os.environ, variables):
        for workload in (next(f for f in workloads if f.__name__ == name) for name in args.workloads):
            t0, name = now(), workload.__name__
            results[name] = {key: float(f"{value:.4g}") for key, value in workload().items()}
            print(f"{name} ({now() - t0:.0f} s): {results[name]}", file=sys.stderr, flush=True)
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()
    print(json.dumps(results), flush=True)
