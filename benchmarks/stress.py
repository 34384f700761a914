"""What the comparison does not show: limits, zero-copy reads, many clients, scattered rows and the cost of safety."""

import contextlib
import multiprocessing
import random
import socket
import tempfile
import threading
import time
from statistics import median, quantiles
from time import perf_counter as now

import numpy as np
import torch

import headrace
from benchmarks.common import (
    MIB,
    PAGE,
    TOKEN_FIELDS,
    bulk_batch,
    footprint,
    payload_bytes,
    ragged_batch,
    renewed,
    require,
    require_same,
    run_workloads,
    token_values,
    touch,
)
from benchmarks.native import cycle_rate, one_row_rates, put_then_get

FORK = multiprocessing.get_context("fork")


def seconds(work, repeats=7):
    times = []
    for _ in range(repeats + 1):
        t0 = now()
        work()
        times.append(now() - t0)
    return median(times[1:])


def limits(size=256 * MIB):
    """memcpy between warm pages, and loopback TCP between two threads."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
        with sender, receiver:

            def transfer():
                thread = threading.Thread(target=sender.sendall, args=(source,))
                thread.start()
                require(receiver.recv_into(target, size, socket.MSG_WAITALL) == size, "bytes received")
                thread.join()

            tcp = seconds(transfer)
    return {"memcpy_gbps": size / seconds(lambda: np.copyto(target, source)) / 1e9, "tcp_gbps": size / tcp / 1e9}


def zero_copy():
    """The bulk batch as numpy arrays, read with every page touched, beside Ray's object store."""
    import ray

    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2048 * MIB)
    arrays, result = {name: column.numpy() for name, column in bulk_batch().items()}, {}
    with headrace.connect() as client:
        partition = client.partition("p")
        stores = {
            "ray": (lambda: ray.put(arrays), ray.get, lambda _: None),
            "headrace": (
                lambda: partition.put(arrays),
                lambda ids: partition.get(ids, numpy=True, zero_copy=True),
                partition.delete,
            ),
        }
        for name, (put, get, delete) in stores.items():
            times = []
            for _ in range(8):
                t0 = now()
                handle = put()
                t1 = now()
                got = get(handle)
                t2 = now()
                for array in got.values():
                    array.reshape(-1).view(np.uint8)[::PAGE].tobytes()
                times.append((t1 - t0, t2 - t1, now() - t1))
                delete(handle)
                require(all(np.array_equal(got[field], arrays[field]) for field in arrays), "values")
                del handle, got, array
            for what, phase in zip(("put_ms", "get_ms", "get_and_touch_ms"), zip(*times[1:])):
                result[f"{name}_{what}"] = median(phase) * 1e3
    ray.shutdown()
    return result


def in_child(work, *args):
    """Starts `work` in a forked process. Returns a function that waits for its result."""
    ours, theirs = FORK.Pipe()

    def main():
        torch.set_num_threads(1)
        theirs.send(work(*args))

    process = FORK.Process(target=main)
    process.start()
    theirs.close()

    def result():
        value = ours.recv()
        process.join()
        return value

    return result


def two_processes(steps=8):
    """The bulk batch, written by one process and read by another."""
    batch = bulk_batch()
    with headrace.connect() as client:
        partition, turn = client.partition("p", tasks=["read"]), FORK.Barrier(2)

        def read():
            times = []
            for _ in range(steps):
                turn.wait()
                t0 = now()
                got = partition.take("read", list(batch.keys()), len(batch))
                touch(got.data)
                times.append(now() - t0)
                got.commit()
                require_same(got.data, batch)
                del got
                turn.wait()
            return times

        reader, puts = in_child(read), []
        for _ in range(steps):
            t0 = now()
            partition.put(batch)
            puts.append(now() - t0)
            turn.wait()
            turn.wait()
        gets, size = reader(), payload_bytes(batch) / 1e9
    first = {"first_put_gbps": size / puts[0], "first_get_gbps": size / gets[0]}
    return {"put_gbps": size / median(puts[1:]), "get_gbps": size / median(gets[1:]), **first}


