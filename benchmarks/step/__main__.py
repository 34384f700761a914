"""Runs a training step on TransferQueue and on Headrace, back to back, and prints the ratios.

python -m benchmarks.step --peer PYTHON_WITH_TRANSFERQUEUE [SHAPE ...]
"""

import argparse
import json
import os
import subprocess
import sys

from benchmarks.step.shapes import SHAPES

FIGURES = {"puts": "puts", "trainer": "trainer's side", "first": "first step", "step": "whole step"}


def run(python, system, shape, **variables):
    command = [python, "-m", "benchmarks.step.measure", system, shape]
    return json.loads(subprocess.check_output(command, env={**os.environ, **variables}).splitlines()[-1])


def print_rows(peer, shape):
    theirs = run(peer, "original", shape)
    ours = [run(sys.executable, system, shape) for system in ("dropin", "native")]
    ours.append(run(sys.executable, "dropin", shape, HEADRACE_TRANSPORT="tcp"))
    for figure, label in FIGURES.items():
        cells = " | ".join(f"{each[figure] * 1e3:,.0f} ({theirs[figure] / each[figure]:.1f}x)" for each in ours)
        print(f"| {shape}, {label} | {theirs[figure] * 1e3:,.0f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, help="a Python interpreter that has TransferQueue")
    parser.add_argument("shapes", nargs="*", help=f"some of: {', '.join(SHAPES)}")
    args = parser.parse_args()
    if unknown := set(args.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(unknown)}")
    print("| Milliseconds | TransferQueue | Drop-in | Native | Drop-in, TCP only |\n|---|---|---|---|---|")
    for shape in args.shapes or SHAPES:
        print_rows(args.peer, shape)


if __name__ == "__main__":
    main()
