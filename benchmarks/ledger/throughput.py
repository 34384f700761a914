"""Rows through five stages. Each stage reads the field before its own, and writes a ragged one."""

import asyncio
from time import perf_counter as now

from benchmarks.ledger.measure import cpu_seconds, print_head, print_row, require, serving
from benchmarks.ledger.wire import callers, tokens
from headrace.protocol import commands

STAGES = ["response", "reward", "ref_log_probs", "log_probs", "advantage"]
CALLERS = 16  # enough to keep the service busy, as it would be near its limit


async def run(crowd, batch_size, seconds):
    """Returns how many rows went through."""
    put, finished, deadline = [], {stage: [] for stage in STAGES}, now() + seconds
    prompts = tokens(range(batch_size))

    async def work(caller):
        while not put or now() < deadline:
            put.extend(await caller.put("prompt", prompts))
            for field, stage in zip(["prompt", *STAGES], STAGES):
                batch = await caller.take(stage, field, batch_size=batch_size)
                await caller.commit(batch, stage)
                finished[stage] += batch.rows

    await asyncio.gather(*map(work, crowd))
    require(all(sorted(rows) == sorted(put) for rows in finished.values()), "each stage finishes each row once")
    return len(put)


async def measure(batch_size, seconds):
    with serving() as (service, client), callers(service, "stages", CALLERS) as crowd:
        partition = client.partition("stages", tasks=STAGES)
        await run(crowd, batch_size, seconds / 4)  # a warm-up
        began = cpu_seconds(service)
        rows = await run(crowd, batch_size, seconds)
        rate = rows / (cpu_seconds(service) - began)
        require(partition.count() == 0, "finished rows are freed")
        return rate


async def measure_floor(seconds):
    """Calls a second that give the ledger nothing to do, so that all the time goes to sockets and messages."""

    async def work(caller):
        calls = 0
        while now() < deadline:
            require((await caller.call(commands.Count(partition="empty")))[0].count == 0, "an empty count")
            calls += 1
        return calls

    with serving() as (service, _), callers(service, "empty", CALLERS) as crowd:
        began, deadline = cpu_seconds(service), now() + seconds
        return sum(await asyncio.gather(*map(work, crowd))) / (cpu_seconds(service) - began)


def report(args):
    print_head("Five stages, for each second of CPU time", "Rows in a batch", "Calls", "Rows")
    for batch_size in args.batches:
        rate = asyncio.run(measure(batch_size, args.seconds))
        print_row(batch_size, f"{rate / batch_size * (1 + 2 * len(STAGES)):,.0f}", f"{rate:,.0f}")
    print_row("None: a call that does nothing", f"{asyncio.run(measure_floor(args.seconds)):,.0f}", "")
