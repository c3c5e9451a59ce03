"""`autotune` beside loadtune, rules and a grid: `python -m bench.sweep.tuners --short`, 25 minutes.

Needs `pip install loadtune==0.3.0`. Steps sleep or use the host; there is no GPU. The plain loop
runs the grid once, and then the grid's best and every pick in turns; shares are of the best rate in
that second part. Without `--short`, two ranks run every pipeline and not only the busy steps.
"""

import argparse
import itertools
import math
import os
import sys
import time
import warnings
from statistics import fmean, median

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.utils.data import DistributedSampler

import ddp_bench
from bench.common import results
from bench.common.plain_loop import epochs, host_step, on_ranks, slowest
from bench.common.zoo import BUSY_PIPELINES, PIPELINES

_GRID = [(0, None, False), *itertools.product((16, 8, 4, 2, 1), (2, 8), [True])]
_BUSY_GRID = [(0, None, False), *itertools.product((2, 3, 4, 1, 8), (2, 8), [True])]
_ALL = PIPELINES | BUSY_PIPELINES
_ROUNDS = 3


def arguments(setting):
    return dict(zip(("num_workers", "prefetch_factor", "persistent_workers"), setting, strict=True))


def setting_of(workers, prefetch=None, persistent=False):
    return (workers, prefetch or 2, bool(persistent)) if workers else (0, None, False)


def by_autotune(pipeline, ranks):
    """A busy step is described by its times where the CPU is light, and otherwise passed."""
    dataset, step_s, host_s = pipeline.build(ranks), pipeline.step_s, pipeline.host_s
    step = {"step_time": step_s, "step_cpu": host_s} if step_s else {}
    if host_s and pipeline is not BUSY_PIPELINES["busy step, light cpu"]:
        step = {"step": host_step(step_s, host_s)}
    found = ddp_bench.autotune(
        dataset,
        batch_size=pipeline.batch_size,
        sampler=DistributedSampler(dataset),
        cache=False,
        **step,
    )
    return setting_of(found["num_workers"], found["prefetch_factor"], found["persistent_workers"])


def by_loadtune(pipeline, ranks):
    import loadtune

    train = host_step(pipeline.step_s or 0, pipeline.host_s)

    def step(*_):
        train(None)
        return torch.zeros(())

    workload = loadtune.Workload(
        name="pipeline",
        make_dataset=lambda: pipeline.build(ranks),
        make_model=lambda: torch.nn.Linear(1, 1),
        train_step=step,
        make_optimizer=lambda model: None,
        default_batch_size=pipeline.batch_size,
    )
    found = loadtune.tune(workload, verbose=False)
    torch.set_num_threads(1)
    if found.baseline.error:
        raise RuntimeError(found.baseline.error)
    if not found.best or found.best.throughput <= found.baseline.throughput:
        return setting_of(0)
    knobs = found.best.knobs
    return setting_of(knobs.num_workers, knobs.prefetch_factor, knobs.persistent_workers)


WAYS = {
    "autotune": by_autotune,
    "loadtune 0.3.0": by_loadtune,
    "min(cores // gpus, 4)": lambda _, n: setting_of(min(len(os.sched_getaffinity(0)) // n, 4)),
    "PyTorch's default": lambda *_: setting_of(0),
}


def contest(name, earlier):
    """loadtune knows nothing of ranks, so its answer and time on one stand for two as well."""
    pipeline, ranks = _ALL[name], dist.get_world_size()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    picks = {}
    for way, choose in WAYS.items():
        began = slowest(time.monotonic())
        if way.startswith("loadtune") and earlier:
            picks[way] = earlier[name]["ways"][way]
        else:
            setting = choose(pipeline, ranks)
            picks[way] = {"setting": setting, "seconds": slowest(time.monotonic() - began)}

    def run(setting, count=1, give_up_s=None):
        how = pipeline.batch_size, pipeline.step_s, arguments(setting), count, give_up_s
        return epochs(pipeline.build(ranks), *how, pipeline.host_s)

    grid, began = {}, time.monotonic()
    zero, *with_workers = _BUSY_GRID if pipeline.host_s else _GRID
    for setting in (*with_workers, zero):
        grid[setting] = run(setting, give_up_s=1.3 * min(grid.values(), default=math.inf))[0]
    picks["the grid"] = {"setting": min(grid, key=grid.get), "seconds": time.monotonic() - began}
    finalists = {*sorted(grid, key=grid.get)[:2], *(tuple(p["setting"]) for p in picks.values())}
    seen = {setting: [] for setting in sorted(finalists, key=str)}
    count = math.ceil(1.0 / min(grid.values()))
    for _ in range(_ROUNDS):
        for setting, own in seen.items():
            if not own or fmean(own) < 1.3 * min(grid.values()):  # one turn shows a poor setting
                own += run(setting, count if grid.get(setting, 0) < math.inf else 1)
    best_s = min(map(fmean, seen.values()))
    ways = {
        way: {**pick, "share": best_s / fmean(seen[tuple(pick["setting"])])}
        for way, pick in picks.items()
    }
    enough = min(s[0] for s, seconds in grid.items() if seconds * 0.97 <= min(grid.values()))
    row = {"pipeline": name, "ranks": ranks, "fewest_workers_in_grid": enough, "ways": ways}
    if not dist.get_rank():
        print(name, ranks, enough, ways["autotune"], ways["the grid"], file=sys.stderr, flush=True)
    return row


def contests(names, earlier):
    return {name: contest(name, earlier) for name in names}


def main(names, short):
    alone = on_ranks(1, contests, names, None)
    paired = [name for name in names if name in BUSY_PIPELINES or not short]
    rows = [*alone.values(), *on_ranks(2, contests, paired, alone).values()]
    summary = {}
    for way in rows[0]["ways"]:
        shares, seconds = ([row["ways"][way][key] for row in rows] for key in ("share", "seconds"))
        summary[way] = {
            "mean share": fmean(shares),
            "worst share": min(shares),
            "median s": median(seconds),
            "total s": sum(seconds),
        }
    print(tabulate([{"way": way, **row} for way, row in summary.items()], "keys", floatfmt=".3f"))
    if names == list(_ALL):
        results.save("tuners", {"step": "no GPU: emulated", "summary": summary, "cases": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", help="run only these, and store nothing")
    parser.add_argument("--short", action="store_true", help="two ranks run only the busy steps")
    flags = parser.parse_args()
    main(flags.pipelines or list(_ALL), flags.short)
