from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset

from ddp_bench.base.errors import UserError
from ddp_bench.samplers import (
    DistributedBlockSampler,
    DistributedBucketSampler,
    DistributedExactSampler,
    DistributedWeightedSampler,
    sum_over_ranks,
)
from ddp_bench.samplers.named import sampler_arguments

seeded = settings(derandomize=True, deadline=None, database=None)
sizes, ranks, flags = st.integers(0, 300), st.integers(1, 17), st.booleans()
numbers = st.integers(-5, 2**40)


def deal(make, *arguments, ranks, epoch=0, **options):
    """Each rank's epoch, having checked that it is repeatable and as long as promised."""
    shares = []
    for rank in range(ranks):
        sampler = make(*arguments, num_replicas=ranks, rank=rank, **options)
        sampler.set_epoch(epoch)
        shares.append(list(sampler))
        assert list(sampler) == shares[-1]
        assert len(sampler) == len(shares[-1])
    return shares


@seeded
@given(sizes, ranks, numbers, flags)
def test_exact_gives_every_sample_once(size, ranks, epoch, shuffle):
    shares = deal(DistributedExactSampler, range(size), ranks=ranks, epoch=epoch, shuffle=shuffle)
    assert sorted(chain(*shares)) == list(range(size))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@seeded
@given(sizes, ranks, numbers, flags, flags, st.none() | st.integers(1, 40))
def test_blocks_are_contiguous_and_even(size, ranks, epoch, shuffle, drop_last, block_size):
    options = {"shuffle": shuffle, "drop_last": drop_last, "block_size": block_size}
    shares = deal(DistributedBlockSampler, range(size), ranks=ranks, epoch=epoch, **options)
    assert len(set(map(len, shares))) == 1
    run = min(block_size or size, len(shares[0])) or 1
    assert (np.diff(np.reshape(shares, (-1, run))) == 1).all()
    drawn = list(chain(*shares))
    assert abs(len(drawn) - size) < ranks * (block_size or 1)
    if drop_last:
        assert len(set(drawn)) == len(drawn) and set(drawn) <= set(range(size))
    else:
        assert set(drawn) == set(range(size))


@seeded
@given(sizes, ranks, numbers, st.integers(1, 9), flags, flags, st.integers(1, 5))
def test_buckets_cover_the_data_evenly(size, ranks, epoch, batch, shuffle, drop_last, pool):
    lengths = np.random.default_rng(size).integers(1, 50, size)
    options = {"shuffle": shuffle, "drop_last": drop_last, "pool_steps": pool}
    shares = deal(DistributedBucketSampler, lengths, batch, ranks=ranks, epoch=epoch, **options)
    assert len({tuple(map(len, share)) for share in shares}) == 1
    assert all(0 < len(indices) <= batch for indices in shares[0])
    drawn = list(chain(*chain(*shares)))
    if drop_last:
        assert len(set(drawn)) == len(drawn) == size - size % (ranks * batch)
    else:
        assert set(drawn) == set(range(size)) and len(drawn) - size < ranks


@seeded
@given(st.lists(st.sampled_from([0, 1e-9, 1, 1e300]), max_size=99), ranks, numbers, flags)
def test_weighted_is_even_and_skips_zero_weights(weights, ranks, epoch, replacement):
    weights = [*weights, 2]
    shares = deal(DistributedWeightedSampler, weights, None, replacement, ranks=ranks, epoch=epoch)
    assert len(set(map(len, shares))) == 1
    drawn, possible = list(chain(*shares)), set(np.flatnonzero(weights))
    assert set(drawn) <= possible
    if not replacement:
        assert set(drawn) == possible and len(drawn) - len(possible) < ranks


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (DistributedExactSampler, {"shuffle": True}),
        (DistributedBlockSampler, {"shuffle": True, "block_size": 4}),
        (DistributedBucketSampler, {"batch_size": 4}),
        (DistributedWeightedSampler, {}),
        (DistributedWeightedSampler, {"replacement": False}),
    ],
)
def test_seed_and_epoch_each_change_the_order(make, options):
    state = torch.get_rng_state()
    orders = {
        str(deal(make, range(200), ranks=2, epoch=epoch, seed=seed, **options))
        for seed in (0, 1)
        for epoch in (0, 1)
    }
    assert len(orders) == 4
    assert torch.equal(state, torch.get_rng_state())


def test_weighted_balances_classes_and_ranks_differ():
    labels = ["common"] * 9900 + ["rare"] * 100
    first, second = deal(DistributedWeightedSampler.from_labels, labels, ranks=2)
    assert first != second
    assert Counter(labels[i] for i in first + second)["rare"] == pytest.approx(5000, abs=200)


def test_weighted_without_replacement_follows_the_weights():
    draws = [next(iter(DistributedWeightedSampler([1, 3], 1, False, seed=s))) for s in range(2000)]
    assert np.mean(draws) == pytest.approx(0.75, abs=0.04)


def test_weighted_reaches_past_two_to_the_24():
    weights = np.ones(2**24 + 2, dtype=np.float32)
    weights[-1] = 2**24
    drawn = Counter(DistributedWeightedSampler(weights, 2000))
    assert drawn[2**24 + 1] == pytest.approx(1000, abs=100)


def test_buckets_let_four_ranks_share_a_padded_epoch():
    lengths = np.random.default_rng(0).integers(16, 513, 4096)

    def longest(ranks):
        return lengths[deal(DistributedBucketSampler, lengths, 64, ranks=ranks)].max(axis=2)

    one, four = longest(1), longest(4)
    assert one.sum() / four.max(axis=0).sum() >= 3.7
    assert (np.ptp(four, axis=0) <= 3).all()
    assert abs(np.corrcoef(one[0], np.arange(64))[0, 1]) < 0.4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DistributedExactSampler([1], 2, 2), "from 0 to 1"),
        (lambda: DistributedExactSampler([1], 2), "pass rank"),
        (lambda: DistributedBlockSampler([1], block_size=0), "block_size is 0"),
        (lambda: DistributedBucketSampler([[1], [1, 2]], 2), "one value a sample"),
        (lambda: DistributedWeightedSampler([1, -1]), "none negative"),
        (lambda: DistributedWeightedSampler([1, 0], 2, False), "only 1 samples"),
        (lambda: sampler_arguments("buckets", [1], 2, 0, 1), r"\.lengths"),
        (lambda: sampler_arguments("weighted", [1], 2, 0, 1), r"\.targets or \.labels"),
        (lambda: sampler_arguments("exact", iter([]), 2, 0, 1), "map-style"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(UserError, match=words):
        make()


@pytest.mark.parametrize("name", ["distributed", "weighted", "blocks", "buckets", "exact"])
def test_each_name_builds_a_loader(name):
    dataset = TensorDataset(torch.arange(50))
    dataset.targets = dataset.lengths = torch.arange(50) % 3
    subset = Subset(dataset, range(10, 50))
    loader = DataLoader(subset, **sampler_arguments(name, subset, 4, 1, 2))
    assert [len(batch) for (batch,) in loader] == [4] * 5


def test_a_sum_without_a_job_is_the_value():
    assert sum_over_ranks(torch.tensor(1.5), 2**40 + 1) == [1.5, 2**40 + 1]
