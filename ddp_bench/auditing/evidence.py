"""What one rank saw of its loader. Content is held as 64-bit digests, one a field of a sample."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ddp_bench.schema.audit import Finding, Kind, Unchecked

Ints = NDArray[np.int64]
Verdicts = Iterator[Finding | Unchecked]


@dataclass(frozen=True)
class Draws:
    """The indices that a map-style loader's sampler gives."""

    indices: Ints  # of epoch 0; digests, where the keys are not integers
    batch_sizes: Ints
    complete: bool  # False: the sampler did not end
    positional: bool  # the indices count from 0 up to the dataset's length
    dataset_size: int | None
    subset: Ints | None  # where each position of a Subset lies in the dataset beneath
    next_epoch: Ints | None  # None: its order is that of every epoch tried
    has_set_epoch: bool
    shuffle: bool | None  # None: the sampler does not say
    resamples: bool  # it says that it draws with replacement
    repeats_across_ranks: bool  # repeated augmentation
    picks_subset: bool  # it was given the indices to use
    exact: bool
    drop_last: bool
    unit: int  # a rank's share may be rounded to a multiple of this


@dataclass(frozen=True)
class Rereads:
    """The same few samples, read over and over by each worker: [worker, read, field]."""

    free: Ints
    pinned: Ints  # with the global generators reset before every read
    repeats: int  # consecutive reads of each sample


@dataclass(frozen=True)
class Pass:
    """One run of the loader, or of its beginning."""

    fields: Ints  # [sample, field]
    step_bytes: tuple[float, ...]
    step_s: tuple[float, ...] = ()


@dataclass(frozen=True)
class Stream:
    """An iterable dataset as the job would read it, and under changed conditions."""

    natural: Pass
    workers: Ints  # that made each sample
    complete: bool
    dropped: int  # by drop_last
    floating: frozenset[int]  # fields
    generators: dict[int, dict[str, bytes]]  # by worker: the state of those that it drew from
    declared_size: int | None
    shuffle: bool
    other_seed: Pass | None = None
    next_epoch: Pass | None = None
    one_worker_size: int | None = None


@dataclass(frozen=True)
class RankEvidence:
    dataset: str
    num_workers: int
    failure: str | None = None  # the loader could not be run at all
    unchecked: tuple[Unchecked, ...] = ()
    stale_epoch: bool = False
    out_of_order: bool = False
    seeded: tuple[Pass, Pass] | None = None  # two runs from one seed, the same on every rank
    draws: Draws | None = None
    rereads: Rereads | None = None
    stream: Stream | None = None

    @property
    def steps(self) -> int | None:
        if self.draws and self.draws.complete:
            return len(self.draws.batch_sizes)
        if self.stream and self.stream.complete:
            return len(self.stream.natural.step_bytes)
        return None


def unchecked(reason: str, *kinds: Kind) -> list[Unchecked]:
    return [Unchecked(kind=kind, reason=reason) for kind in kinds]


def differing(first: Ints, second: Ints) -> Ints:
    """The places at which two sequences differ, as far as both go."""
    length = min(len(first), len(second))
    if first.shape[1:] != second.shape[1:]:
        return np.arange(length)
    unequal = first[:length] != second[:length]
    return np.flatnonzero(unequal.any(axis=1) if unequal.ndim > 1 else unequal)
