"""The sweep and a plain loop in turns on the photos job, each in a fresh process, so that a bias
can be told from the machine's drift. Prints each turn's bursts as JSON: rate and CPU time.

Usage: python -m bench.gpu_check.turns FOLDER
"""

import json
import subprocess
import sys
from unittest import mock

import numpy as np

import ddp_bench
from bench.gpu_check.jobs import JOBS, REHEARSAL
from ddp_bench.base.telemetry.limits import usable_cores
from ddp_bench.trials.engine.trial_runner import TrialRunner

SWEEPS, SWEEP_S, PLAIN_S = (1, 60, 0.1) if REHEARSAL else (2, 40, 4.0)
WORKERS = [1] if REHEARSAL else sorted({max(1, int(usable_cores() * s)) for s in (0.5, 0.9)})
AXES = {"prefetch_factor": 2, "pin_memory": not REHEARSAL}


def in_fresh_process(module, *arguments):
    """The lines of JSON that it prints."""
    command = [sys.executable, "-m", f"bench.gpu_check.{module}", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]


def bursts_of(trace, workers):
    """As `plain.steady_pass` gives them."""
    ends_s = np.append(0.0, trace.stepped_s[workers - 1 :: workers])
    samples = workers * trace.samples / len(trace.stepped_s)
    for number, seconds in enumerate(np.diff(ends_s).tolist()):
        made = trace.made[trace.made["batch"] // workers == number]
        cpu_s = float((made["cpu_s"] + made["pool_cpu_s"]).mean()) if len(made) else None
        yield {"rate": samples / seconds, "cpu_s": cpu_s, "timed": number * workers >= trace.lead}


def sweep(out):
    """The real command, whose runs are looked at as they come back from the rank."""
    job, runs, learn = JOBS["photos"], {}, TrialRunner._learn

    def keep(runner, window, step, traces):
        if (workers := window.settings.num_workers) and window.stepped:
            runs.setdefault(workers, []).append(list(bursts_of(traces[0], workers)))
        return learn(runner, window, step, traces)

    flags = {"model": job.model, "batch_size": job.batch_size, "gpus": 1, "num_workers": WORKERS}
    flags |= {"persistent_workers": True, "budget": SWEEP_S, "out": out, **AXES}
    with mock.patch.object(TrialRunner, "_learn", keep):
        run = ddp_bench.sweep(dataset="bench.gpu_check.jobs:photos", **flags)
    for trial in run.trials:
        if trial.role == "candidate":
            workers = trial.settings.num_workers
            figures = {"workers": workers, "rate": trial.samples_per_s, "runs": runs.get(workers)}
            print(json.dumps(figures))


def plain():
    grid = (json.dumps({"num_workers": count, **AXES}) for count in WORKERS)
    lines = in_fresh_process("plain", "photos", PLAIN_S, *grid)
    return [{"workers": line["settings"]["num_workers"], **line["passes"][0]} for line in lines]


def take_turns(out):
    turns = {"plain": [plain()], "sweep": []}
    for _ in range(SWEEPS):
        turns["sweep"].append(in_fresh_process("turns", out, "--one-sweep"))
        turns["plain"].append(plain())
    print(json.dumps(turns))


if __name__ == "__main__":
    (sweep if "--one-sweep" in sys.argv else take_turns)(sys.argv[1])
