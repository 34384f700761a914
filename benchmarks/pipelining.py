"""Step time under four ways to schedule, with SIMULATED work and a real service.

Generation, reward and training are sleeps, and response lengths are log-normal. Every schedule has the same generation
slots, reward worker and trainer, and trains every response to its end, so none gains by leaving out the long ones.
Partial rollout gains by not waiting for a long response, and pays in the age of its first tokens. Staleness is in
versions: the mean over the tokens trained, and the most for any token.
"""

import argparse
import asyncio
import json
from dataclasses import dataclass
from time import perf_counter as now

import numpy as np

import headrace

GROUPS, GROUP_SIZE = 8, 4  # of one step
SLOTS = GROUPS * GROUP_SIZE  # responses generated at once
MEDIAN_TOKENS, SIGMA, MAX_TOKENS = 400, 1.0, 4096
TOKEN_S, REWARD_ROW_S, TRAIN_ROW_S = 150e-6, 2e-3, 4e-3


@dataclass(frozen=True)
class Schedule:
    groups_at_once: int = 1  # for reward and training
    ahead: int = 0  # versions by which generation may lead
    piece_tokens: int | None = None  # after so many, a response goes back to the service and on with newer weights


SCHEDULES = {
    "stage by stage": Schedule(groups_at_once=GROUPS),
    "streaming": Schedule(),
    "one step off-policy": Schedule(ahead=1),
    "partial rollout": Schedule(ahead=1, piece_tokens=512),
}


async def generate(partition, schedule):
    async for batch in partition.stream("rollout", ["length"], 1, partial=["response"], numpy=True):
        left = int(batch["length"][0]) - len(batch["response"][0])
        count = min(left, schedule.piece_tokens or left)
        await asyncio.sleep(count * TOKEN_S)
        await batch.extend({"response": [np.zeros(count, np.int32)]}, done=count == left)


async def reward(partition, schedule):
    async for batch in partition.stream("reward", ["response"], groups=schedule.groups_at_once, numpy=True):
        await asyncio.sleep(len(batch) * REWARD_ROW_S)
        await batch.commit({"reward": np.zeros(len(batch))})


async def train(partition, schedule):
    """Returns the staleness of every token trained."""
    # Whole responses are waited for to keep the bound. Partial ones carry over, which is the point of them.
    bound = (
        {"max_staleness": schedule.ahead, "on_stale": "wait"} if schedule.ahead and not schedule.piece_tokens else {}
    )
    staleness, rows = [], 0
    fields = ["response", "reward"]
    async for batch in partition.stream("update", fields, groups=schedule.groups_at_once, numpy=True, **bound):
        staleness += [batch.version - versions for versions in await batch.token_versions("response")]
        await asyncio.sleep(len(batch) * TRAIN_ROW_S)
        await batch.commit()
        rows += len(batch)
        if rows % SLOTS == 0:
            await partition.advance()
    return np.concatenate(staleness)


async def run(address, schedule, lengths):
    async with headrace.connect_async(address) as client:
        partition = await client.partition(
            "pipelining",
            group_size=GROUP_SIZE,
            tasks=["rollout", "reward", "update"],
            gate=headrace.Gate(GROUPS, max_staleness=schedule.ahead),
            quota=GROUPS if schedule.piece_tokens else None,
        )
        await partition.put({"length": lengths})
        await partition.seal()
        began = now()
        stages = [train, reward, *[generate] * SLOTS]
        staleness, *_ = await asyncio.gather(*(stage(partition, schedule) for stage in stages))
        seconds = now() - began
        await partition.clear()
    if len(staleness) != lengths.sum():
        raise SystemExit(f"verification failed: {len(staleness)} of {lengths.sum()} tokens were trained")
    return seconds, staleness


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    drawn = np.random.default_rng(args.seed).lognormal(np.log(MEDIAN_TOKENS), SIGMA, args.steps * SLOTS)
    lengths = drawn.astype(np.int64).clip(1, MAX_TOKENS)

    print(f"Simulated generation, reward and training times; {args.steps} steps of {GROUPS} x {GROUP_SIZE} responses")
    print(f"{'':<20}{'ms a step':>12}{'speed-up':>12}{'mean staleness':>16}{'most':>6}")
    results, baseline = {}, None
    with headrace.serve() as service:
        for name, schedule in SCHEDULES.items():
            seconds, staleness = asyncio.run(run(service.address, schedule, lengths))
            baseline = baseline or seconds
            step_ms, speedup, mean, most = (
                1e3 * seconds / args.steps,
                baseline / seconds,
                staleness.mean(),
                staleness.max(),
            )
            print(f"{name:<20}{step_ms:>12.0f}{speedup:>11.2f}x{mean:>16.2f}{most:>6}", flush=True)
            results[name] = {
                "step_ms": round(step_ms, 1),
                "speedup": round(speedup, 2),
                "mean_staleness": round(float(mean), 2),
                "max_staleness": int(most),
            }
    if args.json:
        print(json.dumps({"simulated": True, "steps": args.steps, "schedules": results}))


if __name__ == "__main__":
    main()