def clients(rounds=3200):
    """Processes that each put, take and commit rows of 8 KiB in one shared partition."""
    result = {}
    for count in (1, 8, 64):
        with headrace.connect() as client:
            partition, start = client.partition("p", tasks=["read"]), FORK.Barrier(count)

            def work(partition=partition, start=start, count=count):
                row = {"x": np.arange(1024)[None]}
                partition.count()
                start.wait()
                began = time.monotonic()
                for _ in range(rounds // count):
                    partition.put(row)
                    batch = partition.take("read", ["x"], 1, numpy=True)
                    batch.commit()
                ended = time.monotonic()
                require(np.array_equal(batch["x"], row["x"]), "values")
                return began, ended

            began, ended = zip(*[wait() for wait in [in_child(work) for _ in range(count)]])
            require(partition.status().tasks["read"].finished == rounds, "rows finished")
            result[f"calls_per_s_{count}"] = 3 * rounds / (max(ended) - min(began))
    return result


def scattered(count=1000):
    """One read of rows from a thousand one-row puts, in random order."""
    rows = [{name: token_values(name, 1500 + i)[None] for name in TOKEN_FIELDS} for i in range(count)]
    order = random.Random(0).sample(range(count), count)
    with headrace.connect() as client:
        partition = client.partition("p")
        ids = [partition.put(row)[0] for row in rows]
        took = seconds(lambda: touch(partition.get([ids[i] for i in order])))
        got = partition.get([ids[i] for i in order])
    for name in TOKEN_FIELDS:
        require(torch.equal(got[name].values(), torch.cat([rows[i][name][0] for i in order])), f"values of {name}")
    return {"get_gbps": sum(map(payload_bytes, rows)) / took / 1e9}


def beside_a_giant():
    """The latency of a one-row get while another process puts and gets 1 GiB, again and again."""
    result = {}
    with headrace.serve() as service, headrace.connect(service.address) as client:
        partition = client.partition("small")
        ids = partition.put({"x": np.arange(1024)[None]})
        for transport in ("idle", "auto", "tcp"):
            warm, stop = FORK.Event(), FORK.Event()

            def giant(transport=transport, warm=warm, stop=stop):
                data = {"x": np.arange(128 * MIB).reshape(1024, -1)}
                big = headrace.connect(service.address, transport=transport).partition("big")
                while not stop.is_set():
                    require(big.get(big.put(data), numpy=True)["x"][-1, -1] == 128 * MIB - 1, "values")
                    big.clear()
                    warm.set()

            wait = in_child(giant) if transport != "idle" else warm.set
            if transport != "idle":
                warm.wait()
            times, until = [], now() + 3
            while (t0 := now()) < until:
                partition.get(ids, numpy=True)
                times.append(now() - t0)
                time.sleep(0.0005)  # evenly in time, or the quick calls would outnumber the delayed ones
            stop.set()
            wait()
            result[f"{transport}_p50_ms"] = median(times) * 1e3
            result[f"{transport}_p99_ms"] = quantiles(times, n=100)[98] * 1e3
    return result


def memory():
    """Memory per payload byte: when full, and after 15 rows in 16 are deleted and as many bytes put again."""
    result = {}
    for label, batch in (("bulk", bulk_batch()), ("ragged", ragged_batch())):
        with headrace.connect() as client:
            partition, size = client.partition("p"), payload_bytes(batch)
            partition.delete(partition.put(batch[:1]))
            base = footprint()["held"]
            ids = [row for _ in range(4) for row in partition.put(renewed(batch))]
            result[f"{label}_full"] = (footprint()["held"] - base) / (4 * size)
            partition.delete([row for row in ids if row % 16])
            for rows in (1024, 1024, 1024, 768):
                last = partition.put(part := renewed(batch)[:rows])
            result[f"{label}_refilled"] = (footprint()["held"] - base) / partition.status().nbytes
            require_same(partition.get(last), part)
    with headrace.connect(transport="tcp") as client:
        partition, image = client.partition("p"), torch.rand(4, 3, 1024, 1024)
        ids = partition.put({"image": image}, repeat=8)
        result["repeat_8_stored"] = client.status().stores[0].stored_bytes / image.nbytes
        before = loopback_bytes()
        require(torch.equal(partition.get(ids)["image"], image.repeat_interleave(8, 0)), "values")
        result["repeat_8_sent"] = (loopback_bytes() - before) / image.nbytes
    return result


def loopback_bytes():
    with open("/proc/net/dev") as lines:
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def safety():
    """The same three workloads with a state folder, with fsync, and with a second copy on a second store."""
    result, batch = {}, bulk_batch()
    for label in ("plain", "state_dir", "fsync", "replicas"):
        with contextlib.ExitStack() as stack:
            settings = {"replicas": 2} if label == "replicas" else {}
            if label in ("state_dir", "fsync"):
                settings = {"state_dir": stack.enter_context(tempfile.TemporaryDirectory()), "fsync": label == "fsync"}
            service = stack.enter_context(headrace.serve(**settings))
            if label == "replicas":
                stack.enter_context(headrace.serve(join=service.address))
            client = stack.enter_context(headrace.connect(service.address))
            result[f"{label}_bulk_put_gbps"] = put_then_get(batch, client)["put_gbps"]
            result[f"{label}_put_ops"] = one_row_rates(client, repeats=3)["put_ops"]
            result[f"{label}_cycles_per_s"] = cycle_rate(client, rows=2048)["cycles_per_s"]
    return result


if __name__ == "__main__":
    run_workloads((limits, zero_copy, two_processes, clients, scattered, beside_a_giant, memory, safety), __doc__)
