"""Each rank's loader is really read, one after another, and the evidence judged together."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from ddp_bench.samplers import DistributedBucketSampler, DistributedWeightedSampler
from tests.checks.audit.two_ranks import audited
from tests.e2e.running import FAULTS, document, program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


class Rows(Dataset):
    def __init__(self, make=lambda index: torch.tensor([index / 7])):
        self.make = make

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return self.make(index)


class Seasonal(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor([index + self.epoch / 7])


class Stuck(DistributedSampler):
    def set_epoch(self, epoch):
        """Forgets to pass it on."""


class Shards(IterableDataset):
    def __init__(self, rank, shards=4, by_worker=True):
        self.rank, self.shards, self.by_worker = rank, shards, by_worker

    def __iter__(self):
        info = get_worker_info() if self.by_worker else None
        for shard in range(info.id, self.shards, info.num_workers) if info else range(self.shards):
            yield from (torch.tensor([self.rank, shard, row]) for row in range(12))


def split(data, rank, kind=DistributedSampler, **arguments):
    return DataLoader(data, batch_size=4, sampler=kind(data, 2, rank), **arguments)


def own_generator(rank):
    generator = np.random.default_rng(0)
    return split(Rows(lambda index: index + generator.random()), rank, num_workers=2)


def long_on_one_rank(rank):
    data = Rows(lambda index: torch.full((4000 if index % 2 else 100,), index))
    return DataLoader(data, batch_size=4, sampler=range(rank, 96, 2))


FAULTY = {
    "overlap": lambda rank: DataLoader(Rows(), batch_size=4),
    "missing": lambda rank: DataLoader(Rows(), batch_size=4, sampler=range(rank, 64, 2)),
    "uneven_steps": lambda rank: DataLoader(Rows(), 4, sampler=[range(40), range(40, 96)][rank]),
    "same_order": lambda rank: split(Rows(), rank, Stuck),
    "stale_epoch": lambda rank: split(Seasonal(), rank, num_workers=1, persistent_workers=True),
    "worker_duplicates": lambda rank: DataLoader(Shards(rank, by_worker=False), 4, num_workers=2),
    "idle_workers": lambda rank: DataLoader(Shards(rank, shards=1), 4, num_workers=2),
    "same_augmentation": own_generator,
    "nondeterministic": lambda rank: split(Rows(lambda i: random.SystemRandom().random()), rank),
    "imbalance": long_on_one_rank,
}
CORRECT = {
    "distributed": lambda rank: split(Rows(), rank, num_workers=2, persistent_workers=True),
    "augmented": lambda rank: split(Rows(lambda index: index + torch.rand(1)), rank),
    "stream": lambda rank: DataLoader(Shards(rank), 4, num_workers=2),
    "subsets": lambda rank: DataLoader(Subset(Rows(), range(rank, 96, 2)), 4),
    "weighted": lambda rank: DataLoader(
        Rows(), 4, sampler=DistributedWeightedSampler([1, 3] * 48, num_replicas=2, rank=rank)
    ),
    "buckets": lambda rank: DataLoader(
        Rows(), batch_sampler=DistributedBucketSampler(range(96), 4, num_replicas=2, rank=rank)
    ),
}


@pytest.mark.parametrize("kind", FAULTY)
def test_each_fault_is_found(kind):
    found = {finding.kind: finding for finding in audited(FAULTY[kind]).findings}
    assert kind in found
    assert all((found[kind].count, found[kind].example, found[kind].remedy))


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_pipeline_gets_no_error(name):
    found = audited(CORRECT[name])
    assert found.ok, found.findings


def test_100_samples_on_3_ranks_are_padded_by_2():
    found = document("audit", "--dataset", "synthetic:samples=100,shape=4", "--gpus", 3, fork=True)
    (finding,) = found["findings"]
    assert (finding["kind"], finding["count"], finding["severity"]) == ("padding", 2, "warning")


def test_an_error_exits_1():
    assert (
        "error uneven_steps"
        in program("audit", "--dataset", f"{FAULTS}:uneven", status=1, fork=True)[0]
    )
