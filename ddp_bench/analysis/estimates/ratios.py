"""The ratio of two noisy figures, and how well it is known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

TRIMMED_SHARE = 0.2  # the share of the pairs that is dropped at each end
_WIDEST = 20.0  # the most half-width, as a logarithm; it keeps an interval from two runs finite


@dataclass(frozen=True)
class Estimate:
    """A positive measured figure with its uncertainty.

    `error` is the standard error of the figure's logarithm, or None if that is not known.
    """

    value: float
    error: float | None = None
    degrees_of_freedom: float = 0.0

    def widened(self, error: float) -> "Estimate":
        """Adds an independent error that more observations would not shrink."""
        if not (error and self.error):
            return self
        total = math.hypot(self.error, error)
        return Estimate(self.value, total, self.degrees_of_freedom * (total / self.error) ** 4)

    def half_width(self, risk: float) -> float | None:
        """Half the width of the confidence interval, as a logarithm."""
        if self.error is None or self.degrees_of_freedom <= 0:
            return None
        from scipy.special import stdtrit  # slow to import, and `--help` never needs it

        return min(float(stdtrit(self.degrees_of_freedom, 1 - risk / 2)) * self.error, _WIDEST)

    def interval(self, risk: float) -> tuple[float, float] | None:
        """The confidence interval, which misses the true value with probability `risk`."""
        half = self.half_width(risk)
        return None if half is None else (self.value / math.exp(half), self.value * math.exp(half))


def paired_ratio(base: Sequence[float], new: Sequence[float]) -> Estimate:
    """The trimmed mean of the pairs' log ratios, with Tukey and McLaughlin's standard error.

    Pairing cancels background load that slows both halves of a pair. Trimming drops the pairs
    during which that load changed.
    """
    logs = sorted(math.log(after / before) for before, after in zip(base, new, strict=True))
    count = len(logs)
    cut = int(TRIMMED_SHARE * len(logs))
    kept = logs[cut : count - cut]
    if count < 2:
        return Estimate(math.exp(kept[0]))
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(variance(winsorized) * (count - 1) / (len(kept) * (len(kept) - 1)))
    return Estimate(math.exp(fmean(kept)), error, len(kept) - 1)


def unpaired_ratio(base: Estimate, new: Estimate) -> Estimate:
    """The ratio of figures that were measured separately, with Welch's standard error."""
    ratio = new.value / base.value
    if (
        base.error is None
        or new.error is None
        or not (base.degrees_of_freedom and new.degrees_of_freedom)
    ):
        return Estimate(ratio)
    error = math.hypot(base.error, new.error)
    spread = base.error**4 / base.degrees_of_freedom + new.error**4 / new.degrees_of_freedom
    if spread:
        return Estimate(ratio, error, error**4 / spread)
    return Estimate(ratio, error, base.degrees_of_freedom + new.degrees_of_freedom)
