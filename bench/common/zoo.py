"""Pipelines of different kinds, for the benchmarks. Nothing here imports ddp_bench."""

import os
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.data import Dataset, TensorDataset

from bench.common.pipelines import Jpegs
from bench.common.plain_loop import host_step


def burn(seconds):
    """Uses that much CPU, however many processes compete for it."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


@dataclass
class Costly(Dataset):
    samples: int
    cpu: float = 0.0
    wait: float = 0.0
    stall: float = 0.0
    stall_every: int = 1
    start: float = 0.0  # in each process, on its first read
    shape: tuple[int, ...] = (256,)
    slow_rank: tuple[int, float] | None = None  # that rank's samples cost so many times more
    slow_reads: int = 0  # a process's first ones, which cost half as much again
    started_in: int = 0
    reads: int = 0

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        if (self.start or self.slow_reads) and self.started_in != os.getpid():
            self.started_in, self.reads = os.getpid(), 0
            time.sleep(self.start)
        if self.slow_reads:
            self.reads += 1
        slow = self.slow_rank and self.slow_rank[0] == int(os.environ["RANK"])
        factor = self.slow_rank[1] if slow else 1
        factor *= 1.5 if 0 < self.reads <= self.slow_reads else 1
        if self.cpu:
            burn(self.cpu * factor)
        stalls = self.stall and zlib.crc32(str(index).encode()) % self.stall_every == 0
        if self.wait or stalls:
            time.sleep(self.wait * factor + self.stall * stalls)
        return torch.empty(self.shape)


class Photos(Jpegs):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def __len__(self):
        return self.samples


@dataclass(frozen=True)
class Pipeline:
    dataset: Callable[[int], Dataset]  # of so many samples
    batch_size: int
    batches: int  # in one rank's epoch
    step_s: float | None = None
    host_s: float = 0.0  # the part of the step that uses a core

    def build(self, ranks):
        return self.dataset(self.batch_size * self.batches * ranks)


def costly(**costs):
    return lambda samples: Costly(samples, **costs)


def in_memory(samples):
    return TensorDataset(torch.zeros(samples, 32), torch.zeros(samples, dtype=torch.long))


@dataclass
class Records(Dataset):
    """Each sample is a dict of many small tensors, as a recommender's features are."""

    samples: int

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        burn(0.0005)
        return {f"feature {number}": torch.full((8,), index) for number in range(12)}


def busy_step(device):
    return host_step(0.010, 0.010)


def half_busy_step(device):
    return host_step(0.010, 0.005)


PIPELINES = {
    "jpeg": Pipeline(Photos, 16, 40, 0.010),
    "light cpu": Pipeline(costly(cpu=0.0005), 16, 60, 0.025),
    "heavy cpu, no step": Pipeline(costly(cpu=0.002), 16, 40),
    "remote storage": Pipeline(costly(wait=0.015), 8, 96, 0.012),
    "cpu and storage": Pipeline(costly(cpu=0.0005, wait=0.004), 16, 72, 0.020),
    "rare stalls": Pipeline(costly(wait=0.001, stall=0.15, stall_every=320), 8, 160, 0.012),
    "in memory, no step": Pipeline(in_memory, 64, 2500),
    "in memory": Pipeline(in_memory, 64, 200, 0.005),
    "slow worker start": Pipeline(costly(wait=0.003, start=0.5), 16, 48, 0.020),
    "short epochs": Pipeline(costly(cpu=0.0003, wait=0.002), 16, 12, 0.020),
    "large tensors": Pipeline(costly(cpu=0.0005, shape=(3, 224, 224)), 16, 50, 0.020),
}
SLOW_STARTS = {  # over each worker's first five batches
    "slow first batches, cpu": Pipeline(costly(cpu=0.003, slow_reads=80), 16, 100, 0.010),
    "slow first batches, storage": Pipeline(costly(wait=0.015, slow_reads=40), 8, 100, 0.012),
}
MANY_TENSORS = Pipeline(Records, 16, 100, 0.020)
BUSY_PIPELINES = {
    "busy step, heavy cpu": Pipeline(costly(cpu=0.001), 16, 120, 0.010, 0.010),
    "busy step, light cpu": Pipeline(costly(cpu=0.0004), 16, 120, 0.010, 0.010),
    "half-busy step, jpeg": Pipeline(Photos, 8, 120, 0.010, 0.005),
    "half-busy step, storage": Pipeline(costly(cpu=0.0002, wait=0.0025), 16, 120, 0.010, 0.005),
}
