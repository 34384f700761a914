"""A whole job: workers behind a gate, reward and log-prob stages, and a trainer of several ranks.

The calls are real, and the work between them is sleep. Cells are short, because in a cluster their bytes go to the
stores on other hosts.
"""

import asyncio
import gc
import math
import random
import time
from time import perf_counter as now

import numpy as np

from benchmarks.ledger.measure import bystander, cpu_seconds, print_head, print_row, require, serving
from benchmarks.ledger.wire import callers, tokens
from headrace import Gate, Ranks
from headrace.protocol import commands

ROWS_PER_SECOND = 1.25  # of one worker: 2,500 tokens a second, in responses of 2,000
SIGMA = 0.7  # of the logarithm of a generation's time
GROUP, RANKS = 8, 8
MINI_BATCH = 64  # groups, over all ranks
REWARD_SECONDS = 0.005  # for a row
LOG_PROB_ROWS, LOG_PROB_SECONDS = 64, 0.1
SYNC_SECONDS = 0.5  # to send new weights to the workers
WARM_UP_SECONDS = 8


class Job:
    def __init__(self, workers, worker_rows):
        self.workers, self.worker_rows = workers, worker_rows
        self.mini_batches = math.ceil(workers / 2 / MINI_BATCH)  # in a step, which then takes about 3 s
        self.put, self.trained = [], []
        self.started = self.generated = self.version = self.at_gate = self.most_at_gate = 0
        self.ending, self.generating, self.random = False, set(), random.Random(0)

    async def top_up(self, caller):
        """Until every worker could start another batch."""
        while not self.ending and len(self.put) - self.started < self.workers * self.worker_rows:
            self.put += await caller.put("prompt", tokens(range(MINI_BATCH)), repeat=GROUP)

    async def feed(self, caller):
        while not self.ending:
            await self.top_up(caller)
            await asyncio.sleep(0.02)
        await caller.call(commands.Seal(partition=caller.partition))

    async def roll_out(self, caller):
        mu = math.log(self.worker_rows / ROWS_PER_SECOND) - SIGMA**2 / 2
        # Start as if the job had long been running: partway through a generation, and more likely a long one.
        seconds = self.random.random() * self.random.lognormvariate(mu + SIGMA**2, SIGMA)
        while batch := await self.pass_gate(caller):
            self.started += len(batch.rows)
            await self.generate(seconds)
            await caller.commit(batch, "response")
            self.generated += len(batch.rows)
            seconds = self.random.lognormvariate(mu, SIGMA)

    async def pass_gate(self, caller):
        self.at_gate += 1
        self.most_at_gate = max(self.most_at_gate, self.at_gate)
        batch = await caller.take("rollout", "prompt", batch_size=self.worker_rows)
        self.at_gate -= 1
        return batch

    async def generate(self, seconds):
        """A sleep that `end` cuts short, so that the run need not wait for the longest response."""
        if not self.ending:
            self.generating.add(done := asyncio.Event())
            asyncio.get_running_loop().call_later(seconds, done.set)
            await done.wait()
            self.generating.remove(done)

    def end(self):
        self.ending = True
        for done in self.generating:
            done.set()

    async def stage(self, caller, task, reads, batch_size, seconds):
        while batch := await caller.take(task, reads, batch_size=batch_size):
            await asyncio.sleep(seconds)
            await caller.commit(batch, task)

    async def train(self, ranks):
        async def mini_batch(rank, caller):
            share = Ranks(rank, RANKS, balance="tokens")
            if batch := await caller.take("update", "log_probs", groups=MINI_BATCH, ranks=share):
                await caller.commit(batch)
                self.trained += batch.rows
            return batch

        while True:
            for _ in range(self.mini_batches):
                if not any(await asyncio.gather(*map(mini_batch, range(RANKS), ranks))):
                    return
            await asyncio.sleep(0 if self.ending else SYNC_SECONDS)
            self.version = (await ranks[0].call(commands.Advance(partition=ranks[0].partition)))[0].count

    def roles(self):
        """What each caller does, but for the ranks. The two stages could do twice what the workers offer."""
        rows = 2 * self.workers * ROWS_PER_SECOND
        seconds = REWARD_SECONDS * self.worker_rows

        def reward(caller):
            return self.stage(caller, "reward", "response", self.worker_rows, seconds)

        def log_probs(caller):
            return self.stage(caller, "log_probs", "reward", LOG_PROB_ROWS, LOG_PROB_SECONDS)

        return [
            self.feed,
            *[self.roll_out] * self.workers,
            *[reward] * math.ceil(rows * REWARD_SECONDS),
            *[log_probs] * math.ceil(rows * LOG_PROB_SECONDS / LOG_PROB_ROWS),
        ]


async def watch(job, service, seconds):
    def counters():
        return np.array([job.generated, len(job.trained), cpu_seconds(service), time.process_time()])

    with bystander(service, gap=0.01) as calls:
        await asyncio.sleep(WARM_UP_SECONDS)
        began, before, job.most_at_gate = now(), counters(), 0
        await asyncio.sleep(seconds)
        generated, trained, ledger, load = (counters() - before) / (now() - began)
    waits = [end - start for start, end in calls if end > began]
    return [
        *(f"{rate:,.0f}" for rate in (job.workers * ROWS_PER_SECOND, generated, trained)),
        *(job.version, f"{job.most_at_gate:,}", f"{ledger:.0%}", f"{load:.0%}"),
        *(f"{1e3 * wait:,.1f}" for wait in np.percentile(waits, [50, 99])),
    ]


async def measure(workers, args):
    job = Job(workers, args.worker_rows)
    roles, gate = job.roles(), Gate(job.mini_batches * MINI_BATCH, args.staleness)
    with serving() as (service, client), callers(service, "job", RANKS + len(roles)) as crowd:
        tasks = ["rollout", "reward", "log_probs", "update"]
        partition = client.partition("job", group_size=GROUP, tasks=tasks, gate=gate)
        await job.top_up(crowd[0])
        running = asyncio.gather(job.train(crowd[:RANKS]), *(role(each) for role, each in zip(roles, crowd[RANKS:])))
        gc.freeze()  # or this process would stop now and then to look through all its callers
        cells = await watch(job, service, args.job_seconds)
        job.end()
        gc.unfreeze()
        try:
            await asyncio.wait_for(running, args.patience)
        except asyncio.TimeoutError:
            require(len(set(job.trained)) == len(job.trained), "no row is trained twice")
            return [*cells, f"{len(job.trained):,} of {len(job.put):,}; not done in {args.patience:g} s"]
        require(sorted(job.trained) == job.put and partition.count() == 0, "every row is trained once, and freed")
        return [*cells, f"all {len(job.put):,}"]


def report(args):
    print_head(
        f"A job whose workers take batches of {args.worker_rows}, with max_staleness={args.staleness}",
        *("Workers", "Rows a second offered", "Generated", "Trained", "Versions", "Most workers waiting"),
        *("Ledger's core", "Load's core", "A small call's wait, p50 ms", "p99", "Rows trained once"),
    )
    for workers in args.workers:
        print_row(f"{workers:,}", *asyncio.run(measure(workers, args)))
