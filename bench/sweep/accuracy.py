"""The sweep's figures against the plain loop's: `python -m bench.sweep.accuracy`, 25 minutes.

Steps sleep, or use the host for all or half of their length. A machine's speed drifts by more
than the errors sought, so each setting's observations, made and summed up as in a sweep, take turns
with whole epochs of the plain loop, which runs in processes of its own. A pair takes four turns,
and up to twelve while its turns disagree with each other, whichever way they err.
"""

import argparse
import dataclasses
import math
import sys
from contextlib import closing
from statistics import fmean, median, stdev

from tabulate import tabulate

from bench.common import results
from bench.common.plain_loop import epochs
from bench.common.zoo import BUSY_PIPELINES, PIPELINES, SLOW_STARTS
from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.ranks.local import LocalExecutor

# A pipeline, the batches in its epoch, and the settings: workers, prefetch, persistence.
_CASES = {
    "CPU-bound, long epochs": ("jpeg", 110, [(2,), (4,)]),
    "waiting-bound, long epochs": ("remote storage", 150, [(4,), (16,)]),
    "deep prefetch": ("cpu and storage", 120, [(3, 16, True), (6, 16, True)]),
    "slow worker start": ("slow worker start", 48, [(4,), (4, 2, True)]),
    "slow first batches, CPU": ("slow first batches, cpu", 100, [(2,)]),
    "slow first batches, storage": ("slow first batches, storage", 120, [(6,), (6, 2, True)]),
    "short epochs": ("short epochs", 12, [(0,), (2,)]),
    "large tensors": ("large tensors", 100, [(0,), (2,)]),
    "busy step": ("busy step, heavy cpu", 250, [(2,), (8, 8, True)]),
    "half-busy step": ("half-busy step, jpeg", 200, [(1,), (4, 4)]),
    "busy step, by --step-cpu": ("busy step, light cpu", 200, [(4, 8)]),
}
_WINDOW_S = 1.0  # the shortest that a sweep uses with no budget
_TURNS, _MOST_TURNS, _STANDARD_ERROR = 4, 12, 0.02


def standard_error(values):
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def pair(ours, theirs, ranks, name, settings):
    kind, batches, _ = _CASES[name]
    pipeline = dataclasses.replace(
        (PIPELINES | BUSY_PIPELINES | SLOW_STARTS)[kind], batches=batches
    )
    size, step_s, host_s = pipeline.batch_size, pipeline.step_s, pipeline.host_s
    step = StepSpec(kind="emulated", seconds=step_s, cpu_seconds=host_s or None)
    if host_s and "--step-cpu" not in name:  # the plain loop's own step
        step = StepSpec(
            kind="user", name=f"bench.common.zoo:{'half_' * (host_s < step_s)}busy_step"
        )
    case = Case(dataset=f"{name} {settings}", world_size=ranks, batch_size=size, step=step)
    evaluator = Evaluator(TrialRunner(ours, case, lambda: pipeline.build(ranks)), TrialSet(case))
    evaluator.pilot()
    count, plain, ratios, errors = math.ceil(0.5 / (batches * step_s)), [], [], []
    how = size, step_s, dict(settings), count, None, host_s, not host_s
    evaluator.observe(settings, _WINDOW_S)
    while len(ratios) < (_TURNS if standard_error(ratios) < _STANDARD_ERROR else _MOST_TURNS):
        plain.append(fmean(theirs.call(lambda rank: epochs(pipeline.build(ranks), *how))[0]))
        ratios.append(plain[-1] / evaluator.observe(settings, _WINDOW_S).observation.epoch_s)
        trial, rate = evaluator.trials.by_settings[settings], batches * size * ranks / fmean(plain)
        errors.append(trial.samples_per_s / rate - 1)
    emulated = trial.gpu_utilization
    row = {
        "case": name,
        "ranks": ranks,
        "settings": str(settings),
        "host share": host_s / step_s,
        "plain": rate,
        "reported": trial.samples_per_s,
        "error": errors[-1],
        "standard error": standard_error(ratios),
        "turns": len(ratios),
        "error after four turns": errors[_TURNS - 1],
        "utilization error": emulated and emulated - batches * step_s / fmean(plain),
    }
    print(row, file=sys.stderr, flush=True)
    return row


def main(names):
    rows = []
    for ranks in (1, 2):
        with closing(LocalExecutor(ranks)) as ours, closing(LocalExecutor(ranks)) as theirs:
            for name in names:
                rows += [pair(ours, theirs, ranks, name, Settings.of(*s)) for s in _CASES[name][2]]
    errors = [abs(row["error"]) for row in rows]
    summary = {
        "median error": median(errors),
        "worst error": max(errors),
        "worst error after four turns": max(abs(row["error after four turns"]) for row in rows),
        "mean signed error": fmean(row["error"] for row in rows),
        "below the plain loop": sum(row["error"] < 0 for row in rows),
        "worst utilization error": max(abs(row["utilization error"] or 0) for row in rows),
    }
    print(tabulate(rows, "keys", floatfmt=".3f"), summary, sep="\n")
    if names == list(_CASES):
        results.save("accuracy", {"step": "no GPU: emulated", "summary": summary, "pairs": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the cases to run; all by default")
    main(parser.parse_args().cases or list(_CASES))
