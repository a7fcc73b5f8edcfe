"""Runs more seeds than the test suite does: `make simulation ARGS="--seeds 500"`."""

import argparse
from collections import Counter

from tests.system.simulation.run import Violated, simulate

parser = argparse.ArgumentParser(prog="python -m tests.system.simulation", description=__doc__)
parser.add_argument("--seeds", type=int, default=100, help="how many to run")
parser.add_argument("--first", type=int, default=0, help="the first seed")
options = parser.parse_args()

tally, failed = Counter(), []
for seed in range(options.first, options.first + options.seeds):
    try:
        tally += simulate(seed).tally
    except Violated as violation:
        failed.append(seed)
        print(violation, flush=True)
print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
print(f"{len(failed)} of {options.seeds} seeds failed", *failed)
raise SystemExit(bool(failed))
