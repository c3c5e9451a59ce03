"""Tells training steps from pauses: checkpoints, validation, compiling.

All the time between two requests for a batch looks like a step. A pause is such a gap that is far
longer than the recent ones, or somewhat longer and known to hold a `torch.save` or another loader.
"""

import numpy as np

from ddp_bench.base.records.trace import Array

FETCH_ONLY_S = 1e-3  # a shorter gap may be a loop that fetches several batches before it computes
LEAST_PAUSE_S = 0.1
_COMPUTES_S = 2 * FETCH_ONLY_S  # a gap that is longer than this certainly holds a real step
_HISTORY = 512  # the recent steps that a step is judged against
_PAUSE_FACTOR = 3.0  # a pause takes so many times a long step
_INTERRUPTED_FACTOR = 1.25  # or only so many, if a save or another loader was seen in it
_NEARLY_ALL = 2 / 3  # if more of the steps are interrupted, that is just how the loop works
_LONGEST_RHYTHM = 16  # long steps that come this often are the loop's own, such as a device sync
_MOST_FETCHED = 128  # the most batches that a loop is believed to fetch together


class PauseFinder:
    """Judges each step against the recent steps of the same loader.

    A step is *interrupted* if the script called `torch.save` or read another loader during it.
    """

    def __init__(self) -> None:
        self._history_s = np.empty(0)
        self._history_interrupted = np.empty(0, bool)
        self.fetch_batches = 1  # how many batches the loop fetches before it computes
        self.usual_s = 0.0  # the mean of the steps that compute

    def find(self, steps_s: Array, interrupted: Array) -> Array:
        """Returns, for each new step, the seconds of it that were a pause.

        It also brings `fetch_batches` and `usual_s` up to date.
        """
        kept = max(_HISTORY, len(steps_s))
        self._history_s = np.concatenate([self._history_s, steps_s])[-kept:]
        self._history_interrupted = np.concatenate([self._history_interrupted, interrupted])[-kept:]

        if self._history_interrupted.mean() > _NEARLY_ALL:
            # The loop reads two loaders together, so being interrupted says nothing of a step.
            interrupted = np.zeros_like(interrupted)
            ordinary_s = self._history_s
        else:  # NaN leaves a step out, and keeps the spacing of the others
            ordinary_s = np.where(self._history_interrupted, np.nan, self._history_s)

        self.fetch_batches = _batches_fetched_together(ordinary_s)
        computing_s = ordinary_s[ordinary_s > _COMPUTES_S] if self.fetch_batches > 1 else ordinary_s
        long_s = _long_ordinary_step_s(computing_s)
        self.usual_s = float(computing_s[computing_s <= _limit_s(long_s)].mean())

        limits_s = np.where(interrupted, _INTERRUPTED_FACTOR * long_s, _limit_s(long_s))
        return np.where(steps_s > limits_s, np.maximum(0.0, steps_s - self.usual_s), 0.0)


def _batches_fetched_together(steps_s: Array) -> int:
    """How many batches the loop takes for each real step: 4 for gaps of 0, 0, 0, 200 ms, 0, ...

    Such a loop fetches two or more, so at least half of its gaps take no time. The test is for
    40% of them, to allow for noise.
    """
    if _quantile(steps_s, 0.4) >= FETCH_ONLY_S:
        return 1
    batches = _rhythm(steps_s > _COMPUTES_S)
    return batches if 1 < batches <= _MOST_FETCHED else 1


def _long_ordinary_step_s(steps_s: Array) -> float:
    """What a long but ordinary step takes. Outliers that come often and regularly are ordinary."""
    long_s = _quantile(steps_s, 0.9)
    outliers = steps_s > _limit_s(long_s)
    if 0 < _rhythm(outliers) <= _LONGEST_RHYTHM:
        return _quantile(steps_s[outliers], 0.5)
    return long_s


def _limit_s(long_step_s: float) -> float:
    """The length from which a step is a pause."""
    return max(_PAUSE_FACTOR * long_step_s, long_step_s + LEAST_PAUSE_S)


def _rhythm(marked: Array) -> int:
    """The usual number of steps from one marked step to the next; 0 with fewer than three."""
    positions = np.flatnonzero(marked)
    return int(_quantile(np.diff(positions), 0.5)) if len(positions) >= 3 else 0


def _quantile(values: Array, share: float) -> float:
    """The value at this share of the sorted values, leaving out NaN."""
    ordered = np.sort(values[~np.isnan(values)])
    return float(ordered[int(share * (len(ordered) - 1))])
