"""Intervals for rates that were each observed only a few times."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import variance

_BORROWED_DEGREES = 4  # the most weight that other settings' scatter gets


@dataclass(frozen=True)
class Scatter:
    """The variance of the logarithm of a rate, from one observation to the next."""

    variance: float = 0.0
    degrees: int = 0

    @classmethod
    def pooled(cls, groups: Iterable[Sequence[float]]) -> "Scatter":
        """Pools the scatter within each group of rates. A group is one setting's observations."""
        repeated = [group for group in groups if len(group) > 1]
        degrees = sum(len(group) - 1 for group in repeated)
        squares = sum(variance(map(math.log, group)) * (len(group) - 1) for group in repeated)
        return cls(squares / degrees, degrees) if degrees else cls()

    def without(self, group: Sequence[float]) -> "Scatter":
        """The scatter of the other groups that were pooled."""
        own = Scatter.pooled([group])
        degrees = self.degrees - own.degrees
        squares = max(0.0, self.variance * self.degrees - own.variance * own.degrees)
        return Scatter(squares / degrees, degrees) if degrees else Scatter()


def interval(
    centre: float, rates: Sequence[float], others: Scatter | None = None
) -> tuple[float, float] | None:
    """A 95% t-interval. Two observations can agree by chance, so their scatter is blended with
    that of the other settings in the run (Smyth's moderated t). None if nothing was repeated."""
    own = Scatter.pooled([rates])
    others = others or Scatter()
    borrowed = min(others.degrees, _BORROWED_DEGREES)
    if not (degrees := own.degrees + borrowed):
        return None
    from scipy.special import stdtrit  # slow to import, and `run` has no intervals

    blended = (own.variance * own.degrees + others.variance * borrowed) / degrees
    factor = math.exp(stdtrit(degrees, 0.975) * math.sqrt(blended / len(rates)))
    return centre / factor, centre * factor
