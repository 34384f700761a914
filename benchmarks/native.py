"""The workloads of `benchmarks.dropin`, with the same data and checks, through the native API."""

import contextlib
import time
from statistics import median
from time import perf_counter as now

import torch

import headrace
from benchmarks.common import (
    MIB,
    TOKEN_FIELDS,
    bulk_batch,
    footprint,
    numbered_rows,
    ragged_batch,
    require,
    require_same,
    run_workloads,
    time_put_then_get,
    token_values,
    touch,
    wake_delay_ms,
)


def put_then_get(batch, client, **options):
    partitions, taken = {f"step{step}": client.partition(f"step{step}") for step in range(8)}, []

    def get(name):
        taken.append(partitions[name].take("bench", list(batch.keys()), len(batch), **options))
        taken[0].commit()
        return taken.pop().data

    return time_put_then_get(
        batch, lambda name: partitions[name].put(batch), get, lambda name: partitions[name].clear()
    )


def bulk():
    with headrace.connect() as client:
        return put_then_get(bulk_batch(), client)


def ragged():
    with headrace.connect() as client:
        return put_then_get(ragged_batch(), client)


def one_row_rates(client, count=200, repeats=5):
    put_rates, get_rates, partition = [], [], client.partition("small")
    for _ in range(repeats + 1):
        rows = {f"key{i}": {n: token_values(n, 1900 + i)[None] for n in TOKEN_FIELDS} for i in range(count)}
        t0 = now()
        for key, row in rows.items():
            partition.put(row, keys=[key], tags={"status": "done", "key": key})
        t1 = now()
        got = [touch(partition.get([key])) for key in rows]
        t2 = now()
        put_rates.append(count / (t1 - t0))
        get_rates.append(count / (t2 - t1))
        for batch, row in zip(got, rows.values()):
            require_same(batch, row)
        require(partition.list() == {key: {"status": "done", "key": key} for key in rows}, "tags")
        partition.clear()
    return {"put_ops": median(put_rates[1:]), "get_ops": median(get_rates[1:])}


def small():
    with headrace.connect() as client:
        return one_row_rates(client)


def cycle_rate(client, rows=4096, size=8, tokens=2000, cycles=64):
    inputs = {n: token_values(n, rows * tokens).view(rows, tokens) for n in ("input_ids", "attention_mask")}
    scores, partition, got, rates = torch.rand(rows, tokens), client.partition("micro"), [], []
    outputs, ids = scores.split(size), partition.put(inputs)
    for first in range(0, len(outputs), cycles):
        began = now()
        for output in outputs[first : first + cycles]:
            batch = partition.take("bench", list(inputs), size)
            got.append(touch(batch.data))
            batch.commit({"log_probs": output})
        rates.append(cycles / (now() - began))
    for i, part in enumerate(got):
        require_same(part, {name: column[i * size : (i + 1) * size] for name, column in inputs.items()})
    require_same(partition.get(ids, ["log_probs"]), {"log_probs": scores})
    partition.clear()
    return {"cycles_per_s": median(rates[1:])}


def micro():
    with headrace.connect() as client:
        return cycle_rate(client)


def take_under_backlog(group_size=None):
    """A lazy take, which like `get_meta` chooses rows and reads none."""
    with headrace.connect() as client:
        partition, times, batches = client.partition("p", group_size=group_size), [], []
        for start in range(0, 100_000, 10_000):
            partition.put(numbered_rows(start, start + 10_000))
        for _ in range(21):
            t0 = now()
            batches.append(partition.take("bench", ["x"], 8, whole_groups=bool(group_size), lazy=True))
            times.append(now() - t0)
        for i, batch in enumerate(batches):
            require_same(batch.data, numbered_rows(8 * i, 8 * i + 8))
    return {"get_meta_ms_100k": median(times[1:]) * 1e3}


def backlog():
    return take_under_backlog()


def backlog_grpo():
    return take_under_backlog(group_size=8)


def backlog_list():
    with headrace.connect() as client:
        partition, times = client.partition("p"), []
        expected = {f"key{i}": {"status": "done", "step": 1, "seq_len": i} for i in range(50_000)}
        partition.put(numbered_rows(0, 50_000), keys=list(expected), tags=list(expected.values()))
        for step in range(10):
            expected["key0"] = {**expected["key0"], "step": step}  # a cached reply must not do
            partition.update(["key0"], tags=expected["key0"])
            t0 = now()
            listing = partition.list()
            times.append(now() - t0)
            require(listing == expected, "list")
            del listing
    return {"kv_list_ms_50k": median(times[1:]) * 1e3}


def wake_loader(repeats=9):
    with headrace.connect() as client:
        partition = client.partition("p")
        loader = headrace.StreamingDataLoader(headrace.StreamingDataset(partition, "bench", ["x"], 8))
        with contextlib.closing(loader):
            batches = iter(loader)

            def pause(trial):
                return abs(trial - 0.5) / repeats

            return {"loader_ms": wake_delay_ms(partition.put, lambda: next(batches), lambda b: b.data, repeats, pause)}


def startup(repeats=3):
    seconds, idle = [], []
    for _ in range(repeats):
        t0 = now()
        with headrace.connect() as client:
            seconds.append(now() - t0)
            partition = client.partition("p")
            require_same(partition.get(partition.put(numbered_rows(0, 8))), numbered_rows(0, 8))
            time.sleep(1)
            idle.append(footprint()["pss"] / MIB)
    return {"tq_init_s": median(seconds), "idle_pss_mib": median(idle)}


if __name__ == "__main__":
    run_workloads((startup, bulk, ragged, small, micro, backlog, backlog_grpo, backlog_list, wake_loader), __doc__)
