"""Collects one rank's steps at one setting until they are enough to tell the job's rate."""

import math
from dataclasses import dataclass

import numpy as np

from ddp_bench.base.records.settings import Settings
from ddp_bench.job.in_rank.periods import Period

_SHORT_EPOCH_S = 1.5  # shorter epochs are measured whole
# So are those up to this length, if the queue holds a third of their batches.
_DRAINING_EPOCH_S = 10.0
_STARVED = 0.4  # a job that waits for this share of its time needs only a short measurement
_HANDOVER_S = 5e-4  # the most that taking a ready batch costs; that much is not counted as a wait
_GROUPS = 6  # the rate's error comes from the scatter between so many parts of the window
_ASSUMED_SCATTER = 0.03  # where there is only one part
_LEAST_ERROR = 0.003
_KEPT_PERIODS = 64  # the latest periods that a window keeps
_KEPT_BATCHES = 50_000  # and the latest batches


@dataclass(frozen=True)
class Rate:
    """The number of batches that a rank took in some time, and how exact that rate is."""

    batches: int
    seconds: float
    error: float  # the standard error, as a share of the rate
    whole_epochs: bool  # it includes their starts


class RateWindow:
    """Collects a rank's steps at one setting, to measure its rate.

    It leaves out the batches before `valid_from`, which an earlier setting had made.
    """

    def __init__(self, settings: Settings, valid_from: int) -> None:
        self.settings = settings
        self.valid_from = valid_from
        self.periods: list[Period] = []
        self._columns = np.empty((3, 0))  # each batch's time, its wait, and its place in the epoch

    def add(self, period: Period, epoch_began: int) -> None:
        """Adds a period's valid batches. `epoch_began` is the number of its epoch's first batch."""
        numbers = period.first_batch + np.arange(period.batches)
        if (valid := numbers >= self.valid_from).any():
            times_s = period.waits_s + period.steps_s
            times_s[-1] += max(0.0, period.seconds - times_s.sum())  # the epoch's end
            # No setting could shorten the wait for a batch that was ready.
            waits_s = np.where(period.was_ready, 0.0, period.waits_s)
            columns = np.stack([times_s, waits_s, numbers - epoch_began])
            self._columns = np.hstack([self._columns[:, -_KEPT_BATCHES:], columns[:, valid]])
            self.periods = [*self.periods[-_KEPT_PERIODS:], period]

    @property
    def seconds(self) -> float:
        return float(self._columns[0].sum())

    @property
    def wait(self) -> float:
        """The share of the time spent waiting for workers, an epoch's first batch apart."""
        times_s, waits_s, places = self._columns
        if not (later := places > 0).any():
            return float(waits_s.sum() / times_s.sum())
        usual_s = min(_HANDOVER_S, float(np.median(waits_s))) if self.settings.num_workers else 0.0
        return max(0.0, float((waits_s[later] - usual_s).sum() / times_s[later].sum()))

    def rate(self, least_s: float) -> Rate | None:
        """Measures the rate, or returns None until there are enough steps.

        It covers whole bursts of the workers, or whole epochs where their starts matter. That takes
        at least `least_s`, unless the job is starved.
        """
        if not self.periods:
            return None
        times_s, _, places = self._columns
        last = self.periods[-1]
        burst = max(1, self.settings.num_workers)
        length = last.epoch_batches or math.inf
        starved = self.wait > _STARVED and 3 * burst <= length
        if not starved and self.seconds < least_s:
            return None
        epoch_s = length * float(times_s.mean())
        drains = length <= 3 * self.settings.queued_batches and epoch_s < _DRAINING_EPOCH_S
        if not starved and (epoch_s < _SHORT_EPOCH_S or drains or length <= burst):
            return _over_blocks(times_s, int(length), least_blocks=1, whole_epochs=True)
        block = last.fetch_batches if last.fetch_batches > 1 else burst
        least_blocks = math.ceil(max(2 * block, 2 * burst, 2 if starved else 6) / block)
        return _over_blocks(times_s[places >= burst], block, least_blocks, whole_epochs=False)


def _over_blocks(
    times_s: np.ndarray, block: int, least_blocks: int, whole_epochs: bool
) -> Rate | None:
    """The rate over the latest whole blocks of `block` steps. None with too few of them."""
    if (count := len(times_s) // block) < least_blocks:
        return None
    blocks_s = times_s[-count * block :].reshape(count, block).sum(axis=1)
    # A queue smooths the steps, so neighbouring blocks are not independent.
    groups_s = np.array([group.mean() for group in np.array_split(blocks_s, min(count, _GROUPS))])
    spread = float(groups_s.std(ddof=1) / groups_s.mean()) if count > 1 else _ASSUMED_SCATTER
    error = max(_LEAST_ERROR, spread / math.sqrt(len(groups_s)))
    return Rate(count * block, float(blocks_s.sum()), error, whole_epochs)
