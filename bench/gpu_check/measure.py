"""Measures one job on one GPU with a plain loop, and has `sweep`, `autotune` and `adaptive` work
on the same job. Prints the figures as JSON.

Usage: python -m bench.gpu_check.measure JOB FOLDER
"""

import itertools
import json
import sys
from functools import partial
from statistics import mean

from torch.utils.data import DataLoader

import ddp_bench
from bench.gpu_check.jobs import JOBS, REHEARSAL, training_step
from bench.gpu_check.plain import DEVICE, only_rank, queue_then_pass, steady_pass
from bench.gpu_check.verdicts import setting_key
from ddp_bench.base.telemetry.limits import usable_cores

SWEEP_S, AUTOTUNE_S, RETUNING_S = (60, 30, 0.5) if REHEARSAL else (60, 40, 10)
PASSES = 1 if REHEARSAL else 2
SPEED_UPS = {"reused memory": None, "the decoded cache": "200MB"}


def axes(name):
    """The small grid: around the core count, where the workers begin to slow the step."""
    cores, pin = min(32, int(usable_cores())), not REHEARSAL
    if REHEARSAL:
        return {"num_workers": [1], "prefetch_factor": [2], "pin_memory": [pin]}
    counts = (cores // 2, cores - 2) if name == "photos" else (2, cores // 2, cores - 2)
    return {
        "num_workers": sorted({max(1, count) for count in counts}),
        "prefetch_factor": [2, 4] if name == "photos" else [2],
        "pin_memory": [pin],
    }


def grid(name):
    rows = itertools.product(*axes(name).values())
    return [dict(zip(axes(name), row, strict=True)) for row in rows]


def sweep(name, out):
    """With our own step. It comes early, while this process leaves the GPU free."""
    job, dataset = JOBS[name], f"bench.gpu_check.jobs:{name}"
    flags = {"model": job.model, "batch_size": job.batch_size, "gpus": 1, **axes(name)}
    run = ddp_bench.sweep(
        dataset=dataset, persistent_workers=True, budget=SWEEP_S, out=out, **flags
    )
    return run.model_dump(mode="json")


def retune(loader, step, best_pass):
    """From no workers. After its first seconds it takes turns with the best fixed setting."""
    report, batches = ddp_bench.adaptive(loader).tuning_report, iter(loader)
    first = steady_pass(batches, step, warm_up=0, least_s=RETUNING_S)
    passes, best = [], []
    for _ in range(PASSES):
        passes.append(queue_then_pass(batches, step, dict(report.settings)))
        best.append(best_pass())
    changes = [f"{each.at_s:.1f} s: {each.settings} ({each.reason})" for each in report.changes]
    return {
        "settings": dict(report.settings),
        "changes": changes,
        "first": first,
        "passes": passes,
        "best_fixed": best,
    }


def sped_up_pass(loader, step, cache_size):
    settings = {"num_workers": loader.num_workers, "prefetch_factor": loader.prefetch_factor}
    batches = iter(ddp_bench.adaptive(loader, decoded_cache=cache_size))
    return queue_then_pass(batches, step, settings)


def measure(name, run):
    job = JOBS[name]
    dataset, (step, state) = job.dataset(), training_step(job.model, DEVICE)
    loader = partial(DataLoader, dataset, job.batch_size)
    replayed = itertools.repeat(next(iter(loader(num_workers=1, pin_memory=not REHEARSAL))))
    ceilings = [steady_pass(replayed, step, warm_up=10)]
    tuned = ddp_bench.autotune(loader(), step=step, restore=state, budget=AUTOTUNE_S, cache=False)

    candidates = grid(name)
    if run:  # with its pick, and without what this machine has too little memory for
        ran = [
            each for each in run["trials"] if each["status"] == "ok" and each["role"] == "candidate"
        ]
        candidates = [each["settings"] for each in (*ran, *run["recommendations"])]
    plain = {setting_key(each): {"settings": each, "passes": []} for each in [*candidates, tuned]}

    def plain_pass(settings):
        return queue_then_pass(iter(loader(**settings)), step, settings)

    for turn in range(PASSES * (2 if name == "table" else 1)):  # its 2 ms step drifts most
        for entry in list(plain.values())[:: -1 if turn % 2 else 1]:  # so that drift favours none
            entry["passes"].append(plain_pass(entry["settings"]))
    best = max(plain.values(), key=lambda entry: mean(each["rate"] for each in entry["passes"]))
    retuned = retune(loader(), step, lambda: plain_pass(best["settings"]))
    speed_ups, settings = {}, best["settings"]
    for change, size in SPEED_UPS.items() if name == "photos" else ():
        speed_ups[change] = sped_up_pass(loader(**settings), step, size), plain_pass(settings)
    ceilings.append(steady_pass(replayed, step))
    return {
        "sweep": run,
        "autotune": {
            "settings": tuned,
            "rate": tuned.report.recommendations[0].samples_per_s,
            "trials": [f"{each.settings}: {each.samples_per_s}" for each in tuned.report.trials],
        },
        "adaptive": retuned,
        "speed_ups": speed_ups,
        "ceiling": [each["rate"] for each in ceilings],
        "plain": list(plain.values()),
    }


def main(name, out):
    run = sweep(name, out) if name == "photos" else None
    with only_rank():
        print(json.dumps(measure(name, run)))


if __name__ == "__main__":
    main(*sys.argv[1:])
