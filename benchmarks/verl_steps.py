"""verl's own step time (`timing_s/step`) on the original TransferQueue, on Headrace, and with Headrace's replay buffer.

    make bench-verl [ARGS="--steps 20 NAME=VALUE ..."]

It runs examples/verl_cpu three times. The model is tiny, so this shows the cost of moving and waiting for samples,
not what a GPU job would gain. verl's own buffer looks for finished groups every 2 s, which is most of its "gen" time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

SAMPLER = "trainer.v1.sampler.custom_sampler"
SYSTEMS = {
    "TransferQueue": ["--original"],
    "Headrace": [],
    "Headrace and its buffer": [f"{SAMPLER}.path=pkg://headrace.compat.verl", f"{SAMPLER}.name=ReplayBuffer"],
}
WARM_UP_STEPS = 2


def measure(arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "examples.verl_cpu.train", f"--folder={folder}", *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
        steps = [json.loads(line)["data"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [step for step in steps if "timing_s/step" in step][WARM_UP_STEPS:]


def table_row(system, steps):
    whole, waiting = ([step[f"timing_s/{name}"] for step in steps] for name in ("step", "gen"))
    rest = [a - b for a, b in zip(whole, waiting)]
    spread = f"{min(whole):.2f} to {max(whole):.2f}"
    return f"| {system} | {median(whole):.2f} | {spread} | {median(waiting):.2f} | {median(rest):.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="NAME=VALUE", help="verl's own settings")
    parser.add_argument("--steps", type=int, default=8, help=f"measured steps, after {WARM_UP_STEPS} to warm up")
    options = parser.parse_intermixed_args()
    common = [f"trainer.total_training_steps={WARM_UP_STEPS + options.steps}", *options.overrides]
    rows = [table_row(system, measure([*arguments, *common])) for system, arguments in SYSTEMS.items()]
    print(f"\nSeconds, as medians of {options.steps} steps\n")
    print("| System | Step | Range | Waiting for responses | The rest |", "|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
