"""A period is a few seconds of one rank's loop. Several give a `Profile` and `Resources`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ddp_bench.analysis.estimates.tokens import TokenSums
from ddp_bench.base.records.profile import Profile, Resources, pooled
from ddp_bench.base.records.stacks import LoaderStacks
from ddp_bench.base.records.trace import Array, Trace

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from ddp_bench.base.records.settings import Settings

_EPOCHS_PROFILED = 6  # only the latest epochs go into a profile


class SettingsValues(NamedTuple):
    """The four settings as a plain tuple, for a rank that is only watched.

    `Settings` needs pydantic, whose import would be half of what watching adds to the job's start.
    """

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool

    @classmethod
    def of(cls, owner: DataLoader[Any] | Settings) -> SettingsValues:
        flags = bool(owner.persistent_workers), bool(owner.pin_memory)
        return cls(int(owner.num_workers), owner.prefetch_factor, *flags)

    def settings(self) -> Settings:
        from ddp_bench.base.records.settings import Settings

        return Settings.of(*self)


class Sums(NamedTuple):
    """What the live figures of some batches are worked out from."""

    samples: float
    wait_s: float
    seconds: float
    tokens: float = 0.0
    positions: float = 0.0  # 0 unless the batches are token sequences


@dataclass
class LateSteps:
    """The optimizer's steps after an epoch's last batch, from a wrapper's buffer or a replay."""

    values: SettingsValues
    began: float  # time.monotonic()
    steps: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Period:
    """Consecutive batches of one loader, within one epoch and at one setting."""

    values: SettingsValues
    began: float  # time.monotonic()
    ended: float
    first_batch: int  # batches that the loader gave before, over all epochs
    samples: int
    wait_s: float
    step_s: float  # without pauses
    started_s: float | None  # how long iter() took, if the period starts an epoch
    ends_epoch: bool
    step_cpu_s: float  # of all threads
    receive_cpu_s: float  # of the loop's thread, while it waited
    fetch_batches: int
    epoch_batches: int | None
    batch_bytes: int
    trains: bool

    # One entry for each batch. Times are in seconds from `began`.
    arrived_s: Array
    stepped_s: Array
    pauses_s: Array  # the part of the step that was a checkpoint, validation or compiling
    queued_s: Array  # the part in which the step's threads waited for a core
    was_ready: Array  # before the loop asked for it; known only for an adaptive loader
    records: Array  # BATCH_RECORD, for those that were recorded; times are time.monotonic()

    first_draw_s: float = 0.0  # in the sampler, if the period starts an epoch
    draws_s: float = 0.0  # in the sampler, for the other batches
    first_update: int | None = None  # the number of the first batch that an optimizer stepped on
    stacks: LoaderStacks | None = None  # under `run`

    @cached_property
    def settings(self) -> Settings:
        return self.values.settings()

    @property
    def batches(self) -> int:
        return len(self.arrived_s)

    @property
    def seconds(self) -> float:
        return self.wait_s + self.step_s

    @property
    def start_s(self) -> float | None:
        """The wait for an epoch's first batch, which is part of `wait_s`."""
        return None if self.started_s is None else float(self.arrived_s[0])

    @property
    def waits_s(self) -> Array:
        return np.asarray(self.arrived_s - np.append(0.0, self.stepped_s[:-1]))

    @property
    def steps_s(self) -> Array:
        return np.asarray(self.stepped_s - self.arrived_s - self.pauses_s)

    def numbered_records(self) -> Array:
        """A copy of the records, in which `batch` counts over all epochs."""
        records = self.records.copy()
        records["batch"] += self.first_batch
        return records

    @property
    def sums(self) -> Sums:
        tokens = TokenSums.of(self.records)
        counts = tokens.over(self.batches) if tokens.are_known else (0.0, 0.0)
        return Sums(self.samples, self.wait_s, self.seconds, *counts)

    def part(self, start: int, stop: int) -> Period:
        """The batches from `start` up to `stop`, with their share of the sums."""
        if stop - start == self.batches:
            return self
        kept = slice(start, stop)
        share = (stop - start) / self.batches
        cut_s = float(self.stepped_s[start - 1]) if start else 0.0
        is_end = stop == self.batches
        records = self.records[(self.records["batch"] >= start) & (self.records["batch"] < stop)]
        records["batch"] -= start
        return replace(
            self,
            began=self.began + cut_s,
            ended=self.ended if is_end else self.began + float(self.stepped_s[stop - 1]),
            first_batch=self.first_batch + start,
            samples=round(self.samples * share),
            wait_s=float(self.waits_s[kept].sum()),
            step_s=float(self.steps_s[kept].sum()),
            started_s=None if start else self.started_s,
            ends_epoch=self.ends_epoch and is_end,
            step_cpu_s=self.step_cpu_s * share,
            receive_cpu_s=self.receive_cpu_s * share,
            first_draw_s=0.0 if start else self.first_draw_s,
            draws_s=self.draws_s * share,
            arrived_s=self.arrived_s[kept] - cut_s,
            stepped_s=self.stepped_s[kept] - cut_s,
            pauses_s=self.pauses_s[kept],
            queued_s=self.queued_s[kept],
            was_ready=self.was_ready[kept],
            records=records,
        )


