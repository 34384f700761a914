"""How long another client waits while the ledger does long work."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter as now

from benchmarks.ledger.measure import bystander, print_head, print_row, require, serving
from benchmarks.ledger.rows import GROUP, fill
from headrace import Order

BATCH = 64
HOST_TIMEOUT = 600  # so that a long pause is measured, and not taken for a dead service
TAKES = {
    "oldest": {},
    "`where`": {"where": {"source": "code", "level": {">": 500}}},
    "highest tag": {"order": Order("highest", "level")},
    "priority": {"order": Order("priority", "level")},
    "whole groups": {"whole_groups": True},
}


def take(partition, task, terms):
    batch = partition.take(task, ["prompt", "response"], BATCH, numpy=True, **terms)
    require(len(set(batch.rows)) == BATCH, f"the rows of a take by {task}")
    if "where" in terms:
        require(all(tags["source"] == "code" and tags["level"] > 500 for tags in batch.tags), "the filter")
    batch.commit()


def status(client, rows):
    require(client.status().partitions["rows"].rows == rows, "the rows in the status")


def save(client, folder):
    client.save(folder)
    require(any(folder.iterdir()), "the checkpoint's files")


def clear(partition):
    partition.clear()
    require(partition.count() == 0, "no rows after a clear")


def snapshot(client, state_dir):
    """No call asks for a snapshot. Rewriting a large tag grows the journal, and not the ledger, until one is due."""
    partition, before = client.partition("journal"), set(state_dir.glob("snapshot-*"))
    row, deadline = partition.put({"n": [0]}), now() + HOST_TIMEOUT
    while set(state_dir.glob("snapshot-*")) <= before:
        require(now() < deadline, "a snapshot is written")
        partition.update(row, tags={"text": f"{now():65536}"})


def report(args):
    def watch(name, work):
        with bystander(service) as calls:
            began = now()
            work()
            took = now() - began
            time.sleep(0.5 + args.rows / 1e6)  # the ledger may go on working after it has answered
        longest = max(end - start for start, end in calls)
        print_row(name, f"{1e3 * longest:,.1f}", f"{1e3 * took:,.0f}")

    print_head(f"Pauses at {args.rows:,} rows, in ms", "During", "Longest wait of another client", "The work itself")
    with TemporaryDirectory() as folder, serving(host_timeout=HOST_TIMEOUT) as (service, client):
        partition = client.partition("rows", group_size=GROUP)
        fill(partition, args.rows)
        watch("Nothing", lambda: None)
        for name, terms in TAKES.items():
            watch(f"A new kind of take: {name}", partial(take, partition, name, terms))
        watch("`status`", partial(status, client, partition.count()))
        watch("A save", partial(save, client, Path(folder, "checkpoint")))
        watch("A clear", partial(clear, partition))
    with TemporaryDirectory() as folder, serving(host_timeout=HOST_TIMEOUT, state_dir=folder) as (service, client):
        partition = client.partition("rows", group_size=GROUP)
        fill(partition, args.rows)
        snapshot(client, Path(folder))  # this one may have begun before the last rows came
        watch("A snapshot, and the writes that lead to it", partial(snapshot, client, Path(folder)))
        watch("A clear, with `state_dir`", partial(clear, partition))
