"""What a running job has shown at one setting, and how two such readings compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ddp_bench.analysis.search.pick import SPARE
from ddp_bench.base.records.profile import Profile, Resources, pooled
from ddp_bench.base.records.settings import Settings

_FASTER = 1.005  # a costlier setting is kept if it gives this many times the rate
_AS_FAST = 0.99  # a cheaper one is kept if it holds this share of the rate
_SAME_WAIT = 0.005  # waits that differ by less than this share of the time are the same
_SHORT_S = 2.0  # a shorter reading may have missed the rare slow batches
_SURE_GAIN = 0.06  # a gain of this share is believed however noisy the job is
_OTHER_COSTS = 1.6  # if a batch's time changes by this factor, the job itself has changed


@dataclass(frozen=True)
class JobReading:
    """The measurement of some consecutive steps of the whole job, at one setting."""

    settings: Settings
    batches: int  # on each rank
    seconds: float
    error: float  # the standard error of the rate, as a share of it
    wait: float  # the share of the time that some rank spent waiting for data, at most
    profile: Profile | None
    resources: Resources

    @property
    def rate(self) -> float:
        return self.batches / self.seconds

    @property
    def typical_batch_s(self) -> float:
        """The time to make a batch, stalls apart."""
        profile = self.profile
        if profile is None:
            return 0.0
        return float(np.median(profile.cpu_s + profile.wait_s) + profile.slower_wait_s.max())

    @property
    def stall_s(self) -> float:
        """What rare slow batches add to the mean batch."""
        profile = self.profile
        return profile.making_s - profile.without_stalls().making_s if profile else 0.0

    @property
    def headroom(self) -> float:
        """The share of the best rate that is lost, where the step and the cores set the best."""
        resources = self.resources
        floor_s = self.resources.step_s
        if profile := self.profile:
            floor_s = max(floor_s, (profile.all_cpu_s + resources.step_cpu_s) / resources.cores)
            floor_s += profile.making_s / (resources.epoch_batches or math.inf)
        return 1 - self.rate * floor_s

    @property
    def workers_needed(self) -> int:
        """The workers that this rate keeps busy, by Little's law, with a fifth to spare."""
        if self.profile is None:
            return self.settings.num_workers
        return max(1, math.ceil(SPARE * self.rate * self.profile.making_s))

    @property
    def cpu_share(self) -> float:
        """The share of a busy worker's time on the CPU. For the rest it waits, as for storage."""
        if (profile := self.profile) is None:
            return 0.0
        return min(1.0, (profile.mean_cpu_s + profile.send_s) / max(profile.making_s, 1e-9))


def merged(readings: Sequence[JobReading]) -> JobReading:
    """Combines several readings at one setting into one."""
    last = readings[-1]
    lengths = [reading.seconds for reading in readings]
    if len(readings) == 1:
        return last
    batches = [reading.batches for reading in readings]
    batch_s = np.divide(lengths, batches)
    # The error is the larger of what each reading claims and what their scatter shows.
    within = math.hypot(*(reading.error * reading.seconds for reading in readings)) / sum(lengths)
    between = float(batch_s.std(ddof=1) / batch_s.mean()) / math.sqrt(len(readings))
    # Only profiles that cover the same number of ranks can be pooled.
    ranks = last.profile and len(last.profile.slower_cpu_s)
    profiles = [r.profile for r in readings if r.profile and len(r.profile.slower_cpu_s) == ranks]
    step = {
        name: float(np.average([getattr(r.resources, name) for r in readings], weights=batches))
        for name in ("step_s", "step_cpu_s")
    }
    return JobReading(
        settings=last.settings,
        batches=sum(batches),
        seconds=sum(lengths),
        error=max(within, between),
        wait=float(np.average([reading.wait for reading in readings], weights=lengths)),
        profile=pooled(profiles) if profiles else None,
        resources=replace(last.resources, step_s=step["step_s"], step_cpu_s=step["step_cpu_s"]),
    )


def is_cheaper(one: Settings, other: Settings) -> bool:
    """Whether `one` asks less of the machine: fewer workers, and then less memory."""
    return one.cost < other.cost


def is_other_job(new: JobReading, old: JobReading) -> bool:
    """Whether a batch's cost has changed by more than the change of workers could explain."""
    if not (new.profile and old.profile):
        return False
    # Adding 2 ms keeps the noise of very quick batches from counting as a change.
    ratio = (new.typical_batch_s + 2e-3) / (old.typical_batch_s + 2e-3)
    crowding = max(1, new.settings.num_workers) / max(1, old.settings.num_workers)
    return not min(1, crowding) / _OTHER_COSTS < ratio < max(1, crowding) * _OTHER_COSTS


def is_better(new: JobReading, old: JobReading, final: bool) -> bool | None:
    """Whether to keep the new setting. None, unless `final`, while noise could decide it."""
    ratio = new.rate / old.rate
    noise = 2 * math.hypot(new.error, old.error)
    cheaper = is_cheaper(new.settings, old.settings)
    if cheaper and new.wait <= _SAME_WAIT:
        return True  # a loader that nobody waits for has not slowed the job: the step has drifted
    if not cheaper and old.seconds < _SHORT_S and new.stall_s > 2 * old.stall_s:
        ratio *= 1 + (new.stall_s - old.stall_s) * old.rate  # it was too short to meet a stall
    needed = _AS_FAST if cheaper else _FASTER
    if abs(math.log(ratio / needed)) > noise:
        return ratio >= needed
    if not final:
        return None
    # In doubt the cheaper setting wins, by a margin that grows with the workers that it saves,
    # unless the job waits twice as long with it.
    lean, rich = (new, old) if cheaper else (old, new)
    if lean.wait > 2 * rich.wait + _SAME_WAIT:
        return ratio >= _FASTER
    doublings = math.log2((rich.settings.queued_batches + 1) / (lean.settings.queued_batches + 1))
    margin = min(0.75 * noise, _SURE_GAIN) * min(1.0, abs(doublings))
    return ratio >= needed * (1 - margin / 3 if cheaper else 1 + margin)
