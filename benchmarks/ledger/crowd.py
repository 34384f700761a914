"""What a small call costs beside many blocked callers of one kind, on the same partition."""

import asyncio
from collections.abc import Callable
from statistics import median
from time import perf_counter as now
from typing import NamedTuple

import numpy as np

from benchmarks.ledger.measure import cpu_seconds, one_core, print_head, print_row, require, serving
from benchmarks.ledger.wire import callers
from headrace import Gate, Ranks, Unavailable
from headrace.protocol import commands

PARTITION = "crowd"
TURNS = 7
MOST_TASKS = 1000  # a partition may have 1,024
PUT_BYTES = 4096


class Kind(NamedTuple):
    wait: Callable  # (caller, its number): the call that blocks. It returns the row that it alone got, if any
    free: Callable  # (client, partition): lets them all through
    prepare: Callable = lambda client, partition: None
    service: dict = {}
    settings: dict = {}
    group: str | None = None  # of the small puts. In a full service, only those that join a started group get in


def prompts(count):
    return {"prompt": [np.ones(8, np.int32)] * count}


def taking(terms):
    """A take of a field that the rows of the small calls lack, unless `terms` says otherwise."""

    async def wait(caller, number):
        given = {"task": "reward", "fields": ("response",), **terms(number)}
        return (await caller.call(commands.Take(partition=PARTITION, **given)))[0].rows

    return wait


def responses(count, **options):
    return lambda _, partition: partition.put({"response": np.arange(count)}, **options)


def gate(count):
    def use_up_credit(_, partition):
        partition.put(prompts(2 * count))
        partition.take("rollout", ["prompt"], count, numpy=True).commit()

    return Kind(
        taking(lambda _: {"task": "rollout", "fields": ("prompt",), "batch_size": 1}),
        lambda _, partition: partition.advance(),
        use_up_credit,
        settings={"gate": Gate(count), "generator": "rollout"},
    )


def full(ballast, **limit):
    return Kind(
        lambda caller, _: caller.put("prompt", [bytes(PUT_BYTES)]),
        lambda client, _: client.partition("ballast").clear(),
        lambda client, _: client.partition("ballast").put({"bytes": ballast}),
        service=limit,
        group="started",
    )


def full_store(count):
    nbytes = 2 * count * PUT_BYTES
    return full(np.zeros((1, nbytes), np.int8), capacity_bytes=nbytes + PUT_BYTES // 2)


def max_rows(count):
    return full(np.zeros(count, np.int8), max_rows=count + 1)


def same_terms(count):
    return Kind(taking(lambda _: {"batch_size": 1}), responses(count))


def own_filter(count):
    return Kind(
        taking(lambda number: {"fields": ("prompt",), "batch_size": 1, "where": {"worker": number}}),
        lambda _, partition: partition.put(prompts(count), tags=[{"worker": number} for number in range(count)]),
    )


def own_task(_):
    take = taking(lambda number: {"task": f"task {number}", "batch_size": 1})

    async def wait(caller, number):
        require(len(await take(caller, number)) == 1, "every task gets the one row")

    return Kind(wait, responses(1))


def named_rows(count):
    keys = [f"key {number}" for number in range(count)]
    return Kind(taking(lambda number: {"rows": [keys[number]]}), responses(count, keys=keys))


def wait_version(_):
    async def wait(caller, _):
        require((await caller.call(commands.Watch(partition=PARTITION, version=1)))[0].version == 1, "the version")

    return Kind(wait, lambda _, partition: partition.advance())


def ranks(count):
    return Kind(taking(lambda number: {"batch_size": count, "ranks": Ranks(number, count)}), responses(count))


KINDS = {
    kind.__name__: kind
    for kind in (gate, full_store, max_rows, same_terms, own_filter, own_task, named_rows, wait_version, ranks)
}


class SmallCalls:
    """The calls to time, on a service that is set up for one kind of crowd."""

    def __init__(self, service, client, kind):
        self.service, self.group, self.updates = service, kind.group, 0
        self.partition = client.partition(PARTITION, **kind.settings)
        self.row = self.partition.put(prompts(1), groups=self.group)
        kind.prepare(client, self.partition)

    def update(self):
        self.updates += 1
        self.partition.update(self.row, tags={"updates": self.updates})

    def cycle(self):
        rows = self.partition.put(
            {**prompts(1), "note": np.ones(1)}, tags={"worker": -1}, groups=self.group, timeout=30
        )
        batch = self.partition.take("small", ["note"], 1, numpy=True, timeout=30)
        require(batch.rows == rows and batch["note"].tolist() == [1], "the row that was put")
        batch.commit()
        self.partition.delete(rows)

    def cost(self, call, seconds):
        calls, began, deadline = 0, cpu_seconds(self.service), now() + seconds
        while not calls or now() < deadline:
            call(self)
            calls += 1
        return (cpu_seconds(self.service) - began) / calls


def compare(alone, crowded, call, seconds):
    """The two services take turns, so that both meet the same noise from the machine."""
    turns = [[each.cost(call, seconds / TURNS / 2) for each in (alone, crowded)] for _ in range(TURNS)]
    micros = [f"{1e6 * median(costs):,.0f}" for costs in zip(*turns)]
    return [*micros, f"{median(beside / without for without, beside in turns):.1f}x"]


async def count_blocked(observer):
    history, _ = await observer.call(commands.History(ids=False, ongoing=True))
    return sum(event.what in ("waiting", "blocking") for event in history.ongoing)


async def measure(kind, count, seconds):
    with (
        serving(**kind.service) as quiet,
        serving(**kind.service) as (service, client),
        callers(service, PARTITION, count + 1) as (observer, *crowd),
    ):
        alone, crowded = SmallCalls(*quiet, kind), SmallCalls(service, client, kind)
        waits = [asyncio.create_task(kind.wait(caller, number)) for number, caller in enumerate(crowd)]
        while await count_blocked(observer) < count:
            for early in filter(asyncio.Task.done, waits):
                require(False, f"a caller was not blocked, and got {early.result()}")
            await asyncio.sleep(0.1)

        cells = [compare(alone, crowded, call, seconds / 2) for call in (SmallCalls.update, SmallCalls.cycle)]
        require(crowded.partition.count({"updates": crowded.updates}) == 1, "the last update")
        require(await count_blocked(observer) == count, "the callers stay blocked")

        began = cpu_seconds(service)
        kind.free(client, crowded.partition)
        answers = [tuple(rows) for rows in await asyncio.gather(*waits) if rows is not None]
        require(len(set(answers)) == len(answers) and all(len(rows) == 1 for rows in answers), "a row for each caller")
        return [*cells[0], *cells[1], f"{1e6 * (cpu_seconds(service) - began) / count:,.0f}"]


@one_core()
def report(args):
    print_head(
        "A one-row call beside blocked callers, in µs",
        *("Kind", "Blocked", "Update, alone", "In the crowd", "Ratio"),
        *("Put, take, commit and delete, alone", "In the crowd", "Ratio", "To free one caller"),
    )
    for name in args.kinds:
        for count in sorted({min(count, MOST_TASKS) if name == "own_task" else count for count in args.blocked}):
            try:
                cells = asyncio.run(asyncio.wait_for(measure(KINDS[name](count), count, args.seconds), args.patience))
            except asyncio.TimeoutError:
                cells = [f"not done in {args.patience:g} s"]
            except Unavailable:
                cells = ["the service stopped answering"]
            print_row(name, f"{count:,}", *cells)
