"""Two rollout workers feed a trainer through AReaL's push/pull stream."""

import threading
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import headrace
from headrace.compat.stream import PullerStreamDataset, Pusher

EXPERIMENT, TRIAL, PROMPTS = "math", "trial0", 12
DATASETS = {}


@dataclass
class SequenceSample:
    """Stands for AReaL's class."""

    ids: list[str]
    data: dict[str, torch.Tensor]


def register_dataset(name, factory):
    """Stands for AReaL's registry, from which a trainer makes the dataset that its configuration names."""
    DATASETS[name] = factory


def puller_stream(util, dataset_cfgs):
    # AReaL would load the prompt datasets here, only to learn how long an epoch is.
    size = sum(config.size for config in dataset_cfgs)
    return PullerStreamDataset(
        EXPERIMENT, TRIAL, size, decode=lambda sample: SequenceSample(**sample), client=util.client
    )


register_dataset("puller_stream", puller_stream)


def rollout_worker(address, prompts):
    with headrace.connect(address) as client, Pusher(EXPERIMENT, TRIAL, client=client) as pusher:
        for prompt in prompts:
            pusher.push([{"ids": [f"prompt{prompt}"], "data": {"packed_input_ids": torch.arange(prompt + 1)}}])


def main():
    with headrace.connect() as client:
        shares = [range(0, PROMPTS, 2), range(1, PROMPTS, 2)]
        workers = [threading.Thread(target=rollout_worker, args=(client.address, share)) for share in shares]
        for worker in workers:
            worker.start()

        with DATASETS["puller_stream"](SimpleNamespace(client=client), [SimpleNamespace(size=PROMPTS)]) as dataset:
            samples = dataset[0]  # whatever has arrived, perhaps nothing
            for worker in workers:
                worker.join()
            samples += dataset[0]
            tokens = sum(len(sample.data["packed_input_ids"]) for sample in samples)
            print(f"{len(samples)} of {len(dataset)} samples, {tokens} tokens")


if __name__ == "__main__":
    main()
