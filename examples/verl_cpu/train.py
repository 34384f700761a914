"""Trains unedited verl with GRPO on a CPU, through Headrace, and prints each step. See README.md."""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import pandas

import headrace
from examples import sevens
from examples.verl_cpu import private_ray

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
START_LINE = re.compile(r"Headrace \S+ serves TransferQueue.* at (\S+:\d+)")
REWARD = "critic/score/mean"
POLL_SECONDS = 0.5
COMPARED_STEPS = 3


class Failed(Exception):
    pass


class Progress:
    """What a run has done so far. The steps come from verl's metrics, and the rows from Headrace's own count."""

    def __init__(self, folder):
        self.log, self.metrics = folder / "verl.log", folder / "metrics.jsonl"
        self.metrics.write_text("")
        self.steps = []
        self.address = None
        self.rows = 0

    def update(self):
        if self.address is None and (line := START_LINE.search(self.log.read_text(errors="replace"))):
            self.address = line[1]
            print(line[0], flush=True)
        if self.address is not None:
            self._count_rows()
        *whole_lines, _ = self.metrics.read_text().split("\n")
        for line in whole_lines[len(self.steps) :]:
            self.steps.append(step := json.loads(line)["data"])
            if REWARD in step:  # a validation before the first step has none
                number, seconds = step["training/global_step"], step["timing_s/step"]
                print(f"step {number:2}: reward {step[REWARD]:.2f}, {seconds:.1f} s", flush=True)

    def _count_rows(self):
        # verl closes the service when it ends, so the count has to be read while it runs.
        with contextlib.suppress(headrace.Unavailable), headrace.connect(self.address, reconnect_timeout=0) as client:
            self.rows = max(self.rows, sum(each.rows_put for each in client.status().partitions.values()))


def write_prompts(path, count):
    row = {"data_source": "sevens", "reward_model": {"style": "rule", "ground_truth": "7"}}
    rows = [row | {"prompt": chat, "extra_info": {"index": index}} for index, chat in enumerate(sevens.prompts(count))]
    pandas.DataFrame(rows).to_parquet(path)


def train(folder, overrides, original):
    print(f"Starting verl, which takes about a minute. Its log is {folder / 'verl.log'}", flush=True)
    sevens.write_model(folder / "model")
    write_prompts(folder / "train.parquet", 256)
    write_prompts(folder / "val.parquet", 4)
    progress = Progress(folder)

    command = [sys.executable, "-m", "verl.trainer.main_ppo", f"--config-dir={HERE}", "--config-name=cpu_grpo"]
    if not original:
        command = [sys.executable, "-m", "headrace", "run", *command]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "VERL_USE_EXTERNAL_MODULES": "examples.verl_cpu.cpu_platform,examples.verl_cpu.cpu_rollout",
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",  # verl's FSDP engine is registered under this name, and works on any device
        "VERL_FILE_LOGGER_PATH": str(progress.metrics),
        "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than training
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or each of verl's processes would compile torch's source again
    }
    with (
        progress.log.open("w") as log,
        private_ray.running([*command, *overrides], variables, cwd=folder, stdout=log, stderr=log) as verl,
    ):
        while verl.poll() is None:
            time.sleep(POLL_SECONDS)
            progress.update()
    progress.update()
    if verl.returncode != 0:
        ending = "\n".join(progress.log.read_text(errors="replace").splitlines()[-60:])
        raise Failed(f"verl exited with status {verl.returncode}. Its log ends:\n{ending}")
    return progress


def check_rows(progress):
    if progress.rows == 0:
        raise Failed("No row went through Headrace.")
    print(f"Headrace counted {progress.rows} rows that verl put into it.")


def check_reward(progress, rise):
    rewards = [step[REWARD] for step in progress.steps if REWARD in step]
    if not rewards:
        raise Failed("verl trained for no step.")
    first, last = mean(rewards[:COMPARED_STEPS]), mean(rewards[-COMPARED_STEPS:])
    if last - first < rise:
        raise Failed(f"The reward did not rise by {rise}: it went from {first:.2f} to {last:.2f}.")
    print(f"The reward rose from {first:.2f} to {last:.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="NAME=VALUE", help="verl's own settings")
    parser.add_argument("--folder", type=Path, help="keep the log, metrics and checkpoints here")
    parser.add_argument("--expect-rise", type=float, metavar="RISE", help="fail unless the reward rises by this much")
    parser.add_argument("--original", action="store_true", help="use the original TransferQueue, not Headrace")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(prefix="verl") as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        progress = train(folder, arguments.overrides, arguments.original)
    if not arguments.original:
        check_rows(progress)
    elif progress.address is not None:
        raise Failed("This run was on Headrace. Do not start --original under `headrace run`.")
    if arguments.expect_rise is not None:
        check_reward(progress, arguments.expect_rise)


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