def metrics_of(by_rank: Sequence[Sums], workers: int) -> dict[str, float]:
    """The figures of `ddp_bench.metrics()` and TensorBoard, over these ranks."""
    figures = {
        "data/wait": sum(rank.wait_s / rank.seconds for rank in by_rank) / len(by_rank),
        "data/samples_per_s": sum(rank.samples / rank.seconds for rank in by_rank),
        "data/num_workers": workers,
    }
    if positions := sum(rank.positions for rank in by_rank):
        figures["data/tokens_per_s"] = sum(rank.tokens / rank.seconds for rank in by_rank)
        figures["data/padding"] = 1 - sum(rank.tokens for rank in by_rank) / positions
    return figures


def profile_of_periods(by_rank: Sequence[Sequence[Period]]) -> Profile | None:
    """Works out a batch's costs from each rank's periods at one setting.

    None if no batch's costs were recorded.
    """
    # A rank that is only watched never needs this module.
    from ddp_bench.analysis.estimates.profile import profile_of

    settings = by_rank[0][-1].settings
    latest_first = (_telling_stretches(periods)[::-1][:_EPOCHS_PROFILED] for periods in by_rank)
    profiles = []
    for stretches in zip(*latest_first, strict=False):
        # A stretch from mid-epoch shows no start of workers, just as with persistent ones.
        starts = all(stretch[0].started_s is not None for stretch in stretches)
        timed = settings if starts else settings.model_copy(update={"persistent_workers": True})
        if profile := profile_of([_trace(stretch) for stretch in stretches], timed):
            profiles.append(profile)
    return pooled(profiles) if profiles else None


def resources_of(by_rank: Sequence[Sequence[Period]], cores: float, sharing: int = 1) -> Resources:
    """Describes the step and the cores.

    The step is as long as it would be with a core always free.
    """
    periods = [period for own in by_rank for period in own]
    step_s = unhindered_step_s(by_rank)
    step_cpu_s = sum(p.step_cpu_s for p in periods) / sum(p.batches for p in periods)
    return Resources(
        cores=cores,
        sharing=sharing,
        epoch_batches=periods[-1].epoch_batches,
        step_s=step_s,
        step_cpu_s=step_cpu_s,
        fetch_batches=periods[-1].fetch_batches,
    )


def unhindered_step_s(by_rank: Sequence[Sequence[Period]], queued: bool = False) -> float:
    """The mean step without the wait for other ranks and, unless `queued`, for a core.

    At each batch the last rank to arrive waits for nobody, so the shortest step is the true one.
    """
    numbers = []
    steps_s = []
    for periods in by_rank:
        numbers.append(np.concatenate([p.first_batch + np.arange(p.batches) for p in periods]))
        steps_s.append(np.concatenate([p.steps_s - (0 if queued else p.queued_s) for p in periods]))
    # Compare the ranks batch by batch, where they have the same batches.
    shared = set.intersection(*(set(own.tolist()) for own in numbers))
    aligned = [
        own_s[np.isin(own, list(shared))] for own, own_s in zip(numbers, steps_s, strict=True)
    ]
    if not shared or any(len(own_s) != len(shared) for own_s in aligned):
        return max(0.0, min(float(own_s.mean()) for own_s in steps_s))
    return max(0.0, float(np.min(aligned, axis=0).mean()))


def _telling_stretches(periods: Sequence[Period]) -> list[list[Period]]:
    """The stretches that go on past each worker's first batch, or all if there is no such stretch.

    A worker's first batch bears its start. With no later batch to compare it with, that start would
    pass for the cost of every batch.
    """
    stretches = _stretches(periods)
    workers = max(1, periods[-1].values.num_workers)
    longer = [each for each in stretches if sum(period.batches for period in each) > workers]
    return longer or stretches


def _stretches(periods: Sequence[Period]) -> list[list[Period]]:
    """Splits the periods into unbroken stretches: at each epoch's start, and where some are
    missing.
    """
    stretches: list[list[Period]] = []
    for period in periods:
        if not stretches or period.started_s is not None or period.began != stretches[-1][-1].ended:
            stretches.append([])
        stretches[-1].append(period)
    return stretches


def _trace(periods: Sequence[Period]) -> Trace:
    """Joins an unbroken stretch of periods into a `Trace`, as a sweep's run would have made."""
    first = periods[0]
    records = []
    origin = first.began + first.first_draw_s  # so that it does not count as the workers' start too
    for period in periods:
        own = period.records.copy()
        records.append(own)
        own["batch"] += period.first_batch - first.first_batch
        own["start_s"] -= origin
        own["end_s"] -= origin
    return Trace(
        started_s=max(0.0, (first.started_s or 0.0) - first.first_draw_s),
        sampler_s=first.first_draw_s,
        draws_s=sum(period.draws_s for period in periods),
        arrived_s=np.concatenate([p.arrived_s + (p.began - origin) for p in periods]),
        stepped_s=np.concatenate([p.stepped_s + (p.began - origin) for p in periods]),
        ended_s=periods[-1].ended - origin,
        receive_cpu_s=sum(period.receive_cpu_s for period in periods),
        step_cpu_s=sum(period.step_cpu_s for period in periods),
        shm_bytes=0,
        batch_bytes=first.batch_bytes,
        made=np.concatenate(records),
    )
