"""Workloads for any package importable as `transfer_queue`, through its public API only.

Every workload gets a fresh service, warms up once, and checks what it reads back outside the timed part. Timed reads
touch every page of the result. Figures are medians, and a GB is 1e9 bytes. Linux only.
"""

import contextlib
import gc
import importlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from statistics import median
from time import perf_counter as now

import torch
from omegaconf import OmegaConf
from tensordict import TensorDict

from benchmarks.common import (
    MIB,
    TOKEN_FIELDS,
    bulk_batch,
    footprint,
    numbered_rows,
    payload_bytes,
    ragged_batch,
    require,
    require_same,
    run_workloads,
    time_put_then_get,
    token_values,
    touch,
    wake_delay_ms,
)

# With fewer than 8 cores TransferQueue logs a warning on every call unless this is lowered.
os.environ.setdefault("TQ_NUM_THREADS", str(min(8, os.cpu_count())))
_began = now()
tq = importlib.import_module("transfer_queue")
IMPORT_SECONDS = now() - _began
USE_RAY = "--ray" in sys.argv


def start_ray():
    if USE_RAY:
        import ray

        if not ray.is_initialized():
            ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1")


@contextlib.contextmanager
def service(**controller):
    """Yield (client, config) of a fresh service."""
    start_ray()
    config = tq.init(OmegaConf.create({"controller": controller}, flags={"allow_objects": True}))
    try:
        yield tq.get_client(), config
    finally:
        tq.close()
        time.sleep(1)  # let the service's name be released before the next init


def fetch(client, fields, rows, partition):
    return client.get_meta(data_fields=fields, batch_size=rows, partition_id=partition, task_name="bench")


def put_then_get(batch):
    with service() as (client, _):
        return time_put_then_get(
            batch,
            put=lambda partition: client.put(data=batch, partition_id=partition),
            get=lambda partition: client.get_data(fetch(client, list(batch.keys()), len(batch), partition)),
            clear=client.clear_partition,
        )


def bulk():
    return put_then_get(bulk_batch())


def ragged():
    return put_then_get(ragged_batch())


def small(count=200, repeats=5):
    put_rates, get_rates = [], []
    with service() as (client, _):
        for step in range(repeats + 1):
            partition = f"step{step}"
            rows = {f"key{i}": {n: token_values(n, 1900 + i) for n in TOKEN_FIELDS} for i in range(count)}
            t0 = now()
            for key, row in rows.items():
                tq.kv_put(key=key, partition_id=partition, fields=row, tag={"status": "done", "key": key})
            t1 = now()
            got = [touch(tq.kv_batch_get(keys=[key], partition_id=partition)) for key in rows]
            t2 = now()
            put_rates.append(count / (t1 - t0))
            get_rates.append(count / (t2 - t1))
            for batch, row in zip(got, rows.values()):
                require_same(batch, {name: values.unsqueeze(0) for name, values in row.items()})
            tags = tq.kv_list(partition_id=partition)[partition]
            require(tags == {key: {"status": "done", "key": key} for key in rows}, "tags")
            client.clear_partition(partition)
    return {"put_ops": median(put_rates[1:]), "get_ops": median(get_rates[1:])}


def micro(rows=4096, size=8, tokens=2000, cycles=64):
    inputs = ["input_ids", "attention_mask"]
    batch = TensorDict({n: token_values(n, rows * tokens).view(rows, tokens) for n in inputs}, batch_size=[rows])
    scores = torch.rand(rows, tokens)
    outputs = [TensorDict({"log_probs": part}, batch_size=[size]) for part in scores.split(size)]
    got, rates, phases = [], [], []
    with service() as (client, _):
        client.put(data=batch, partition_id="p")
        for first in range(0, len(outputs), cycles):
            began = now()
            for output in outputs[first : first + cycles]:
                t0 = now()
                meta = fetch(client, inputs, size, "p")
                t1 = now()
                got.append(touch(client.get_data(meta)))
                t2 = now()
                client.put(data=output, metadata=meta)
                phases.append((t1 - t0, t2 - t1, now() - t2))
            rates.append(cycles / (now() - began))
        for i, part in enumerate(got):
            require_same(part, batch[i * size : (i + 1) * size])
        meta = client.get_meta(data_fields=["log_probs"], batch_size=rows, partition_id="p", task_name="check")
        require_same(client.get_data(meta), {"log_probs": scores})
    meta_ms, data_ms, put_ms = (median(phase) * 1e3 for phase in zip(*phases[cycles:]))
    return {"cycles_per_s": median(rates[1:]), "get_meta_ms": meta_ms, "get_data_ms": data_ms, "put_ms": put_ms}


