"""`run --tune` against the best fixed setting, on scripts that time themselves.

    python -m bench.adaptive [--seconds 60] [--minutes 15] [--only PIPELINE] [--fresh]

A job is a pipeline, a number of ranks and a kind of step. Each is run tuned from zero workers, from
far too many and from its best fixed setting, or, if its costs change partway, from zero workers
only. Every case is stored as it ends, and a later call goes on where this one stopped. The jobs
are ordered so that any number of them is spread over pipelines, ranks and steps.

The best fixed setting is found by short runs and then run for `--reference-seconds`. Its rate over
the script's length is that run, start included, extended at the rate of its later epochs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from bench.adaptive_job import CHANGES, PIPELINES, rate_of
from bench.results import save

ROOT = Path(__file__).parents[1]
FAR_TOO_MANY = 32
SETTLED_BY_S = 10.0
KINDS = ((1, False), (2, True), (2, False), (1, True))  # ranks, and whether the step is busy


def jobs():
    """Four passes over the pipelines, in each of which a pipeline meets another kind of job."""
    names = list(PIPELINES)
    for place, name in enumerate(CHANGES):
        names.insert(2 + 4 * place, name)
    for turn in range(len(KINDS)):
        for place, name in enumerate(names):
            ranks, busy = KINDS[(place + place // len(KINDS) + turn) % len(KINDS)]
            if not busy or name in CHANGES or PIPELINES[name].step_s:
                yield {"pipeline": name, "ranks": ranks, "step": "busy" if busy else "sleeping"}


def starts(job):
    return ["costs change"] if job["pipeline"] in CHANGES else ["zero", "too many", "best"]


def launch(job, *flags, tuned):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m"]
        if job["ranks"] > 1:
            command += ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command += ["--nproc-per-node", job["ranks"], "-m"]
        command += ["bench.adaptive_job", job["pipeline"], "--result", result, *flags]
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


def reference(job, seconds):
    result, _ = launch(job, "--find-best", "--seconds", seconds, tuned=False)
    ends, length = result["ends"], result["epoch_batches"]
    rate = rate_of(ends, length, length)
    start_s = ends[length - 1] - length / rate  # what the first epoch takes more than later ones
    return {**job, "settings": result["settings"], "rate": rate, "start_s": start_s, "s": ends[-1]}


def measure(job, start, best, seconds):
    settings = {"too many": {"num_workers": FAR_TOO_MANY}, "best": best["settings"]}.get(start, {})
    change_s = seconds / 4 if start == "costs change" else 0.0
    flags = "--settings", json.dumps(settings), "--seconds", seconds, "--change-at", change_s
    result, changes = launch(job, *flags, tuned=True)
    ends, length = np.array(result["ends"]), result["epoch_batches"]
    late = int(ends.searchsorted(change_s + SETTLED_BY_S)) + 1
    whole = len(ends) / (best["rate"] * (ends[-1] - best["start_s"]))
    near = np.flatnonzero(length / (ends[length:] - ends[:-length]) >= 0.95 * best["rate"])
    near_s = ends[near][ends[near] >= change_s] - change_s
    return {
        **job,
        "start": start,
        "seconds": seconds,
        "whole": None if change_s else whole,
        "after_10_s": rate_of(ends, late, length) / best["rate"] if late < len(ends) else None,
        "within_5_percent_at_s": float(near_s[0]) if len(near_s) else None,
        "changes": changes,
    }


def summary(cases):
    rows = []
    for start, seconds in sorted({(case["start"], case["seconds"]) for case in cases}):
        own = [case for case in cases if (case["start"], case["seconds"]) == (start, seconds)]
        row = {"start": start, "script_s": seconds, "cases": len(own)}
        row["of"] = sum(start in starts(job) for job in jobs())
        for name in ("whole", "after_10_s"):
            shares = [case[name] for case in own if case[name] is not None]
            row[f"{name}_mean"] = float(np.mean(shares)) if shares else None
            row[f"{name}_worst"] = min(shares, default=None)
        times_s = [case["within_5_percent_at_s"] for case in own]
        reached_s = [time_s for time_s in times_s if time_s is not None]
        row["within_5_percent_median_s"] = float(np.median(reached_s)) if reached_s else None
        rows.append({**row, "never_within_5_percent": times_s.count(None)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="the script's length")
    parser.add_argument("--reference-seconds", type=float, default=8)
    parser.add_argument("--minutes", type=float, default=np.inf, help="begin no case after this")
    parser.add_argument("--only", action="append", choices=[*PIPELINES, *CHANGES])
    parser.add_argument("--fresh", action="store_true", help="forget the stored cases")
    flags = parser.parse_args()
    path, deadline = (
        ROOT / "results/benchmarks/adaptive.json",
        time.monotonic() + 60 * flags.minutes,
    )
    stored = json.loads(path.read_text()) if path.exists() and not flags.fresh else {}
    references, cases = stored.get("references", []), stored.get("cases", [])

    def find(records, wanted):
        return next((record for record in records if wanted.items() <= record.items()), None)

    for job in (job for job in jobs() if job["pipeline"] in (flags.only or [job["pipeline"]])):
        for start in starts(job):
            wanted = {**job, "start": start, "seconds": flags.seconds}
            if time.monotonic() < deadline and not find(cases, wanted):
                if not find(references, job):
                    references.append(reference(job, flags.reference_seconds))
                cases.append(measure(job, start, find(references, job), flags.seconds))
                print(json.dumps(cases[-1]), file=sys.stderr)
                save(
                    "adaptive",
                    {"summary": summary(cases), "references": references, "cases": cases},
                )
    print("Rates are shares of the best fixed setting's. `whole` includes the tuning.")
    print(tabulate(summary(cases), headers="keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
