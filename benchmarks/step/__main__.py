"""Runs a training step on TransferQueue and on Headrace, back to back, and prints the ratios.

python -m benchmarks.step --peer PYTHON_WITH_TRANSFERQUEUE [SHAPE ...]
python -m benchmarks.step --history MIB [SHAPE ...]

The second form runs only the drop-in, with and without `history_bytes`. TMPDIR chooses the disk.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

from benchmarks.step.shapes import SHAPES

FIGURES = {"puts": "puts", "trainer": "trainer's side", "first": "first step", "step": "whole step"}


def run(python, system, shape, *options, **variables):
    command = [python, "-m", "benchmarks.step.measure", system, shape, *map(str, options)]
    return json.loads(subprocess.check_output(command, env={**os.environ, **variables}).splitlines()[-1])


def print_rows(peer, shape):
    theirs = run(peer, "original", shape)
    ours = [run(sys.executable, system, shape) for system in ("dropin", "native")]
    ours.append(run(sys.executable, "dropin", shape, HEADRACE_TRANSPORT="tcp"))
    for figure, label in FIGURES.items():
        cells = " | ".join(f"{each[figure] * 1e3:,.0f} ({theirs[figure] / each[figure]:.1f}x)" for each in ours)
        print(f"| {shape}, {label} | {theirs[figure] * 1e3:,.0f} | {cells} |", flush=True)


def print_history_rows(shape, mib, rounds):
    """The two take turns, so that a busy moment of the machine does not fall on one alone."""
    runs = [[run(sys.executable, "dropin", shape, "--history", size) for size in (0, mib)] for _ in range(rounds)]
    for figure, label in FIGURES.items():
        without, kept = (median(each[figure] for each in side) * 1e3 for side in zip(*runs))
        print(f"| {shape}, {label} | {without:,.0f} | {kept:,.0f} | {kept / without:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    against = parser.add_mutually_exclusive_group(required=True)
    against.add_argument("--peer", help="a Python interpreter that has TransferQueue")
    against.add_argument("--history", type=int, metavar="MIB", help="the size of the history")
    parser.add_argument("--rounds", type=int, default=3, help="with --history, the runs of each side")
    parser.add_argument("shapes", nargs="*", help=f"some of: {', '.join(SHAPES)}")
    args = parser.parse_args()
    if unknown := set(args.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(unknown)}")
    if args.peer is not None:
        print("| Milliseconds | TransferQueue | Drop-in | Native | Drop-in, TCP only |\n|---|---|---|---|---|")
        for shape in args.shapes or SHAPES:
            print_rows(args.peer, shape)
    elif min(args.history, args.rounds) < 1:
        parser.error("--history and --rounds are at least 1")
    else:
        print(f"| Milliseconds | No history | History of {args.history:,} MiB | Ratio |\n|---|---|---|---|")
        for shape in args.shapes or SHAPES:
            print_history_rows(shape, args.history, args.rounds)


if __name__ == "__main__":
    main()
