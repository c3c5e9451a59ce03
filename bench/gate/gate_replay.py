"""Both gates, fed again and again with the noise that they recorded on identical code."""

import random
from collections import Counter
from statistics import median

from ddp_bench.regression.paired_test import alternate
from ddp_bench.schema.comparison import Pair

BLOCK = 6  # consecutive pairs are kept together, and with them the noise's memory
PAIRS = 40  # what the default budget allows
REPLAYS = 2000


def replay(records):
    """Verdicts by tool. `records`: real comparisons of identical code, in the order run."""
    series = [[Pair(**pair) for pair in record["pairs"]] for record in records]
    verdicts = {"ddp_bench": Counter(_ours(series, seed) for seed in range(REPLAYS))}
    runs = [run for record in records for run in record.get("peer", {}).get("rounds_s", ())]
    if len(runs) > 2:
        verdicts["peer"] = Counter(_peer(runs, seed) for seed in range(REPLAYS))
    return {"recorded_pairs": sum(map(len, series)), **verdicts}


def _ours(series, seed):
    rng = random.Random(seed)
    readings = []
    while len(readings) <= PAIRS:
        pairs = rng.choice(series)
        start = rng.randrange(max(len(pairs) - BLOCK, 0) + 1)
        way = rng.choice((1, -1))  # the code is identical, so either side may be the base
        readings += [(pair.base, pair.new)[::way] for pair in pairs[start : start + BLOCK]]
    base, new = (list(side) for side in zip(*readings, strict=True))
    return alternate(
        "replay",
        base.pop,
        new.pop,
        margin=0.05,
        deadline=PAIRS,
        clock=lambda: len(readings) - len(base),
        rng=rng,
    ).verdict


def _peer(runs, seed):
    """Two stretches of its rounds, one after the other, each as long as one of its runs."""
    rounds = [seconds for run in runs for seconds in run]
    length = len(rounds) // len(runs)
    start = random.Random(seed).randrange(len(rounds) - 2 * length + 1)
    base, new = (median(rounds[at : at + length]) for at in (start, start + length))
    return "regressed" if new > 1.05 * base else "passed"
