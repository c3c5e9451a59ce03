"""What one rank saw of its loader. A sample is kept as one 64-bit digest for each of its fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ddp_bench.base.records.audit import AuditFinding, Kind, Unchecked

Ints = NDArray[np.int64]
Verdicts = Iterator[AuditFinding | Unchecked]  # what a check yields
GeneratorStates = dict[int, dict[str, bytes]]  # by worker: the generators that it draws from

# This begins the name of a generator that is a local variable inside `__iter__`.
LOCAL = "the local generator "


@dataclass(frozen=True)
class Draws:
    """The indices that a map-style loader's sampler gives."""

    indices: Ints  # those of epoch 0, or digests where the keys are not integers
    batch_sizes: Ints
    complete: bool  # False: the sampler did not end
    positional: bool  # the indices count from 0 up to the dataset's length
    dataset_size: int | None
    subset: Ints | None  # each position of a Subset, as an index into the underlying dataset
    next_epoch: Ints | None  # None: every epoch tried had the same order
    has_set_epoch: bool
    shuffle: bool | None  # None: the sampler does not say
    resamples: bool  # it says that it draws with replacement
    repeats_across_ranks: bool  # repeated augmentation
    picks_subset: bool  # it was given the indices to use
    exact: bool
    drop_last: bool
    unit: int  # a rank's share may be rounded to a multiple of this
    sharded: int = 0  # how many of the samplers, one inside the other, each take a rank's share


@dataclass(frozen=True)
class Rereads:
    """The same few samples of a map-style dataset, read several times by each worker.

    Each table is [epoch, worker, sample, read, field], for epochs 0 and 1.
    """

    keys: tuple[int, ...] | None  # None: they are not positions in the dataset
    free: Ints  # read as the job would
    seeded: Ints  # with the global generators reset before every read
    frozen: Ints  # with every generator reset, the dataset's own too
    seeds_itself: bool  # reading a sample creates or seeds a generator


@dataclass(frozen=True)
class Pass:
    """One run of the loader, or of its beginning."""

    fields: Ints  # [sample, field]
    step_bytes: tuple[float, ...] = ()  # each batch's size
    step_s: tuple[float, ...] = ()  # and the time to read it
    workers: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # each sample's worker
    rows: "Pass | None" = None  # where a stream yields whole batches: the samples in them
    complete: bool = False  # it reached the epoch's end


@dataclass(frozen=True)
class Keys:
    """The keys of the samples that one worker of a stream read."""

    ids: Ints
    delivered: int  # how many of those samples reached a batch
    shards: int
    may_resample: bool


@dataclass(frozen=True)
class Stream:
    """An iterable dataset as the job would read it, and under changed conditions."""

    natural: Pass  # as the job would read it
    dropped: int  # the samples that drop_last left out
    floating: frozenset[int]  # the fields that hold floating-point numbers
    generators: GeneratorStates
    declared_size: int | None
    shuffle: bool
    has_set_epoch: bool
    keys: dict[int, Keys] | None  # by worker; None: not every sample has one
    next_epoch: Pass | None = None  # its beginning, from another seed
    frozen: tuple[Pass, Pass] | None = None  # twice, with every generator reset after each sample
    epoch_generators: tuple[GeneratorStates, GeneratorStates] | None = None  # of epochs 0 and 1
    one_worker_size: int | None = None  # the samples in an epoch when one worker reads it all

    @property
    def workers(self) -> Ints:
        return self.natural.workers

    @property
    def complete(self) -> bool:
        return self.natural.complete


@dataclass(frozen=True)
class RankEvidence:
    """All that one rank has found out about its loader."""

    dataset: str
    num_workers: int
    failure: str | None = None  # the loader could not be run at all
    unreadable: str | None = None  # how reading batches as the job does failed
    unchecked: tuple[Unchecked, ...] = ()
    single_reader: bool = False  # Accelerate has rank 0 read for all ranks
    model_groups: tuple[tuple[int, ...], ...] = ()  # its process groups that may share a model
    stale_epoch: bool = False
    out_of_order: bool = False
    seeded: tuple[Pass, Pass] | None = None  # two runs from one seed, the same on every rank
    draws: Draws | None = None
    rereads: Rereads | None = None
    share: Pass | None = None  # its samples of epoch 0, read only if the ranks' datasets differ
    stream: Stream | None = None

    @property
    def steps(self) -> int | None:
        """The batches in this rank's epoch, or None if that was not read to its end."""
        if self.draws and self.draws.complete:
            return len(self.draws.batch_sizes)
        if self.stream and self.stream.complete:
            return len(self.stream.natural.step_bytes)
        return None


def unchecked(reason: str, *kinds: Kind) -> list[Unchecked]:
    """Says that these kinds of check could not be made, and why."""
    return [Unchecked(kind=kind, reason=reason) for kind in kinds]


def differing(first: Ints, second: Ints) -> Ints:
    """The positions at which two sequences differ, up to the end of the shorter."""
    length = min(len(first), len(second))
    if first.shape[1:] != second.shape[1:]:
        return np.arange(length)
    unequal = first[:length] != second[:length]
    return np.flatnonzero(unequal.any(axis=1) if unequal.ndim > 1 else unequal)
