"""The replay buffer as verl's asynchronous trainer uses it, with a scripted rollout. It runs without verl.

In verl itself, two settings choose it:

    trainer.v1.sampler.custom_sampler.path=pkg://headrace.compat.verl
    trainer.v1.sampler.custom_sampler.name=ReplayBuffer
"""

from concurrent.futures import ThreadPoolExecutor

import torch

from headrace.compat import transfer_queue as tq
from headrace.compat.verl import ReplayBuffer

STEP = 10
FRESH = iter([("d", (0, 1, 1)), ("e", (1, 0, 0))])


def submit(rollout, uid, step, rewards):
    tq.kv_put(uid, "train", tag={"is_prompt": True, "status": "pending", "global_steps": step})
    rollout.submit(generate, uid, rewards)


def generate(uid, rewards):
    for session, reward in enumerate(rewards):
        tq.kv_put(f"{uid}_{session}_0", "train", fields={"rm_scores": torch.tensor([0.0, reward])})
    tq.kv_put(uid, "train", tag={"status": "finished"})


def main():
    tq.init()
    with ThreadPoolExecutor(1) as rollout:

        def refill(count):
            for _ in range(count):
                uid, rewards = next(FRESH)
                submit(rollout, uid, STEP, rewards)

        buffer = ReplayBuffer("separate_async", {}, 3, "drop", {"filter_groups_metric": "reward"}, refill)
        submit(rollout, "a", 7, (1, 0, 1))  # spans four steps, so it is stale
        submit(rollout, "b", 8, (1, 0, 1))
        submit(rollout, "c", 9, (1, 1, 1))  # has nothing to teach
        batch, metrics = buffer.sample(STEP, "train", batch_size=3)
    print(*batch.keys)
    for name, value in metrics.items():
        print(name, value)
    tq.close()


if __name__ == "__main__":
    main()
