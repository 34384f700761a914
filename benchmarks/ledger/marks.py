"""What a mark and a rewind cost, beside a save."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter as now

from benchmarks.ledger.measure import print_head, print_row, require, serving
from benchmarks.ledger.rows import GROUP, fill

HOST_TIMEOUT = 600  # so that a long rewind is measured, and not taken for a dead service
STEPS, BATCH = 7, 512


def milliseconds(call, *args):
    began = now()
    call(*args)
    return 1e3 * (now() - began)


def train(partition):
    batch = partition.take("update", ["prompt", "response"], BATCH, numpy=True)
    batch.commit()
    return batch.rows


def stored_bytes(client):
    return sum(store.stored_bytes for store in client.status().stores)


def measure(client, count, folder):
    partition = client.partition("rows", group_size=GROUP, tasks=["update"])
    fill(partition, count, keys=True)
    save, before, marks, batches = milliseconds(client.save, folder / "checkpoint"), stored_bytes(client), [], []
    for step in range(STEPS):
        marks.append(milliseconds(client.mark, f"step{step}"))
        batches.append(train(partition))
    require(stored_bytes(client) == before, "the marks keep the trained rows, and copy none")
    rewinds = []
    for tasks in (["update"], None):
        rewinds.append(milliseconds(client.rewind, "step0", tasks))
        require([train(partition) for _ in batches] == batches, "the batches after a rewind")
    return max(marks), save, *rewinds


def report(args):
    print_head(
        "Marks, with `state_dir`, in ms", "Rows", f"Slowest of {STEPS} marks", "Save", "Rewind a task", "Rewind all"
    )
    for count in args.marked_rows:
        with (
            TemporaryDirectory() as folder,
            serving(host_timeout=HOST_TIMEOUT, state_dir=f"{folder}/state") as (_, client),
        ):
            print_row(f"{count:,}", *(f"{each:,.1f}" for each in measure(client, count, Path(folder))))
