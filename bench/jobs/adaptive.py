"""`run --tune` against the best fixed setting, on scripts that time themselves.

    python -m bench.jobs.adaptive [--start FROM] [--passes 1] [--seconds 50]
                                  [--only PIPELINE] [--fresh]

A job is a pipeline, a number of ranks and a kind of step. In a pass, which takes under 30 minutes,
each pipeline meets one of the four kinds of job. Every job is stored as it ends, and a later call
goes on where this one stopped.

A job is run tuned from two workers. `--start` can also ask for its best fixed setting, for far too
many workers, or for the jobs whose costs change partway. No script's workers persist. The best
fixed setting is found by short runs. It is then run before and after each tuned run, so that both
meet the same drift. Its rate over the script's length is that of those runs, start included,
extended at the rate of their later epochs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import harmonic_mean, mean, median

import numpy as np
from tabulate import tabulate

from bench.common.results import compile_package, save
from bench.jobs.adaptive_job import CHANGES, PIPELINES, rate_of

ROOT = Path(__file__).parents[2]
FAR_TOO_MANY = 32
FIXED_RUN_S, SETTLED_BY_S = 6.0, 10.0
STARTS = ("two", "best", "too many", "costs change")
KINDS = ((1, False), (2, True), (2, False), (1, True))  # ranks, and whether the step is busy


def jobs(passes):
    """In an order that spreads any number of them over pipelines, ranks and steps."""
    names = list(PIPELINES)
    for place, name in enumerate(CHANGES):
        names.insert(2 + 4 * place, name)
    for turn in range(passes):
        for place, name in enumerate(names):
            ranks, busy = KINDS[(place + place // len(KINDS) + turn) % len(KINDS)]
            yield {"pipeline": name, "ranks": ranks, "step": "busy" if busy else "sleeping"}


def launch(job, *flags, tuned):
    """The script's own result, and the changes that rank 0 logged."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m"]
        if job["ranks"] > 1:
            command += ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command += ["--nproc-per-node", job["ranks"], "-m"]
        command += ["bench.jobs.adaptive_job", job["pipeline"], "--result", result, *flags]
        command += ["--busy"] * (job["step"] == "busy")
        if tuned:
            run = [sys.executable, "-m", "ddp_bench", "run", "--tune", "--out", folder, "--"]
            command = run + command
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
        ) as process:
            lines = [(time.monotonic(), line) for line in process.stderr]
        if process.returncode:
            sys.exit(f"{job} failed:\n{''.join(line for _, line in lines)}")
        result = json.loads(result.read_text())
    changes = [(at, line.split(": now ")[1]) for at, line in lines if ": now num_workers" in line]
    return result, [f"{at - result['began']:.1f} s: {text.strip()}" for at, text in changes]


def fixed_run(job, *flags):
    result, _ = launch(job, *flags, "--seconds", FIXED_RUN_S, "--least-epochs", 2, tuned=False)
    ends, length = result["ends"], result["epoch_batches"]
    rate = rate_of(ends, length, length)
    start_s = ends[length - 1] - length / rate  # what the first epoch takes more than later ones
    return {"settings": result["settings"], "rate": rate, "start_s": start_s}


def measure(job, seconds, wanted):
    fixed = [fixed_run(job, "--find-best")]
    best, change_s = fixed[0]["settings"], seconds / 4 * (job["pipeline"] in CHANGES)
    two = {"num_workers": 2}
    starts = {"two": two, "too many": {"num_workers": FAR_TOO_MANY}, "best": best}
    tuned = {}
    for start, settings in (
        {"costs change": two} if change_s else {s: starts[s] for s in wanted if s in starts}
    ).items():
        flags = "--settings", json.dumps(settings), "--seconds", seconds, "--change-at", change_s
        tuned[start] = launch(job, *flags, tuned=True)
        fixed.append(fixed_run(job, "--settings", json.dumps(best)))
    rates = [each["rate"] for each in fixed]
    rate, start_s = harmonic_mean(rates), median(each["start_s"] for each in fixed)
    runs = {
        start: {**shares(result, rate, start_s, change_s), "changes": changes}
        for start, (result, changes) in tuned.items()
    }
    return {**job, "seconds": seconds, "best": best, "fixed_rates": rates, "runs": runs}


def shares(result, best_rate, best_start_s, change_s):
    """Of the best fixed setting's rate. Times count from the start, or from the change."""
    ends, length = np.array(result["ends"]), result["epoch_batches"]
    late = int(ends.searchsorted(change_s + SETTLED_BY_S)) + 1
    whole = len(ends) / (best_rate * (ends[-1] - best_start_s))
    near = np.flatnonzero(length / (ends[length:] - ends[:-length]) >= 0.95 * best_rate)
    near_s = ends[near][ends[near] >= change_s] - change_s
    return {
        "whole": None if change_s else whole,
        "after_10_s": rate_of(ends, late, length) / best_rate,
        "within_5_percent_from_s": float(near_s[0]) if len(near_s) else None,
    }


def summary(measured):
    for start in dict.fromkeys(start for job in measured for start in job["runs"]):
        runs = [job["runs"][start] for job in measured if start in job["runs"]]
        row = {"start": start, "jobs": len(runs)}
        for name in ("whole", "after_10_s"):
            known = [run[name] for run in runs if run[name] is not None]
            row[f"{name}_mean"] = mean(known) if known else None
            row[f"{name}_worst"] = min(known, default=None)
        times_s = [run["within_5_percent_from_s"] for run in runs]
        reached_s = [time_s for time_s in times_s if time_s is not None]
        row["within_5_percent_median_s"] = median(reached_s) if reached_s else None
        yield {**row, "never_within_5_percent": times_s.count(None)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=50, help="the script's length")
    parser.add_argument("--minutes", type=float, default=25, help="begin no job after this")
    parser.add_argument("--passes", type=int, default=1, choices=range(1, len(KINDS) + 1))
    parser.add_argument("--start", action="append", choices=STARTS, help="default: two")
    parser.add_argument("--only", action="append", choices=[*PIPELINES, *CHANGES])
    parser.add_argument("--fresh", action="store_true", help="forget the stored jobs")
    flags, path = parser.parse_args(), ROOT / "results/benchmarks/adaptive.json"
    deadline = time.monotonic() + 60 * flags.minutes
    measured = json.loads(path.read_text())["jobs"] if path.exists() and not flags.fresh else []
    starts = flags.start or STARTS[:1]
    compile_package()
    for job in jobs(flags.passes):
        done = any(job.items() <= other.items() for other in measured)
        wanted = not flags.only or job["pipeline"] in flags.only
        changes = job["pipeline"] in CHANGES
        wanted = wanted and any(changes == (start == "costs change") for start in starts)
        if wanted and not done and time.monotonic() < deadline:
            measured.append(measure(job, flags.seconds, starts))
            print(json.dumps(measured[-1]), file=sys.stderr)
            save("adaptive", {"summary": list(summary(measured)), "jobs": measured})
    print("Rates are shares of the best fixed setting's. `whole` includes the tuning.")
    print(tabulate(summary(measured), headers="keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
