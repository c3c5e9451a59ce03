"""Faults that shuffling, augmentation or batching hide, each beside its correct twin."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from ddp_bench import audit
from tests.checks.audit.two_ranks import audited

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
SIZE = 96


class Stream(IterableDataset):
    def __init__(self, generate, rank, split):
        self.generate, self.rank, self.split = generate, rank, split

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        ids = list(range(SIZE))[self.rank :: 2] if self.split else list(range(SIZE))
        return self.generate(ids[worker::workers], 10 * self.rank + worker)


def shuffled(ids):
    return random.Random().sample(ids, len(ids))


def noisy_with_class(ids, place):
    return ((i + torch.rand(4), i % 3) for i in shuffled(ids))


def noisy_from_own_generator(ids, place):
    generator = np.random.default_rng([place, int(torch.randint(2**31, ()))])
    for i in generator.permutation(ids):
        yield i + generator.random(4)


def batched(ids, place):
    for part in torch.tensor(shuffled(ids)).split(8):
        yield [part[:, None] + torch.rand(8, 4), part]


def stream_loader(generate, split, rank, workers=0):
    batch_size = None if generate is batched else 4
    return DataLoader(Stream(generate, rank, split), batch_size, num_workers=workers)


def errors(found):
    return [finding.kind for finding in found.findings if finding.severity == "error"]


def kinds(records):
    return {record.kind for record in records}


@pytest.mark.parametrize("generate", [noisy_with_class, noisy_from_own_generator, batched])
def test_every_rank_reading_a_whole_stream(generate):
    broken = audited(partial(stream_loader, generate, False))
    assert errors(broken) == ["overlap"]
    assert broken.findings[0].count >= SIZE - 16
    correct = audited(partial(stream_loader, generate, True))
    assert kinds(correct.findings) <= {"nondeterministic"}
    assert "overlap" not in kinds(correct.unchecked)


def test_samples_that_cannot_be_recognised_are_not_called_clean():
    def salted(ids, place):
        return (os.urandom(8) for _ in ids)

    assert "overlap" in kinds(audited(partial(stream_loader, salted, False)).unchecked)


def test_random_data_with_a_counter_is_no_overlap():
    def generated(ids, place):
        generator = np.random.default_rng(place)
        return ((generator.random(4), number) for number in range(len(ids)))

    assert audited(partial(stream_loader, generated, True)).findings == ()


@pytest.mark.parametrize("pool", [20, 10_000])
def test_workers_that_resample_alike(pool):
    def resampled(seed, ids, place):
        generator = random.Random(seed(place))
        return (generator.randrange(pool) for _ in ids)

    def with_seed(seed, workers=2):
        return audited(partial(stream_loader, partial(resampled, seed), True, workers=workers))

    assert errors(with_seed(lambda place: place // 10)) == ["worker_duplicates"]
    if pool == 20:
        assert with_seed(lambda place: place, workers=0).findings == ()


def test_a_stream_that_augments_alike_in_every_epoch():
    def stuck(ids, place):
        generator = np.random.default_rng(place)
        return (i + generator.random(4) for i in ids)

    (finding,) = audited(partial(stream_loader, stuck, True)).findings
    assert (finding.kind, finding.severity) == ("same_augmentation", "error")
    assert "every epoch" in finding.message


class Records:
    def __init__(self, rows, read=lambda row: row + torch.rand(2)):
        self.rows, self.read = rows, read

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read(self.rows[index]), index


def split(data, rank, **arguments):
    return DataLoader(data, 4, sampler=DistributedSampler(data, 2, rank), **arguments)


def own_order(rank, size=400):
    return random.Random(rank).sample(range(size), size)


@pytest.mark.parametrize(
    "build",
    [
        lambda rank: split(Records(own_order(rank)), rank),
        lambda rank: split(Records(own_order(rank, 50_000), float), rank),
        lambda rank: DataLoader(Records(own_order(rank)[rank::2]), 4),
    ],
    ids=["sampler", "large", "sliced"],
)
def test_ranks_that_order_their_records_differently(build):
    assert errors(audited(build)) == ["overlap"]


@pytest.mark.parametrize(
    "build",
    [
        lambda rank: split(Records(own_order(0)), rank),
        lambda rank: split(Records(torch.rand(100, 2)), rank),  # random data, as in tutorials
        lambda rank: DataLoader(own_order(0)[rank::2], 4, shuffle=True),
    ],
    ids=["one order", "random data", "own shards"],
)
def test_datasets_that_may_differ_raise_no_alarm(build):
    assert audited(build).findings == ()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_are_seeded_alike_in_every_epoch(persistent):
    def build(rank):
        data = Records(range(SIZE), lambda row: row + np.random.rand())
        workers = {"num_workers": 1, "persistent_workers": persistent}
        return split(data, rank, worker_init_fn=lambda _: np.random.seed(rank), **workers)

    assert errors(audited(build)) == ([] if persistent else ["same_augmentation"])


def test_a_seed_from_the_index_alone_is_not_called_clean():
    data = Records(range(SIZE), lambda row: np.random.default_rng(row).random())
    assert "same_augmentation" in kinds(audited(partial(split, data)).unchecked)


def test_a_dataset_that_cannot_be_forked_has_its_indices_checked():
    with ThreadPoolExecutor(1) as pool:
        data = Records(range(SIZE), lambda row: pool.submit(int, row).result())
        data[0]
        found = audited(lambda rank: DataLoader(data, 4))
    assert errors(found) == ["overlap"]
    assert "threads do not survive a fork" in found.unchecked[0].reason


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["batch_sampler"] = Repeat(self.batch_sampler)
        self.batches = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.inner)

    def __iter__(self):
        return (next(self.batches) for _ in range(len(self)))


class Repeat:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        while True:
            yield from self.inner


def test_an_endless_loader_is_audited_and_left_running():
    data = range(101)
    loaders = [Endless(data, 4, sampler=DistributedSampler(data, 2, rank)) for rank in range(2)]
    found = audited(loaders.__getitem__)
    assert (found.steps_by_rank, kinds(found.findings)) == ((13, 13), {"padding"})
    assert next(iter(loaders[0])).tolist() == list(loaders[0].sampler)[:4]


def test_a_wrapper_is_looked_through():
    webdataset = pytest.importorskip("webdataset")

    class Whole(IterableDataset):
        def __iter__(self):
            return iter(range(SIZE))

    found = audit(webdataset.WebLoader(Whole(), batch_size=4, num_workers=2))
    assert errors(found) == ["worker_duplicates"]
    assert any("WebLoader" in gap.reason for gap in found.unchecked)
