"""How often `compare` fails an identical pipeline, and catches a slower one, beside
pytest-benchmark's own comparison: `python -m bench.gate.gate`, 22 minutes.

A round has five identical pairs and one of each slowdown. In every other round a competing process
comes and goes. pytest-benchmark gets the same time to measure in as `compare`. It compares each run
with the latest saved run of the unchanged pipeline, as a CI job would.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean, geometric_mean

from tabulate import tabulate

from bench.common import results
from ddp_bench import compare

HERE = Path(__file__).resolve().parent
COMMON = HERE.with_name("common")
SAME = "identical"
ROUND = SAME, "slower_5", SAME, "slower_10", SAME, "slower_20", SAME, SAME


def ours(pipeline, budget):
    file = COMMON / "pipelines.py"
    result = compare(f"{file}:{SAME}", f"{file}:{pipeline}", budget=budget)
    if result.ratio is None:  # a crash must not count as a slowdown that was caught
        sys.exit(f"The comparison broke: {result.reason}")
    return result.model_dump(include={"verdict", "ratio", "interval", "seconds"})


def peer(pipeline, seconds, storage):
    """One run of pytest-benchmark. A comparison takes two: the saved one, and this."""
    flags = [f"--benchmark-storage={storage}", f"--benchmark-max-time={seconds}"]
    flags += ["--benchmark-save=base"] * (pipeline == SAME)
    if any(Path(storage).iterdir()):
        flags += ["--benchmark-compare", "--benchmark-compare-fail=median:5%"]
    environment = {"PIPELINE": pipeline, "PYTHONPATH": str(COMMON), "OMP_NUM_THREADS": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "pytest_benchmark.plugin",
        "-c",
        os.devnull,
    )
    began = time.monotonic()
    done = subprocess.run(
        [*command, "--noconftest", f"--rootdir={storage}", HERE / "gate_peer.py", *flags],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    regressed = "Performance has regressed" in done.stdout + done.stderr
    if done.returncode and not regressed:
        sys.exit(f"pytest-benchmark broke:\n{done.stdout}{done.stderr}")
    return {"regressed": regressed, "seconds": time.monotonic() - began}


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
    for pipeline in dict.fromkeys(ROUND):
        own = [record for record in records if record["pipeline"] == pipeline]
        verdicts = Counter(record["verdict"] for record in own)
        yield {
            "pipeline": pipeline,
            "pairs": len(own),
            "measured ratio": geometric_mean(record["ratio"] for record in own),
            **{name: verdicts[name] for name in ("regressed", "inconclusive", "equivalent")},
            "mean s": fmean(record["seconds"] for record in own),
            "peer regressed": sum(record["peer"]["regressed"] for record in own),
            "peer mean s": 2 * fmean(record["peer"]["seconds"] for record in own),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--budget", type=float, default=8, help="seconds, for each comparison")
    flags, records = parser.parse_args(), []
    results.compile_package()
    with tempfile.TemporaryDirectory() as storage:
        peer(SAME, flags.budget / 2, storage)
        for number in range(flags.rounds):
            with (competitor if number % 2 else nullcontext)(number):
                for pipeline in ROUND:
                    record = {"pipeline": pipeline, "competitor": bool(number % 2)}
                    record |= ours(pipeline, flags.budget)
                    records.append(record | {"peer": peer(pipeline, flags.budget / 2, storage)})
                    print(records[-1], file=sys.stderr)
            figures = {"budget_s": flags.budget, "summary": list(summary(records))}
            results.save("gate", figures | {"comparisons": records})
    print(tabulate(summary(records), headers="keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
