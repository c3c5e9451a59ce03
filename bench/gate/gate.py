"""Measures how well `compare` tells a slower or a changed pipeline from an identical one.

Each part takes under 30 minutes, and is stored as it ends:

    sharp      3% slower and identical pairs, with --margin 1% and a budget of 30 s
    defaults   9% slower and identical pairs, at the defaults
    commits    realistic edits: whether the changed line comes first, and the verdict on the data

The first two alternate between JPEG decoding and a pipeline that waits. In half of the comparisons
of every part, a competing process comes and goes.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import geometric_mean, median

from tabulate import tabulate

from bench.common import results
from bench.gate import commits
from ddp_bench import compare

PIPELINES = Path(__file__).resolve().parents[1] / "common/pipelines.py"
STORED = Path(__file__).parents[2] / "results/benchmarks/gate.json"
KEPT = {"verdict", "ratio", "interval", "seconds", "data", "data_note"}


def compared(number, base, new, **flags):
    busy = number // 2 % 2 == 1
    with (competitor if busy else nullcontext)(number):
        result = compare(base, new, **flags)
    if result.ratio is None:  # a crash must not count as a slowdown that was caught
        sys.exit(f"The comparison broke: {result.reason}")
    return result, result.model_dump(include=KEPT) | {"competitor": busy}


def planted(slower, count, **flags):
    """`count` slower pairs, and twice as many identical ones."""
    for change, pairs in ((slower, count), ("identical", 2 * count)):
        for number in range(pairs):
            kind = ("", "remote_")[number % 2]
            base, new = (f"{PIPELINES}:{kind}{name}" for name in ("identical", change))
            yield {"change": change, "waits": bool(kind)} | compared(number, base, new, **flags)[1]


def edited():
    with tempfile.TemporaryDirectory() as folder:
        for number, edit in enumerate(commits.EDITS):
            base, new, line = commits.write(Path(folder), edit)
            result, record = compared(number, base, new, budget=edit.budget_s)
            first = result.stages[0] if result.stages else None
            yield record | {
                "change": edit.name,
                "first place": first and f"{first.where} ({first.name})",
                "line is first": bool(first and first.where == line) if edit.costs else None,
                "data is right": result.data == edit.data and edit.says in result.data_note,
            }


PARTS = {
    "sharp": lambda count: planted("slower_3", count, margin="1%", budget=30),
    "defaults": lambda count: planted("slower_9", count),
    "commits": lambda count: edited(),
}


@contextmanager
def competitor(seed):
    process = multiprocessing.get_context("fork").Process(target=come_and_go, args=(seed,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def come_and_go(seed):
    """Burns one core for 1 to 8 s, rests for 1 to 8 s, and so on."""
    rng, parent = random.Random(seed), os.getppid()
    while os.getppid() == parent:
        time.sleep(rng.uniform(1, 8))
        until = time.monotonic() + rng.uniform(1, 8)
        while time.monotonic() < until:
            pass


def summary(records):
    for change in dict.fromkeys(record["change"] for record in records):
        own = [record for record in records if record["change"] == change]
        verdicts = Counter(record["verdict"] for record in own)
        yield {
            "change": change,
            "comparisons": len(own),
            "measured ratio": geometric_mean(record["ratio"] for record in own),
            **{name: verdicts[name] for name in ("regressed", "inconclusive", "equivalent")},
            "median s": median(record["seconds"] for record in own),
            **{name: own[0][name] for name in ("line is first", "data is right") if name in own[0]},
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--slower-pairs", type=int, default=10)
    flags, records = parser.parse_args(), []
    results.compile_package()
    for record in PARTS[flags.part](flags.slower_pairs):
        records.append(record)
        print(record, file=sys.stderr, flush=True)
    parts = json.loads(STORED.read_text()).get("parts", {}) if STORED.exists() else {}
    parts[flags.part] = {"summary": list(summary(records)), "comparisons": records}
    results.save("gate", {"parts": parts})
    print(tabulate(summary(records), headers="keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
