"""Is the diagnosis right? `python -m bench.sweep.diagnoses`, 7 minutes. Steps are emulated."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from statistics import fmean

import torch

from bench.common import results
from bench.common.zoo import Costly, Photos
from ddp_bench.engine import findings
from ddp_bench.engine.evaluator import Evaluator
from ddp_bench.engine.trial_runner import TrialRunner
from ddp_bench.engine.trials import TrialSet
from ddp_bench.executors.local import LocalExecutor
from ddp_bench.schema.case import Case, StepSpec
from ddp_bench.schema.settings import Settings

_REPEATS, _LONG = 5, 100_000


class ManyTensors(Costly):
    def __getitem__(self, index):
        return {str(field): torch.zeros(2) for field in range(40)}


# The true bottleneck, the dataset, ranks, workers and the step's seconds. Batches are of 8.
_PLANTED = [
    ("step", Costly(_LONG, cpu=0.0003), 1, 1, 0.05),
    ("step", Costly(_LONG, wait=0.004), 2, 2, 0.06),
    ("cpu", Costly(_LONG, cpu=0.005), 1, 2, 0.005),
    ("cpu", Photos(_LONG), 2, 1, 0.005),
    ("io", Costly(_LONG, wait=0.01), 1, 2, 0.01),
    ("io", Costly(_LONG, wait=0.005, cpu=0.0005), 2, 0, 0.01),
    ("stalls", Costly(_LONG, stall=0.3, stall_every=100), 1, 2, 0.01),
    ("stalls", Costly(_LONG, cpu=0.0003, stall=0.2, stall_every=150), 2, 1, 0.01),
    ("handoff", Costly(_LONG, shape=(3, 768, 768)), 1, 2, 0.005),
    ("handoff", ManyTensors(_LONG), 1, 2, 0.005),
    ("epoch_start", Costly(160, start=0.6), 1, 2, 0.01),
    ("epoch_start", Costly(96, start=0.2, cpu=0.0003), 2, 2, 0.01),
    ("straggler", Costly(_LONG, wait=0.001, slow_rank=(1, 6)), 2, 1, 0.01),
    ("straggler", Costly(_LONG, cpu=0.0007, slow_rank=(0, 5)), 2, 1, 0.01),
]


def diagnosed(job, name, data, ranks, workers, step_s):
    """The bottleneck that one 1 s observation gives, and the seconds that explaining it took."""
    step, settings = StepSpec(kind="emulated", seconds=step_s), Settings.of(workers)
    case = Case(dataset=name, world_size=ranks, batch_size=8, step=step)
    evaluator = Evaluator(TrialRunner(job, case, lambda: data), TrialSet(case))
    evaluator.pilot()
    evaluator.observe(settings, 1.0)
    trial, began = evaluator.trials.by_settings[settings], time.monotonic()
    if trial.status != "ok":
        print(trial.reason, trial.detail, sep="\n")
    findings.diagnosis(evaluator, trial)
    right_rank = (
        trial.bottleneck != "straggler" or trial.straggler_rank == (data.slow_rank or "?")[0]
    )
    return trial.bottleneck if right_rank else "wrong rank", time.monotonic() - began


def planted():
    rows = []
    for ranks in (1, 2):
        with closing(LocalExecutor(ranks)) as job:
            for number, (truth, data, *shape) in enumerate(_PLANTED):
                if shape[0] == ranks:
                    runs = [diagnosed(job, f"{number}.{n}", data, *shape) for n in range(_REPEATS)]
                    found, seconds = zip(*runs, strict=True)
                    rows.append({"truth": truth, "found": found, "longest_s": max(seconds)})
                    print(rows[-1], flush=True)
    return rows


def tuned(dataset, cores):
    with tempfile.TemporaryDirectory() as out:
        flags = "--dataset", dataset, "--gpus", "1", "--batch-size", "16", "--out", out, "--json"
        done = subprocess.run(
            [sys.executable, "-m", "ddp_bench", "tune", "--step-time", "5ms", *flags],
            preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]),
            capture_output=True,
            check=True,
        )
    return json.loads(done.stdout)


def second_core(dataset):
    pairs = [(tuned(dataset, 1), tuned(dataset, 2)) for _ in range(3)]
    predicted = fmean(a["diagnoses"][0]["predicted_samples_per_s_by_cores"]["2"] for a, _ in pairs)
    measured = fmean(b["recommendations"][0]["samples_per_s"] for _, b in pairs)
    return {"predicted": predicted, "measured": measured, "error": predicted / measured - 1}


def main():
    rows = planted()
    datasets = "synthetic:shape=64,cpu=3ms", "synthetic:shape=64,cpu=2ms,wait=3ms", "imagenet-style"
    figures = {
        "step": "emulated",
        "share right": fmean(found == row["truth"] for row in rows for found in row["found"]),
        "longest diagnosis s": max(row["longest_s"] for row in rows),
        "from 1 core to 2": {dataset: second_core(dataset) for dataset in datasets},
    }
    print(figures)
    results.save("diagnoses", {**figures, "pipelines": rows})


if __name__ == "__main__":
    main()
