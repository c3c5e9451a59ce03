"""The sweep's figures against the plain loop's: `python -m bench.accuracy`, 8 minutes.

Steps are emulated. A machine's speed drifts by more than the errors sought, so each setting's
observations, made and summed up as in a sweep, take turns with whole epochs of the plain loop,
which runs in processes of its own.
"""

import dataclasses
import math
from contextlib import closing
from statistics import fmean, median

from tabulate import tabulate

from bench import results
from bench.plain_loop import epochs
from bench.zoo import PIPELINES
from ddp_bench.engine.trial_runner import TrialRunner
from ddp_bench.engine.trials import TrialSet
from ddp_bench.executors.local import LocalExecutor
from ddp_bench.schema.case import Case, StepSpec
from ddp_bench.schema.settings import Settings

# A pipeline, the batches in its epoch, and the settings: workers, prefetch, persistence.
_CASES = {
    "CPU-bound, long epochs": ("jpeg", 110, [(2,), (4,)]),
    "waiting-bound, long epochs": ("remote storage", 150, [(4,), (16,)]),
    "deep prefetch": ("cpu and storage", 120, [(3, 16, True), (6, 16, True)]),
    "slow worker start": ("slow worker start", 48, [(4,), (4, 2, True)]),
    "short epochs": ("short epochs", 12, [(0,), (2,)]),
    "large tensors": ("large tensors", 100, [(0,), (2,)]),
}
_TURNS, _WINDOW_S = 4, 1.0  # the window is the shortest that a sweep uses with no budget


def pair(ours, theirs, ranks, name, settings):
    kind, batches, _ = _CASES[name]
    pipeline = dataclasses.replace(PIPELINES[kind], batches=batches)
    size, step_s = pipeline.batch_size, pipeline.step_s
    step = StepSpec(kind="emulated", seconds=step_s)
    case = Case(dataset=f"{name} {settings}", world_size=ranks, batch_size=size, step=step)
    study = TrialSet(TrialRunner(ours, case, lambda: pipeline.build(ranks)))
    study.open(step_seconds=0.1)
    how, plain = (size, step_s, dict(settings), math.ceil(0.5 / (batches * step_s))), []
    for _ in range(_TURNS):
        study.observe(settings, _WINDOW_S)
        plain += theirs.call(lambda rank: epochs(pipeline.build(ranks), *how))[0]
    study.observe(settings, _WINDOW_S)
    trial, rate = study.trials[settings], batches * size * ranks / fmean(plain)
    return {
        "case": name,
        "ranks": ranks,
        "settings": str(settings),
        "plain": rate,
        "reported": trial.samples_per_s,
        "error": trial.samples_per_s / rate - 1,
        "utilization error": trial.gpu_utilization - batches * step_s / fmean(plain),
    }


def main():
    rows = []
    for ranks in (1, 2):
        with closing(LocalExecutor(ranks)) as ours, closing(LocalExecutor(ranks)) as theirs:
            for name, (*_, settings) in _CASES.items():
                rows += [pair(ours, theirs, ranks, name, Settings.of(*one)) for one in settings]
    errors = [abs(row["error"]) for row in rows]
    summary = {
        "median error": median(errors),
        "worst error": max(errors),
        "worst utilization error": max(abs(row["utilization error"]) for row in rows),
    }
    print(tabulate(rows, "keys", floatfmt=".3f"), summary, sep="\n")
    results.save("accuracy", {"step": "emulated", "summary": summary, "pairs": rows})


if __name__ == "__main__":
    main()
