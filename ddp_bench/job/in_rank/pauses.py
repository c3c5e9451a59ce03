"""Tells training steps from pauses: checkpoints, validation, compiling.

All the time between two requests for a batch looks like a step. A pause is such a gap that is far
longer than the recent ones, or somewhat longer and known to hold a `torch.save` or another loader.
"""

import numpy as np

from ddp_bench.base.records.trace import Array

FETCH_ONLY_S = 1e-3  # a shorter gap may be a loop that fetches several batches before it computes
LEAST_PAUSE_S = 0.1
_HISTORY = 512  # the recent steps that a step is judged against
_PAUSE_FACTOR = 3.0  # a pause takes so many times a long step
_INTERRUPTED_FACTOR = 1.25  # or only so many, if a save or another loader was seen in it
_LONGEST_RHYTHM = 16  # long steps that come this often are the loop's own, such as a device sync
_LONGEST_WINDOW = 128  # the most batches that a loop is believed to fetch together


class PauseFinder:
    """Judges each step against the recent steps of the same loader."""

    def __init__(self) -> None:
        self._steps_s = np.empty(0)
        self._interrupted = np.empty(0, bool)
        self.fetch_batches = 1  # how many batches the loop fetches before it computes
        self.usual_s = 0.0  # the mean of the steps that compute

    def find(self, steps_s: Array, interrupted: Array) -> Array:
        """For each step, the seconds of it that were a pause."""
        kept = max(_HISTORY, len(steps_s))
        self._steps_s = np.concatenate([self._steps_s, steps_s])[-kept:]
        self._interrupted = np.concatenate([self._interrupted, interrupted])[-kept:]
        recent_s = self._steps_s
        flags = self._interrupted
        if flags.mean() > 2 / 3:  # two loaders that are read together
            interrupted = np.zeros_like(interrupted)
        else:
            recent_s = np.where(flags, np.nan, recent_s)

        # If most steps take no time, the loop may fetch several batches for each real step.
        typical_s = _quantile(recent_s, 0.4)
        windows = _rhythm(recent_s > 2 * FETCH_ONLY_S) if typical_s < FETCH_ONLY_S else 0
        self.fetch_batches = windows if 1 < windows <= _LONGEST_WINDOW else 1
        if self.fetch_batches > 1:
            recent_s = recent_s[recent_s > 2 * FETCH_ONLY_S]
        # Find what a long but ordinary step takes. Outliers that come regularly are ordinary.
        long_s = _quantile(recent_s, 0.9)
        outliers = recent_s > _limit_s(long_s)
        if 0 < _rhythm(outliers) <= _LONGEST_RHYTHM:
            long_s = _quantile(recent_s[outliers], 0.5)

        self.usual_s = float(recent_s[recent_s <= _limit_s(long_s)].mean())
        limits_s = np.where(interrupted, _INTERRUPTED_FACTOR * long_s, _limit_s(long_s))
        return np.where(steps_s > limits_s, steps_s - self.usual_s, 0.0)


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
