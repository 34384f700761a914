"""A single-controller trainer, in verl's style: python examples/transfer_queue_trainer.py

The driver passes only keys and tags between its workers, which read and write the values themselves. Training and
validation rows share one service, in two partitions. The model is one weight, which learns to triple its input.
"""

import ray
import torch
import transfer_queue as tq
from tensordict import TensorDict

STEPS, VALIDATE_EVERY, ROWS, WORKERS = 6, 3, 8, 2


@ray.remote(num_cpus=0)
class Worker:
    def generate(self, batch, weight):
        prompts = tq.kv_batch_get_by_meta(batch, "prompt")["prompt"]
        fields = TensorDict({"response": prompts * weight}, batch_size=[batch.size])
        return tq.kv_batch_put(batch.keys, batch.partition_id, fields, tags=[{"status": "generated"}] * batch.size)

    def score(self, batch):
        data = tq.kv_batch_get_by_meta(batch, ["prompt", "response"])
        errors = data["response"] - 3 * data["prompt"]
        tags = [{"status": "scored", "error": abs(error)} for error in errors.tolist()]
        return tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict({"error": errors}, [batch.size]), tags)

    def gradient(self, batch):
        data = tq.kv_batch_get_by_meta(batch, ["prompt", "error"])
        return (data["prompt"] * data["error"]).mean().item()


def scatter(workers, method, batch, *arguments):
    pieces = batch.chunk(len(workers))
    return ray.get([getattr(worker, method).remote(piece, *arguments) for worker, piece in zip(workers, pieces)])


def roll_out(workers, partition, step, weight):
    keys = [f"{step}_{row}" for row in range(ROWS)]
    prompts = TensorDict({"prompt": torch.rand(ROWS) + 0.5}, batch_size=[ROWS])
    batch = tq.kv_batch_put(keys, partition, prompts, tags=[{"step": step}] * ROWS)
    batch = tq.KVBatchMeta.concat(scatter(workers, "generate", batch, weight))
    return tq.KVBatchMeta.concat(scatter(workers, "score", batch))


def main():
    torch.manual_seed(0)
    ray.init()
    tq.init({"backend": {"SimpleStorage": {"total_storage_size": 2 * ROWS}}})
    workers, weight = [Worker.remote() for _ in range(WORKERS)], 0.0
    for step in range(1, STEPS + 1):
        batch = roll_out(workers, "train", step, weight)
        weight -= 0.5 * sum(scatter(workers, "gradient", batch)) / WORKERS
        if step % VALIDATE_EVERY == 0:
            held_out = roll_out(workers, "val", step, weight)
            errors = [tag["error"] for tag in tq.kv_list("val")["val"].values()]
            print(f"step {step}: validation error {sum(errors) / len(errors):.3f}")
            tq.kv_clear(held_out.keys, "val")
        tq.kv_clear(batch.keys, "train")
    print("rows left:", tq.kv_list())
    tq.close()


if __name__ == "__main__":
    main()