def get_meta_under_backlog(**controller):
    result, written, taken = {}, 0, 0
    with service(**controller) as (client, _):
        for ready in (1_000, 10_000, 100_000):
            while written < taken + ready:
                stop = min(written + 10_000, taken + ready)
                client.put(data=numbered_rows(written, stop), partition_id="p")
                written = stop
            times, metas = [], []
            for _ in range(21):
                t0 = now()
                metas.append(fetch(client, ["x"], 8, "p"))
                times.append(now() - t0)
            for meta in metas:
                require_same(client.get_data(meta), numbered_rows(taken, taken + 8))
                taken += 8
            result[f"get_meta_ms_{ready // 1000}k"] = median(times[1:]) * 1e3
    return result


def backlog():
    return get_meta_under_backlog()


def backlog_grpo():
    return get_meta_under_backlog(sampler=tq.GRPOGroupNSampler(n_samples_per_prompt=8))


def backlog_list():
    result, expected = {}, {}
    with service():
        for total in (10_000, 50_000):
            for start in range(len(expected), total, 10_000):
                tags = {f"key{i}": {"status": "done", "step": 1, "seq_len": i} for i in range(start, start + 10_000)}
                fields = numbered_rows(start, start + 10_000)
                tq.kv_batch_put(keys=list(tags), partition_id="p", fields=fields, tags=list(tags.values()))
                expected.update(tags)
            times = []
            for step in range(10):
                expected["key0"] = {**expected["key0"], "step": step}  # a cached reply must not do
                tq.kv_put(key="key0", partition_id="p", tag=expected["key0"])
                t0 = now()
                listing = tq.kv_list(partition_id="p")
                times.append(now() - t0)
                require(listing == {"p": expected}, "kv_list")
                del listing
            result[f"kv_list_ms_{total // 1000}k"] = median(times[1:]) * 1e3
    return result


def wake_loader(repeats=9):
    with service(polling_mode=True, sampler=tq.RankAwareSampler()) as (client, config):
        dataset = tq.StreamingDataset(
            config=config, batch_size=8, micro_batch_size=8, data_fields=["x"],
            partition_id="p", task_name="bench", dp_rank=0,
        )  # fmt: skip
        batches = iter(tq.StreamingDataLoader(dataset, num_workers=0))
        # Puts are spread evenly over a second, so that the result does not depend on a poll's phase.

        def pause(trial):
            return abs(trial - 0.5) / repeats

        put = partial(client.put, partition_id="p")
        return {"loader_ms": wake_delay_ms(put, lambda: next(batches), lambda item: item[0], repeats, pause)}


def startup_once():
    t0 = now()
    start_ray()
    t1 = now()
    with service() as (client, _):
        t2 = now()
        client.put(data=numbered_rows(0, 8), partition_id="p")
        got = client.get_data(fetch(client, ["x"], 8, "p"))
        t3 = now()
        require_same(got, numbered_rows(0, 8))
        time.sleep(2)
        idle = footprint()
    return {
        "import_tq_s": IMPORT_SECONDS,
        "ray_init_s": t1 - t0,
        "tq_init_s": t2 - t1,
        "first_round_trip_s": t3 - t2,
        "idle_pss_mib": idle["pss"] / MIB,
        "processes": idle["processes"],
    }


def startup(repeats=3):
    """Each sample is a new interpreter; this one's imports have warmed the page cache."""
    command = [sys.executable, "-m", __spec__.name, "startup_once"] + ["--ray"] * USE_RAY
    runs = [json.loads(subprocess.check_output(command).splitlines()[-1])["startup_once"] for _ in range(repeats)]
    return {name: median(run[name] for run in runs) for name in runs[0]}


def memory(copies=4):
    """Growth per payload byte, what a clear of 15 rows in 16 leaves, and what a full clear leaves."""
    result = {}
    for label, batch in (("bulk", bulk_batch()), ("ragged", ragged_batch())):
        size, keys = payload_bytes(batch) * copies, [f"key{i}" for i in range(len(batch))]
        with service() as (client, _):
            client.put(data=numbered_rows(0, 8), partition_id="warm")
            client.clear_partition("warm")
            time.sleep(2)
            base = footprint()

            def record(stage, settle, label=label, base=base, size=size):
                time.sleep(settle)
                state = footprint()
                for measure in ("pss", "held"):
                    result[f"{label}_{measure}_{stage}"] = (state[measure] - base[measure]) / size

            for i in range(copies):
                tq.kv_batch_put(keys=keys, partition_id=f"p{i}", fields=batch)
            record("full", 0.5)
            require_same(tq.kv_batch_get(keys=keys, partition_id="p0"), batch)
            gc.collect()
            for i in range(copies):
                tq.kv_clear(keys=[k for j, k in enumerate(keys) if j % 16], partition_id=f"p{i}")
            record("one_16th_left", 2)
            for i in range(copies):
                client.clear_partition(f"p{i}")
            record("cleared", 3)
    return result


if __name__ == "__main__":
    workloads = (
        startup,
        startup_once,
        bulk,
        ragged,
        small,
        micro,
        backlog,
        backlog_grpo,
        backlog_list,
        wake_loader,
        memory,
    )
    run_workloads(workloads, __doc__)
