"""How the ledger's time and memory grow with rows, partitions, tasks and waiters. No sockets, and one core."""

import gc
import itertools
import json
import tracemalloc
from statistics import median
from time import process_time as now

from headrace.ledger import Caller, Ledger
from headrace.protocol import commands as do
from headrace.protocol.cells import TENSOR, VARIES, Column, Form
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Failed, Granted
from headrace.protocol.status import StoreStatus

TOKENS = Form(TENSOR, "int64", (VARIES,), listed=True)
STAGES = {"rollout": ("prompt", "response"), "reward": ("response", "reward"), "ref": ("response", "ref"),
          "old": ("response", "old"), "update": ("old", None)}  # fmt: skip


class Driver:
    def __init__(self):
        self.ledger, self.serial, self.commands = Ledger(), itertools.count(1), 0
        self.ledger.store_joined(StoreStatus(id=1, address="", capacity_bytes=2**60, ceiling_bytes=2**61), [], 0.0)
        self.ledger.attach(1, "", 0.0)

    def call(self, command, slot=0):
        self.commands += 1
        replies = [reply for _, reply in self.ledger.handle(Caller(1, slot, next(self.serial)), command, 0.0).replies]
        if any(isinstance(reply, Failed) for reply in replies):
            raise SystemExit(replies)
        return replies

    def write(self, field, count):
        column = Column(field, TOKENS, [8000] * count, [1000] * count)
        return do.Write([column], 8000 * count, next(self.serial), [1])

    def put(self, count, partition="p", **settings):
        rows, write = do.NewRows(count), self.write("prompt", count)
        return self.call(do.Put(partition=partition, settings=PartitionSettings(**settings), rows=rows, write=write))

    def stage(self, task, reads, writes, count, partition="p"):
        [granted] = self.call(do.Take(partition=partition, task=task, fields=(reads,), batch_size=count))
        write = writes and self.write(writes, count)
        self.call(do.Commit(partition=partition, lease=granted.lease, rows=granted.rows, write=write))


def pipeline(count, batch=8, stages=STAGES):
    """Rows are put in groups, and wait all together before each of five stages."""
    driver = Driver()
    for _ in range(count // 1000):
        driver.put(1000, group_size=8, tasks=tuple(STAGES))
    for task, (reads, writes) in stages.items():
        for _ in range(count // batch):
            driver.stage(task, reads, writes, batch)
    return driver


def rows(count):
    return pipeline(count, stages=dict(list(STAGES.items())[:4]))  # before the last stage frees them


def partitions(count):
    driver = Driver()
    for name in map(str, range(count)):
        driver.put(8, name)
        driver.stage("rollout", "prompt", "response", 8, name)
    return driver


def tasks(count):
    driver = Driver()
    for _ in range(20):
        driver.put(64)
        for task in map(str, range(count)):
            driver.stage(task, "prompt", None, 64)
    return driver


def waiters(count):
    driver = Driver()
    driver.call(do.Open(partition="p"))
    for slot in range(1, count + 1):
        driver.call(do.Take(partition="p", task="t", fields=("prompt",), batch_size=8), slot)
    served = sum(isinstance(reply, Granted) for _ in range(2 * count) for reply in driver.put(4))
    if served != count:
        raise SystemExit(f"{served} of {count} waiters were served")
    return driver


def time_ratio(workload, count):
    """Ten small runs against one large, in turns, so that both meet the same share of the machine's noise."""

    def seconds(sizes):
        gc.collect()
        began = now()
        for size in sizes:
            workload(size)
        return now() - began

    return median(10 * seconds([10 * count]) / seconds([count] * 10) for _ in range(5))


def bytes_held(workload, count):
    """The bounded history is left out: it does not grow."""
    gc.collect()
    tracemalloc.start()
    driver = workload(count)
    driver.ledger.state.forget_history()
    nbytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return nbytes


def main():
    gc.set_threshold(50_000, 10, 10)  # as in the service
    result = {}
    for workload, count in ((rows, 4000), (partitions, 500), (tasks, 20), (waiters, 500)):
        small_bytes, large_bytes = bytes_held(workload, count), bytes_held(workload, 10 * count)
        result[workload.__name__] = {
            "from": count,
            "time": time_ratio(workload, count),
            "memory": large_bytes / small_bytes,
        }
        if workload is rows:
            result["ledger"] = {"bytes_per_row": large_bytes / (10 * count)}
    for batch in (1, 8, 50):
        began = now()
        driver = pipeline(10_000, batch)
        took = now() - began
        result["ledger"] |= {f"commands_per_s_{batch}": driver.commands / took, f"rows_per_s_{batch}": 10_000 / took}
    print(json.dumps({name: {key: float(f"{v:.4g}") for key, v in each.items()} for name, each in result.items()}))


if __name__ == "__main__":
    main()
