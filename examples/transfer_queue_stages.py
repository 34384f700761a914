"""A worker for each stage, in Relax's style: python examples/transfer_queue_stages.py

Each stage streams the rows that have its inputs, and writes its outputs back. A step is a partition. The rollout runs
up to two steps ahead of training, and the driver touches no data. Small sums stand in for the models.
"""

import time

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

STEPS, STEPS_IN_FLIGHT = 4, 2
PROMPTS, GROUP_SIZE, TRAIN_RANKS = 4, 2, 2
ROWS = PROMPTS * GROUP_SIZE


def worker_config():
    """Attaches this process, and fetches the config that the driver's `init` merged."""
    tq.init()
    controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")  # older Rays need it held
    return ray.get(controller.get_config.remote())


def stream(config, task, fields, batch_size, dp_rank=0):
    """Yields each step's number, with a loader that ends when the task has consumed that step."""
    dataset = tq.StreamingDataset(
        config, batch_size, GROUP_SIZE, fields, "train_0", task, dp_rank, should_check_consumption_status=True
    )
    loader = tq.StreamingDataLoader(dataset)
    for step in range(STEPS):
        loader.step(f"train_{step}")
        yield step, loader


@ray.remote(num_cpus=0)
def rollout():
    tq.init()
    client = tq.get_client()
    for step in range(STEPS):
        while f"train_{step - STEPS_IN_FLIGHT}" in client.get_partition_list():  # the bound on staleness
            time.sleep(0.05)
        for prompt in range(PROMPTS):
            time.sleep(0.1)  # generation is the slow stage, so the others catch up with it
            responses = [torch.full([1 + prompt + sample], step + 1) for sample in range(GROUP_SIZE)]
            tokens = torch.nested.as_nested_tensor(responses, layout=torch.jagged)
            client.put(
                TensorDict({"tokens": tokens}, batch_size=[GROUP_SIZE]),
                partition_id=f"train_{step}",
                custom_meta=[{"total_lengths": len(response)} for response in responses],
                is_last=prompt == PROMPTS - 1,
            )


@ray.remote(num_cpus=0)
def reward():
    for _, loader in stream(worker_config(), "reward", ["tokens"], GROUP_SIZE):
        for batch, meta in loader:
            scores = torch.stack([response.sum() for response in batch["tokens"].unbind()]).float()
            outputs = {"reward": scores, "advantage": scores - scores.mean()}  # a micro-batch is one prompt's group
            tq.get_client().put(TensorDict(outputs, batch_size=[len(meta)]), metadata=meta)


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, dp_rank):
        self.steps = stream(worker_config(), "train", ["tokens", "reward", "advantage"], ROWS // TRAIN_RANKS, dp_rank)

    def train(self):
        _, loader = next(self.steps)
        return [score for batch, _ in loader for score in batch["reward"].tolist()]


def main():
    # Reserves a step's rows. Otherwise a stage that has caught up with the rollout would take its step for finished.
    ray.init(runtime_env={"env_vars": {"TQ_PRE_ALLOC_SAMPLE_NUM": str(ROWS)}})
    controller = {"sampler": tq.GRPOGroupNSampler(n_samples_per_prompt=GROUP_SIZE), "polling_mode": True}
    tq.init(OmegaConf.create({"controller": controller}, flags={"allow_objects": True}))
    stages = [rollout.remote(), reward.remote()]
    trainers = [Trainer.remote(dp_rank) for dp_rank in range(TRAIN_RANKS)]
    for step in range(STEPS):
        rewards = [score for share in ray.get([trainer.train.remote() for trainer in trainers]) for score in share]
        print(f"step {step}: {len(rewards)} rows, mean reward {sum(rewards) / len(rewards):g}")
        tq.get_client().clear_partition(f"train_{step}")
    ray.get(stages)
    print("partitions left:", tq.get_client().get_partition_list())
    tq.close()


if __name__ == "__main__":
    main()
