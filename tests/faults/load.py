"""Load runs that print the service's memory and descriptors as they go.

python -m tests.faults.load clients --size 1000     clients connected at once, each with a lease
python -m tests.faults.load rows --size 1000000     rows streamed through two stages
python -m tests.faults.load spill --size 256        MiB of budget, with ten times that held through spill_dir
"""

import argparse
import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import headrace
from headrace.settings import KIB, MIB
from tests.faults.support import (
    allow_many_descriptors,
    checked,
    connected,
    descriptors,
    memory_in_use,
    resident_mib,
    rows,
)
from tests.support import eventually


def report(service, when):
    print(f"{when:>28}: {resident_mib(service.pid):7.1f} MiB, {descriptors(service.pid):4} descriptors", flush=True)


def clients(count):
    async def crowd(service, train):
        everyone = [await headrace.connect_async(service.address) for _ in range(count)]
        handles = [await client.partition("train") for client in everyone]
        takes = asyncio.gather(*(handle.take("update", ["n", "x"], 1, numpy=True) for handle in handles))
        await asyncio.to_thread(eventually, lambda: train.status().tasks["update"].waiters == count, 120)
        report(service, f"{count} clients waiting")
        await asyncio.to_thread(train.put, rows(range(count)))
        batches = await takes
        assert sorted(number for batch in batches for number in checked(batch)) == list(range(count))
        report(service, f"{count} clients with leases")
        await asyncio.gather(*(batch.commit() for batch in batches))
        for client in everyone:
            await client.close()

    allow_many_descriptors()
    service = headrace.serve()
    with connected(service) as client:
        train = client.partition("train", tasks=["update"])
        before = descriptors(service.pid)
        report(service, "at the start")
        asyncio.run(crowd(service, train))
        eventually(lambda: descriptors(service.pid) <= before + 1)  # our own client may have needed another
        report(service, "after they left")
        assert (train.count(), client.status().clients) == (0, 1)


def stream(count):
    def produce():
        for first in range(0, count, 250):
            numbers = range(first, min(first + 250, count))
            train.put(rows(numbers, 256), keys=[f"row {n}" for n in numbers], tags=[{"step": first}] * len(numbers))
        train.seal()

    def score():
        for batch in train.stream("reward", ["n"], 200, numpy=True):
            batch.commit({"reward": batch["n"] / 2})

    service, seen, tenth = headrace.serve(capacity_bytes=MIB), np.zeros(count, int), 0
    with ThreadPoolExecutor() as pool, connected(service) as client:
        train = client.partition("train", group_size=5, tasks=["reward", "update"])
        others, total = [pool.submit(produce), pool.submit(score)], 0
        for batch in train.stream("update", ["n", "x", "reward"], 100, whole_groups=True, numpy=True, timeout=60):
            assert np.array_equal(batch["reward"], batch["n"] / 2)
            np.add.at(seen, checked(batch), 1)
            if (total := total + len(batch)) * 10 // count > tenth:
                tenth = total * 10 // count
                report(service, f"{total} rows")
        assert [other.result() for other in others] == [None, None]
        assert ((seen == 1).all(), train.count(), memory_in_use(client)) == (True, 0, 0)


def spill(budget_mib):
    """Nothing is consumed until all is in."""
    cell, per_put = 64 * KIB, min(2 * budget_mib, 64)
    per_budget = budget_mib * MIB // cell
    with tempfile.TemporaryDirectory() as folder:
        service = headrace.serve(capacity_bytes=budget_mib * MIB, spill_dir=folder)
        with connected(service) as client:
            train, seen = client.partition("train", tasks=["update"]), []
            report(service, "at the start")
            for turn in range(10):
                numbers = range(turn * per_budget, (turn + 1) * per_budget)
                for first in range(0, per_budget, per_put):
                    train.put(rows(numbers[first : first + per_put], cell), timeout=60)
                report(service, f"{(turn + 1) * budget_mib} MiB put")
            assert client.status().stores[0].spilled_bytes > 8 * budget_mib * MIB
            train.seal()
            for batch in train.stream("update", ["n", "x"], per_put, numpy=True):
                seen += checked(batch)
                if len(seen) % (2 * per_budget) < len(batch):
                    report(service, f"{len(seen) * cell // MIB} MiB read")
            assert (seen, client.status().stores[0].spilled_bytes) == (list(range(10 * per_budget)), 0)


RUNS = {"clients": (clients, 1000), "rows": (stream, 1_000_000), "spill": (spill, 256)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    run, size = RUNS[options.run]
    run(options.size or size)
    print("every row arrived once, with the right bytes")


if __name__ == "__main__":
    main()
