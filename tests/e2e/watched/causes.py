"""One process whose loaders each have a known cause, or a loop whose steps are not its batches."""

import ctypes
import itertools
import multiprocessing
import sys
import time

import torch
import webdataset
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import ddp_bench

multiprocessing.set_start_method("fork")
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=0.0)


def train(batches, seconds=0.004):
    for _ in batches:
        weight.sum().backward()
        optimizer.step()
        time.sleep(seconds)


class Calling(Dataset):
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def costly(index):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:  # costly
        pass
    return index


def slow_batches():
    for first in range(30):
        time.sleep(0.06)  # draws
        yield [first]


class OneShard(IterableDataset):
    def __iter__(self):
        for number in range(0 if get_worker_info().id else 40):
            time.sleep(0.05)
            yield number


def hangs(index):
    if index == 41 and sys.argv[1] == "held":
        ctypes.PyDLL(None).sleep(1000)  # hangs with the GIL
    time.sleep(1000 * (index == 41))  # hangs
    return index


def make(dataset, **settings):
    return DataLoader(dataset, **settings)


if sys.argv[1:]:
    train(DataLoader(Calling(hangs, 80), batch_size=2, num_workers=3), 0.11)

print(ddp_bench.metrics())
worked = make(Calling(costly, 60), num_workers=1)  # worked
resumed = make(range(400))  # resumed
train(worked)
print(sorted(ddp_bench.metrics()), ddp_bench.metrics()["data/num_workers"])
train(itertools.islice(resumed, 380, None), 0.05)
train(DataLoader(range(30), batch_sampler=slow_batches(), num_workers=1))  # sampled
train(DataLoader(OneShard(), num_workers=3))  # one shard
train(itertools.islice(itertools.cycle(DataLoader(range(10))), 50), 0.02)  # cycled
stream = webdataset.WebLoader(torch.zeros(40, 1))  # buffered
train(stream.shuffle(20, initial=20), 0.05)
