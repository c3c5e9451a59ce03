"""Searches by measurement alone, for the fewest workers that reach the best rate."""

import math
from collections.abc import Collection, Mapping, Sequence

from ddp_bench.analysis.search.pick import TOLERANCE


def next_count(
    rates: Mapping[int, float],
    pick: int,
    saturated: Collection[int],
    allowed: Sequence[int],
    making_s: float,
    at_ceiling: bool,
) -> int | None:
    """The worker count to try next, or None when `pick` stands.

    `rates` are by worker count. `saturated` are the counts that met a limit unknown to the model,
    such as a full disk. `making_s` is a batch's time with no other under way.
    """
    good = (1 - TOLERANCE) * max(rates.values())
    below = max((count for count in rates if count < pick), default=0)
    above = min((count for count in rates if count > pick), default=None)
    fewest = max(1.0, good * making_s)  # Little's law

    def nearest(aim: float, low: float, high: float) -> int | None:
        inside = [count for count in allowed if low < count < high]
        return min(inside, key=lambda count: abs(math.log(count / aim)), default=None)

    if pick > 1.15 * (start := max(below, fewest)):
        aim = 1.15 * fewest if below < fewest else math.sqrt(start * pick)
        if found := nearest(aim, below, pick):
            return found
    if at_ceiling:
        return None
    if above is None:
        return nearest(2 * max(pick, 1), pick, math.inf)
    if above > 1.4 * pick and (pick not in saturated or rates[above] < (1 - TOLERANCE) * good):
        return nearest(math.sqrt(max(pick, 1) * above), pick, above)  # the peak may lie between
    return None
