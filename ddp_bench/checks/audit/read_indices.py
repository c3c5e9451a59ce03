"""Runs a map-style loader's sampler, without reading a sample."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, RandomSampler, Subset, SubsetRandomSampler

from ddp_bench.checks.audit.conditions import samplers_of, start_epoch
from ddp_bench.checks.audit.evidence import Draws, Ints
from ddp_bench.checks.audit.fingerprints import short_digest
from ddp_bench.samplers import DistributedExactSampler

EPOCHS_TRIED = 4  # the epochs that are drawn in search of another order
EPOCHS_TRIED_IF_SHORT = 32  # a short order can come round again by chance
MIN_DRAWS = 100_000  # a sampler is endless if it gives so many more than twice the dataset


def size_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def key_batches(loader: DataLoader[Any]) -> Iterator[list[Any]]:
    """The keys of each step. With `batch_size=None`, a sampler may still yield lists."""
    for item in samplers_of(loader)[0]:
        if getattr(item, "ndim", 0):
            yield item.tolist()
        elif loader.batch_sampler is not None or isinstance(item, list | range):
            yield list(item)
        else:
            yield [item]


def read_draws(loader: DataLoader[Any]) -> Draws:
    """Draws a few epochs of indices, and notes what the samplers' attributes say of them."""
    samplers = samplers_of(loader)
    size = size_of(loader.dataset)

    def declared(*names: str) -> list[Any]:
        """The values of these attributes, on any of the samplers that have them."""
        return [getattr(s, name) for s in samplers for name in names if hasattr(s, name)]

    indices, batch_sizes, complete = _epoch(loader, 0)
    tried = EPOCHS_TRIED if len(indices) > 10_000 else EPOCHS_TRIED_IF_SHORT
    later = (_epoch(loader, epoch)[0] for epoch in range(1, tried))
    shuffles = [bool(flag) for flag in declared("shuffle") if not callable(flag)]
    shuffles += [True for sampler in samplers if isinstance(sampler, RandomSampler)]
    positional = size is not None and bool(((indices >= 0) & (indices < size)).all())
    blocks = [block for block in declared("block_size") if isinstance(block, int)]
    repeats = [count for count in declared("num_repeats", "repetitions") if isinstance(count, int)]
    batch = max([int(batch_sizes.max(initial=1)), loader.batch_size or 1])
    return Draws(
        indices=indices,
        batch_sizes=batch_sizes,
        complete=complete,
        positional=positional,
        dataset_size=size,
        subset=_subset(loader.dataset) if positional else None,
        next_epoch=next((order for order in later if not np.array_equal(order, indices)), None),
        has_set_epoch=bool(declared("set_epoch")),
        shuffle=any(shuffles) if shuffles else None,
        resamples=any(declared("replacement")),
        repeats_across_ranks=max(repeats, default=1) > 1,
        picks_subset=any(isinstance(sampler, SubsetRandomSampler) for sampler in samplers),
        exact=any(isinstance(sampler, DistributedExactSampler) for sampler in samplers),
        drop_last=any(declared("drop_last"))
        or (loader.batch_size is None and batch > 1 and bool((batch_sizes == batch).all())),
        sharded=sum(type(n) is int and n > 1 for n in declared("num_replicas", "num_processes")),
        unit=batch + max(blocks, default=1) - 1,
    )


def _epoch(loader: DataLoader[Any], epoch: int) -> tuple[Ints, Ints, bool]:
    """Draws one epoch. Returns its indices, each batch's size, and whether the sampler ended."""
    start_epoch(loader, epoch)
    size = size_of(loader.dataset) or 0
    declared_length = size_of(samplers_of(loader)[0])
    keys: list[Any] = []
    sizes: list[int] = []
    complete = True
    for batch in key_batches(loader):
        keys += batch
        sizes.append(len(batch))
        # A long epoch is followed to its declared end, unless that is a stand-in for infinity.
        within_length = len(sizes) <= (declared_length or 0) < 10**8
        if max(len(keys), len(sizes)) > 2 * size + MIN_DRAWS and not within_length:
            complete = False
            break
    # An endless sampler that declares a length has only gone on into its next epoch.
    if not complete and declared_length and declared_length < len(sizes):
        sizes = sizes[:declared_length]
        complete = True
        del keys[sum(sizes) :]
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except (TypeError, OverflowError):
        indices = np.fromiter(map(short_digest, keys), np.int64, len(keys))
    return indices, np.array(sizes, dtype=np.int64), complete


def _subset(dataset: Any) -> Ints | None:
    """A Subset's indices into the dataset at the bottom, or None for any other dataset."""
    if not isinstance(dataset, Subset):
        return None
    indices = np.asarray(dataset.indices)
    underlying = _subset(dataset.dataset)
    if indices.dtype.kind not in "iu" or len(indices) != len(dataset):
        return None
    return (indices if underlying is None else underlying[indices]).astype(np.int64)
