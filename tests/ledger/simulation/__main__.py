"""python -m tests.ledger.simulation --steps 1000000"""

import argparse
from collections import Counter

from tests.ledger.simulation.world import EPISODE_STEPS, simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0, help="of the first episode")
args, happened = parser.parse_args(), Counter()
for seed in range(args.seed, args.seed + -(-args.steps // EPISODE_STEPS)):
    try:
        happened += simulate(seed).happened
    except Exception:
        print(f"failed; replay with --seed {seed} --steps 1")
        raise
print(f"{args.steps} steps kept every promise: {dict(happened.most_common())}")
