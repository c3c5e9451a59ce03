"""An ordinary training script that times itself. Nothing here imports ddp_bench.

With `--find-best` it measures fixed settings instead, and then runs the best of them.
"""

import argparse
import json
import os
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from bench.common import zoo
from bench.common.zoo import Pipeline, burn, costly

PIPELINES = {name: pipeline for name, pipeline in zoo.PIPELINES.items() if pipeline.step_s}
PIPELINES["many small tensors"] = zoo.MANY_TENSORS
WORKERS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)

# The pipeline before the change, and after it.
CHANGES = {
    "storage slows": [Pipeline(costly(wait=w), 8, 200, 0.012) for w in (0.002, 0.015)],
    "samples grow": [
        Pipeline(costly(cpu=c, wait=w), 16, 100, 0.02) for c, w in ((1e-4, 0), (5e-4, 4e-3))
    ],
    "cache warms": [Pipeline(costly(cpu=5e-4, wait=w), 16, 100, 0.01) for w in (0.008, 0)],
}


class Changing(Dataset):
    def __init__(self, before, after, at):
        self.before, self.after, self.at = before, after, at

    def __len__(self):
        return len(self.before)

    def __getitem__(self, index):
        return (self.before if time.monotonic() < self.at else self.after)[index]


class Job:
    def __init__(self, pipeline, dataset, busy, ranks, rank):
        self.pipeline, self.dataset, self.busy, self.ranks = pipeline, dataset, busy, ranks
        self.sampler = DistributedSampler(dataset, ranks, rank)

    def train(self, settings, seconds, least_batches=0):
        """The time at which each step ended, from just before the loader was built."""
        began, ends = time.monotonic(), []
        loader = DataLoader(
            self.dataset, self.pipeline.batch_size, sampler=self.sampler, **settings
        )
        while True:
            self.sampler.set_epoch(len(ends))
            for _ in loader:
                (burn if self.busy else time.sleep)(self.pipeline.step_s)
                done = self.agree(time.monotonic() - began > seconds and len(ends) >= least_batches)
                ends.append(time.monotonic() - began)
                if done:
                    return ends

    def agree(self, value):
        """Rank 0's value, by an all-reduce that also stands in for the gradients'."""
        if self.ranks == 1:
            return value
        tensor = torch.tensor([float(value) * (dist.get_rank() == 0)], dtype=torch.float64)
        dist.all_reduce(tensor)
        return tensor.item()

    def find_best(self):
        """Climbs the worker counts on short runs, and then compares the leaders over an epoch."""
        rough = {}
        for workers in WORKERS:
            burst = max(1, workers)
            ends = self.train(fixed(workers, 2), 0.3, 3 * burst)
            rough[workers] = self.agree(rate_of(ends, burst, burst))
            rates = list(rough.values())
            if len(rates) > 3 and max(rates[-2:]) < 1.02 * max(rates[:-2]):
                break
        knee = min(count for count in rough if rough[count] > 0.95 * max(rough.values()))
        place, length = WORKERS.index(knee), self.pipeline.batches
        leaders = [(knee, 2), *((count, 2) for count in WORKERS[place + 1 : place + 2])]
        leaders += [(count, 8) for count in WORKERS[place + 2 : place + 3] or [knee]]
        leaders += [(max(knee, 1), 8)]
        leaders += [(count, 2) for count in WORKERS[:place][-1:]]  # fewer start sooner
        rates = {}
        for workers, prefetch in dict.fromkeys(leaders):
            skip = min(length, workers + 1)
            ends = self.train(fixed(workers, prefetch), 0.5, skip + length)
            rates[workers, prefetch] = self.agree(rate_of(ends, skip, length))
        return fixed(*max(rates, key=rates.get))


def fixed(workers, prefetch):
    return {"num_workers": workers, **({"prefetch_factor": prefetch} if workers else {})}


def rate_of(ends, skip, unit):
    """Steps a second after the first `skip`, over a whole number of units."""
    count = (len(ends) - skip) // unit * unit or len(ends) - skip
    return count / (ends[skip + count - 1] - ends[skip - 1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pipeline", choices=[*PIPELINES, *CHANGES])
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--least-epochs", type=int, default=0)
    parser.add_argument("--change-at", type=float, default=0)
    parser.add_argument("--find-best", action="store_true")
    parser.add_argument("--result", type=Path, required=True)
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if ranks > 1:
        dist.init_process_group("gloo")
    if flags.pipeline in CHANGES:
        before, pipeline = CHANGES[flags.pipeline]
        dataset = Changing(before.build(ranks), pipeline.build(ranks), 0.0)
    else:
        pipeline = PIPELINES[flags.pipeline]
        dataset = pipeline.build(ranks)
    job = Job(pipeline, dataset, flags.busy, ranks, rank)
    settings = job.find_best() if flags.find_best else flags.settings
    job.agree(0)
    if flags.change_at:
        dataset.at = time.monotonic() + flags.change_at
    began = time.monotonic()
    ends = job.train(settings, flags.seconds, flags.least_epochs * pipeline.batches)
    if rank == 0:
        result = {
            "settings": settings,
            "epoch_batches": pipeline.batches,
            "began": began,
            "ends": ends,
        }
        flags.result.write_text(json.dumps(result))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
