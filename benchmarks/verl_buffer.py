"""From the last group finishing to `sample` returning: verl's replay buffer and Headrace's, both on the drop-in.

Run it with an interpreter that has verl, such as the one that `make demo-verl` builds:

    .envs/verl/bin/headrace run .envs/verl/bin/python benchmarks/verl_buffer.py
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import transfer_queue as tq
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

from headrace.compat.verl import ReplayBuffer

SESSIONS, BATCH_GROUPS, POLL_SECONDS = 9, 64, 2.0
ARGUMENTS = ("separate_async", {}, 8, "drop", {})


def add_running(uids):
    tq.kv_batch_put(uids, "train", tags=[{"is_prompt": True, "status": "running", "global_steps": 1}] * len(uids))
    keys = [f"{uid}_{session}_0" for uid in uids for session in range(SESSIONS)]
    tq.kv_batch_put(keys, "train", tags=[{"status": "success", "seq_len": 1000, "global_steps": 1}] * len(keys))
    return keys


def finish(uids):
    tq.kv_batch_put(uids, "train", tags=[{"status": "finished"}] * len(uids))


def measure(buffer, trials):
    """The last group finishes at moments spread evenly over one of verl's polling intervals."""
    delays, cpu, phases = [], 0.0, [(trial + random.random()) / trials for trial in range(trials)]

    def sample():
        began = time.thread_time()
        batch, _ = buffer.sample(1, "train", BATCH_GROUPS)
        return batch, time.perf_counter(), time.thread_time() - began

    buffer.get_sampleable_count(1, "train")  # Headrace's lists the partition once, on first use
    with ThreadPoolExecutor(1) as trainer:
        for trial, phase in enumerate(phases):
            uids = [f"trial{trial}group{group}" for group in range(BATCH_GROUPS)]
            keys = add_running(uids)
            finish(uids[:-1])
            waiting = trainer.submit(sample)
            time.sleep(0.5 + phase * POLL_SECONDS)
            finished = time.perf_counter()
            finish(uids[-1:])
            batch, returned, seconds = waiting.result()
            if batch.keys != keys:
                raise SystemExit("verification failed: the batch has other keys")
            tq.kv_clear(keys, "train")
            delays.append(1000 * (returned - finished))
            cpu += seconds
    return {"median_ms": median(delays), "worst_ms": max(delays), "trainer_cpu_ms": 1000 * cpu / trials}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, default=50_000)
    parser.add_argument("--trials", type=int, default=9)
    args = parser.parse_args()
    random.seed(0)
    tq.init()
    add_running([f"slow{group}" for group in range(args.keys // (SESSIONS + 1) - BATCH_GROUPS)])
    buffers = {
        "verl": ReplayBufferAsync(*ARGUMENTS),
        "verl_without_pause": ReplayBufferAsync(*ARGUMENTS, poll_interval=0),
        "headrace": ReplayBuffer(*ARGUMENTS),
    }
    results = {name: measure(buffer, args.trials) for name, buffer in buffers.items()}
    tq.close()
    for result in results.values():
        result["times_headrace"] = result["median_ms"] / results["headrace"]["median_ms"]
    print(json.dumps({name: {k: round(v, 1) for k, v in result.items()} for name, result in results.items()}))


if __name__ == "__main__":
    main()
