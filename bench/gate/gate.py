"""Does `compare` catch a slower pipeline with no false alarms? Beside pytest-benchmark.

    python bench/gate/gate.py                                # all sections, taking turns
    python bench/gate/gate.py slower_20-quiet --runs 5
    python bench/gate/gate.py --runs 0                       # only sum up what is recorded

Every comparison is saved as it ends, and a later call carries on from there.
"""

import argparse
import json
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
from statistics import geometric_mean

from gate_replay import replay
from tabulate import tabulate

from ddp_bench import compare
from ddp_bench.telemetry.machine import this_machine, this_software

HERE = Path(__file__).resolve().parent
COMMON = HERE.with_name("common")
SECTIONS = [
    f"{pipeline}-{noise}"
    for pipeline in ("identical", "slower_36", "slower_20", "slower_10")
    for noise in ("quiet", "contended")
]
PEER_START_S = 3.0  # importing torch; our time includes our own launch too


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--runs", type=int, default=20, help="comparisons in each section")
    parser.add_argument("--budget", type=float, help="for each; by default compare's own")
    parser.add_argument("--no-peer", action="store_true", help="leave pytest-benchmark out")
    parser.add_argument(
        "--out", type=Path, default=HERE.parents[1] / "results/benchmarks/gate.json"
    )
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}: choose from {', '.join(SECTIONS)}")

    results = load(flags.out)
    for run in range(flags.runs):
        for section in flags.sections or SECTIONS:
            records = results["sections"].setdefault(section, [])
            pipeline, noise = section.split("-")
            neighbour = competitor if noise == "contended" else nullcontext
            if run == len(records):
                with neighbour(run):
                    records.append(ours(pipeline, flags.budget))
                save(results, flags.out)
                print(section, run + 1, records[run]["verdict"], file=sys.stderr)
            if not flags.no_peer and "peer" not in records[run]:
                with neighbour(run):
                    records[run]["peer"] = peer(pipeline, records[run]["seconds"])
                save(results, flags.out)

    measured = {name: records for name, records in results["sections"].items() if records}
    results["summary"] = [summary(name, records) for name, records in measured.items()]
    results["replays"] = {
        name: replay(records) for name, records in measured.items() if "identical" in name
    }
    save(results, flags.out)
    print(tabulate(results["summary"], headers="keys", floatfmt=".3g", tablefmt="github"))
    print("\nReplays:", json.dumps(results["replays"], indent=2))


def ours(pipeline, budget):
    file = COMMON / "pipelines.py"
    result = compare(f"{file}:identical", f"{file}:{pipeline}", budget=budget)
    if result.ratio is None:  # a crash must not count as a slowdown that was caught
        sys.exit(f"The comparison broke: {result.reason}")
    record = result.model_dump(include={"verdict", "ratio", "interval", "reason", "seconds"})
    return {**record, "budget": budget, "pairs": [p.model_dump() for p in result.cases[0].pairs]}


def peer(pipeline, seconds):
    """pytest-benchmark's own save and compare, in the time that our comparison took."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:

        def run(name, *flags):
            report = Path(folder, "report.json")
            report.unlink(missing_ok=True)
            command = [
                *(sys.executable, "-m", "pytest", "-q", HERE / "gate_peer.py", *flags),
                *(f"--benchmark-storage={folder}/saved", f"--benchmark-json={report}"),
                f"--benchmark-max-time={max(seconds / 2 - PEER_START_S, 1)}",
            ]
            env = {
                **os.environ,
                "PIPELINE": name,
                "PYTHONPATH": str(COMMON),
                "OMP_NUM_THREADS": "1",
            }
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            regressed = "Performance has regressed" in done.stdout + done.stderr
            if done.returncode and not regressed:
                sys.exit(f"pytest-benchmark broke:\n{done.stdout}{done.stderr}")
            return regressed, json.loads(report.read_text())["benchmarks"][0]["stats"]["data"]

        _, base = run("identical", "--benchmark-save=base")
        regressed, new = run(pipeline, "--benchmark-compare", "--benchmark-compare-fail=median:5%")
    return {"regressed": regressed, "seconds": time.monotonic() - started, "rounds_s": [base, new]}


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


def summary(section, records):
    verdicts = Counter(record["verdict"] for record in records)
    peers = [record["peer"] for record in records if "peer" in record]
    return {
        "section": section,
        "runs": len(records),
        "achieved ratio": geometric_mean(record["ratio"] for record in records),
        **{verdict: verdicts[verdict] for verdict in ("regressed", "equivalent", "inconclusive")},
        "mean s": sum(record["seconds"] for record in records) / len(records),
        "longest s": max(record["seconds"] for record in records),
        "peer runs": len(peers),
        "peer regressed": sum(run["regressed"] for run in peers) if peers else None,
        "peer mean s": sum(run["seconds"] for run in peers) / len(peers) if peers else None,
    }


def load(path):
    machine = this_machine()
    if not path.exists():
        about = {"machine": machine.model_dump(), "versions": this_software().versions}
        return {"machine_id": machine.id, **about, "sections": {}}
    results = json.loads(path.read_text())
    if results["machine_id"] != machine.id:
        sys.exit(f"{path} is from another machine: name a new file with --out.")
    return results


def save(results, path):
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")
    path.with_suffix(".part").replace(path)


if __name__ == "__main__":
    main()
