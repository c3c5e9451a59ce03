"""Decides the order in which a sweep observes its settings.

Every setting is observed once, and those that could still win are observed again, in turns.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from ddp_bench.analysis.search.pick import TOLERANCE
from ddp_bench.analysis.stats import Scatter
from ddp_bench.base.records.settings import Settings

MOST_OBSERVATIONS = 5  # of one setting
_ASSUMED_SCATTER = 0.06  # the standard deviation of a log rate, until some setting is repeated
_NEAR = 0.2  # only settings whose log rate is this near the best's say how noisy the best is


def turns(
    rates: Callable[[], Mapping[Settings, Sequence[float]]], everyone: int = 2
) -> Iterator[tuple[Settings, int]]:
    """Yields each setting with the number of its next observation.

    `rates` gives the observed rates of the settings still in the race. All get `everyone`
    observations, and contenders get more. Every other round runs backwards, so that drift favours
    none.
    """
    for wanted in range(1, MOST_OBSERVATIONS + 1):
        seen = rates()
        field = list(seen) if wanted <= everyone else _contenders(seen)
        for settings in field if wanted % 2 else reversed(field):
            if len(seen[settings]) < wanted:
                yield settings, wanted


def _contenders(rates: Mapping[Settings, Sequence[float]]) -> list[Settings]:
    """The best setting, and those that chance may have put on the wrong side of the tolerance.
    Empty once the best has been repeated and no such doubt could change the recommendation."""
    seen = {settings: values for settings, values in rates.items() if values}
    if not seen:
        return []
    means = {settings: math.log(fmean(values)) for settings, values in seen.items()}
    best = max(means, key=means.__getitem__)
    near = Scatter.pooled(
        values for settings, values in seen.items() if means[best] - means[settings] < _NEAR
    )
    spread = math.sqrt(near.variance) if near.degrees else _ASSUMED_SCATTER
    # Go from the cheapest setting up. Once one is surely good enough, no costlier one matters.
    doubtful = set()
    for settings in sorted(seen, key=lambda settings: settings.cost):
        lead = means[settings] - means[best] + TOLERANCE
        error = 2 * spread * math.sqrt(1 / len(seen[settings]) + 1 / len(seen[best]))
        if lead > error:
            break
        if settings != best and lead > -error:
            doubtful.add(settings)
    if not doubtful and len(seen[best]) >= 2:
        return []
    return [settings for settings in seen if settings == best or settings in doubtful]
