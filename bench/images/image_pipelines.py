"""Image pipelines against a plain loop.

    python -m bench.images.image_pipelines        under 27 minutes

First `sweep --pipeline` picks each pipeline's settings on `imagenet-style`, with no step. Then our
observations take turns with a plain loop over torchvision's ImageFolder and the module that a user
would copy, since a machine's speed drifts by more than the errors sought.

`--quick` only shows that it runs, and stores nothing. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import math
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import closing
from functools import partial
from statistics import harmonic_mean, stdev

from tabulate import tabulate

import ddp_bench
from bench.common import results
from ddp_bench.base.records.case import Case, Variant
from ddp_bench.trials.datasets.imagenet_style import ensure_images
from ddp_bench.trials.datasets.resized_sample import ensure_resized
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.pipelines import result_of
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.ranks.local import LocalExecutor

PIPELINES = ("pillow", "uint8", "tensor", "resized", "spdl")
BATCH_SIZE, WINDOW_S = 32, 1.2


def plain_rate(batches, workers):
    """Batches a second in mid-epoch: whole bursts, after the first."""
    burst, began = max(1, workers), None
    for number, _ in enumerate(batches, 1):
        if began is None:
            began, first = (time.monotonic(), number) if number >= 2 * burst else (None, 0)
        elif number % burst == 0 and (seconds := time.monotonic() - began) > WINDOW_S:
            return (number - first) / seconds
    raise ValueError("The loader ended before the window did.")


def endless(dataset, batch_size):
    import torch

    return (torch.randint(len(dataset), (batch_size,)).tolist() for _ in itertools.count())


def plain_pipeline(name, settings):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    from ddp_bench.trials.datasets.pipelines import pillow, spdl_threads, tensor, uint8

    module = {"pillow": pillow, "uint8": uint8}.get(name, tensor)
    dataset = ImageFolder(ensure_images(), module.transform, loader=module.load)
    if name == "resized":
        sample = ensure_resized(ensure_images())
        dataset.samples = [(sample.path_of(index), label) for index, label in sample.images]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sampler, workers = endless(dataset, BATCH_SIZE), settings.num_workers
    if name == "spdl":
        batches = spdl_threads.batches(dataset, sampler, workers, settings.prefetch_factor, False)
    else:
        batches = DataLoader(dataset, batch_sampler=sampler, **settings)
    return BATCH_SIZE * plain_rate(batches, workers)


def open_case(executor, case):
    evaluator = Evaluator.open(TrialSet(case), partial(TrialRunner, executor, case))
    evaluator.pilot()
    return evaluator


def swept(quick):
    with tempfile.TemporaryDirectory() as out:
        flags = {"gpus": 1, "batch_size": BATCH_SIZE, "model": "none", "out": out}
        limit = {"num_workers": 2, "prefetch_factor": 2} if quick else {"budget": 180}
        names = PIPELINES[-1:] if quick else PIPELINES
        return ddp_bench.sweep(dataset="imagenet-style", pipeline=names, **flags, **limit).pipelines


def noise(rates, others):
    """The relative standard error in the ratio of two rates that were measured in turns."""
    logs = [math.log(rate / other) for rate, other in zip(rates, others, strict=True)]
    return stdev(logs) / len(logs) ** 0.5 if len(logs) > 1 else None


def pipelines(ours, theirs, picks, turns):
    evaluators = {}
    plain, observed = defaultdict(list), defaultdict(list)
    for turn in range(turns):
        for pick in picks[:: -1 if turn % 2 else 1]:
            name, settings = pick.pipeline, pick.settings
            if name not in evaluators:
                shape = {"world_size": 1, "batch_size": BATCH_SIZE}
                case = Case(dataset="imagenet-style", variant=Variant(pipeline=name), **shape)
                evaluators[name] = open_case(ours, case)
            # Whichever side is second finds this pipeline's files and code in the caches.
            for side in (ours, theirs)[:: -1 if turn // 2 % 2 else 1]:
                if side is ours:
                    seen = evaluators[name].observe(settings, WINDOW_S)
                    observed[name].append(seen.observation.samples_per_s)
                else:
                    plain[name] += side.call(lambda rank, n=name, s=settings: plain_pipeline(n, s))
    for pick in picks:
        evaluator = evaluators[pick.pipeline]
        result = result_of(pick.pipeline, evaluator, evaluator.trials.by_settings[pick.settings])
        reported, rate = result.samples_per_s, harmonic_mean(plain[pick.pipeline])
        yield {
            "pipeline": pick.pipeline,
            "settings": str(pick.settings),
            "plain": rate,
            "reported": reported,
            "error": reported / rate - 1,
            "error ±": noise(observed[pick.pipeline], plain[pick.pipeline]),
            "over pillow": rate / harmonic_mean(plain[picks[0].pipeline]),
            "over pillow ±": noise(plain[pick.pipeline], plain[picks[0].pipeline]),
            "CPU ms an image": 1e3 * result.cpu_seconds_per_image,
            "memory MB": pick.peak_memory_bytes / 1e6,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    picks = sorted(swept(quick), key=lambda pick: PIPELINES.index(pick.pipeline))
    with closing(LocalExecutor(1)) as ours, closing(LocalExecutor(1)) as theirs:
        rows = list(pipelines(ours, theirs, picks, turns=1 if quick else 48))
        print(tabulate(rows, "keys", floatfmt=".3f"), flush=True)
    if quick:
        return 0
    rates = {row["pipeline"]: row["plain"] for row in rows}
    summary = {
        "worst error": max(abs(row["error"]) for row in rows),
        **{f"{name} over pillow": rates[name] / rates["pillow"] for name in PIPELINES[1:]},
        "best DataLoader over spdl": max(rates[name] for name in PIPELINES[:3]) / rates["spdl"],
    }
    met = {
        "figures within 5%": summary["worst error"] <= 0.05,
        "tensor 1.8 times pillow": summary["tensor over pillow"] >= 1.8,
        "resized 3 times pillow": summary["resized over pillow"] >= 3,
    }
    print(tabulate([*summary.items(), *((key, str(value)) for key, value in met.items())]))
    figures = {"summary": summary, "met": met, "pipelines": rows}
    results.save("image-pipelines", figures)
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
