"""The bytes that sharing and slices save, and what sharing costs data that has no repeats."""

import sys
from statistics import median
from time import perf_counter as now
from unittest import mock

import numpy as np

import headrace
from benchmarks.common import MIB, require, run_workloads
from benchmarks.stress import in_child, loopback_bytes
from headrace.client import sending


def sent_by(call):
    before = loopback_bytes()
    return call(), loopback_bytes() - before


def image():
    """Eight processes each put the same 5 MB, in a dict. One reader on TCP gets all eight."""
    pixels = np.random.default_rng(0).random((1064, 1176), np.float32)
    with headrace.serve() as service, headrace.connect(service.address, transport="tcp") as client:

        def put(worker):
            with headrace.connect(service.address) as own:
                return own.partition("p").put({"inputs": [{"worker": worker, "pixels": pixels}]})[0]

        ids = [wait() for wait in [in_child(put, worker) for worker in range(8)]]
        stored = client.status().stores[0].memory_bytes
        got, sent = sent_by(lambda: client.partition("p").get(ids, numpy=True))
        require(all(np.array_equal(cell["pixels"], pixels) for cell in got["inputs"]), "values")
    return {"stored": stored / pixels.nbytes, "sent": sent / pixels.nbytes}


def turns(prompt=2000, turn=1000):
    """Ten turns on each of four branches. Each is a put of its whole history, as int64."""
    rng, whole = np.random.default_rng(0), 0
    histories, distinct = [rng.integers(150_000, size=prompt)] * 4, 8 * (prompt + 40 * turn)
    with headrace.connect() as client:
        partition = client.partition("p")
        for _ in range(10):
            histories = [np.concatenate([each, rng.integers(150_000, size=turn)]) for each in histories]
            ids = [partition.put({"tokens": [each]})[0] for each in histories]
            whole += sum(each.nbytes for each in histories)
        require(all(map(np.array_equal, partition.get(ids, numpy=True)["tokens"], histories)), "values")
        return {"put": whole / distinct, "stored": client.status().stores[0].memory_bytes / distinct}


def distinct(rounds=40):
    """The time to put, get and delete random bytes, over the same with sharing turned off. The two take turns."""
    rng, result = np.random.default_rng(0), {}
    shapes = {"bulk": (1, 4, 1024, 64 * 1024), "rows": (256, 6, 1, 16 * 1024), "images": (32, 1, 1, 5 * MIB)}
    for label, (puts, fields, rows, size) in shapes.items():
        data = [
            {str(f): rng.integers(256, size=(rows, size), dtype=np.uint8) for f in range(fields)} for _ in range(puts)
        ]
        times = {sending.SHARED_FROM_BYTES: [], sys.maxsize: []}
        with headrace.connect() as client:
            partition = client.partition("p")
            for smallest in [*times] * rounds:
                with mock.patch.object(sending, "SHARED_FROM_BYTES", smallest):
                    began = now()
                    ids = [row for columns in data for row in partition.put(columns)]
                    put = now() - began
                    got = partition.get(ids, numpy=True)
                    partition.delete(ids)
                    times[smallest].append((put, now() - began))
                require(np.array_equal(got["0"][-rows:], data[-1]["0"]), "values")
                del got
        on, off = ([median(each) for each in zip(*own)] for own in times.values())
        result[f"{label}_put"], result[f"{label}_all"] = on[0] / off[0], on[1] / off[1]
    return result


def slices():
    """Routing of 32 rows, `[2000, 48, 8]` int16, over TCP: the bytes sent for each one wanted, and the time."""
    routing, result = np.random.default_rng(0).integers(128, size=(32, 2000, 48, 8), dtype=np.int16), {}
    with headrace.connect(transport="tcp") as client:
        partition = client.partition("p")
        ids = partition.put({"experts": routing})
        for label, index in {"whole": np.s_[:, :], "tokens": np.s_[500:750, :], "layers": np.s_[:, 12:18]}.items():
            times = []
            for _ in range(8):
                began = now()
                got, sent = sent_by(lambda index=index: partition.get(ids, numpy=True, slices={"experts": index}))
                times.append(now() - began)
            require(np.array_equal(got["experts"], routing[(slice(None), *index)]), "values")
            result[f"{label}_sent"], result[f"{label}_ms"] = sent / got["experts"].nbytes, median(times) * 1e3
    return result


if __name__ == "__main__":
    run_workloads((image, turns, distinct, slices), __doc__)
