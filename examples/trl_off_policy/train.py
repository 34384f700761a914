"""TRL's GRPOTrainer, unedited, trains on responses that another process writes one step ahead.

    make demo-trl

That builds .envs/trl and runs `python -m examples.trl_off_policy.train` in it. It needs only a CPU.

While the trainer learns from batch 5, generate.py already writes batch 6, with the weights from before that update.
The partition's gate stops it from getting further ahead. The prompts and responses go through the partition
"samples", and the weights through the partition "weights".

TRL applies importance weights only to responses from vLLM. Here it uses the generator's log probabilities to mask
responses that have drifted too far from the policy (`off_policy_mask_threshold`).
"""

import argparse
import os
import subprocess
import sys
import tempfile
from statistics import mean

os.environ["HF_HUB_OFFLINE"] = "1"  # the model is local, and this also stops TRL's telemetry

from datasets import Dataset
from torch.nn.utils import parameters_to_vector
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import headrace
from examples import sevens

PROMPTS_PER_STEP, GROUP_SIZE = 8, 4
BATCH_SIZE = PROMPTS_PER_STEP * GROUP_SIZE
WAIT_SECONDS = 300  # so that the trainer does not wait for ever for a generator that has died


class Feed(TrainerCallback):
    """Gives the trainer its responses, and gives the generator new weights after each step."""

    def __init__(self, samples, weights):
        self.samples, self.weights = samples, weights
        self.batch = None

    def rollout(self, prompts, trainer):
        fields = ["prompt", "prompt_ids", "completion_ids", "logprobs"]
        self.batch = self.samples.take("update", fields, BATCH_SIZE, max_staleness=1, numpy=True, timeout=WAIT_SECONDS)
        # TRL pairs responses with its own prompts by position. One generator keeps them in the dataset's order.
        assert self.batch["prompt"] == prompts
        return {field: [row.tolist() for row in self.batch[field]] for field in fields[1:]}

    def on_step_end(self, args, state, control, model, **_):
        self.batch.commit()
        # The weights go first, because `advance` opens the gate and the generator then reads them.
        values = parameters_to_vector(model.parameters()).detach()
        self.weights.update(["latest"], {"values": [values], "version": [state.global_step]})
        self.samples.advance(to=state.global_step)

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(f"step {state.global_step:2}: reward {logs['reward']:.2f}, staleness {max(self.batch.staleness)}")


def reward(completions, **_):
    return [sevens.compute_score(completion[0]["content"]) for completion in completions]


def make_trainer(folder, prompts, feed):
    settings = GRPOConfig(
        output_dir=folder,
        max_steps=len(prompts) // PROMPTS_PER_STEP,
        per_device_train_batch_size=BATCH_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=sevens.RESPONSE_LENGTH,
        shuffle_dataset=False,
        off_policy_mask_threshold=0.5,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(
        folder, reward_funcs=reward, args=settings, train_dataset=dataset, rollout_func=feed.rollout, callbacks=[feed]
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    prompts = sevens.prompts(parser.parse_args().steps * PROMPTS_PER_STEP)

    with tempfile.TemporaryDirectory() as folder, headrace.connect() as client:
        sevens.write_model(folder)
        weights = client.partition("weights")
        weights.put({"version": [0]}, keys=["latest"])  # version 0 is the model in the folder
        gate = headrace.Gate(groups_per_version=PROMPTS_PER_STEP, max_staleness=1)
        samples = client.partition("samples", group_size=GROUP_SIZE, tasks=["generate", "update"], gate=gate)
        samples.put({"prompt": prompts}, repeat=GROUP_SIZE)
        samples.seal()  # the generator's stream ends after the last prompt

        command = [sys.executable, "-m", "examples.trl_off_policy.generate", client.address, folder, str(BATCH_SIZE)]
        generator = subprocess.Popen(command)
        try:
            trainer = make_trainer(folder, prompts, Feed(samples, weights))
            trainer.train()
            generator.wait(WAIT_SECONDS)
        finally:
            generator.kill()
        status = samples.status()

    rewards = [logs["reward"] for logs in trainer.state.log_history if "reward" in logs]
    leased = sum(task.leased for task in status.tasks.values())
    print(f"The reward went from {mean(rewards[:3]):.2f} to {mean(rewards[-3:]):.2f}.")
    print(f"Rows: {status.tasks['update'].finished} trained on, {status.rows} left, {leased} leased.")
    print(f"The generator exited with status {generator.returncode}.")
    return generator.returncode


if __name__ == "__main__":
    sys.exit(main())
