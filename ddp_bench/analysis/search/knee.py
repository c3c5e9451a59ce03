"""Searches by measurement alone, for the fewest workers that reach the best rate."""

import math
from collections.abc import Collection, Mapping, Sequence

from ddp_bench.analysis.search.pick import TOLERANCE

_NEXT_STEP = 1.15  # worker counts that are closer than this ratio are not told apart
_WIDE_GAP = 1.4  # two counts that are further apart may have the peak between them


def next_count(
    rates: Mapping[int, float],
    pick: int,
    saturated: Collection[int],
    allowed: Sequence[int],
    making_s: float,
    at_ceiling: bool,
) -> int | None:
    """The worker count to try next, or None when `pick` stands.

    Args:
        rates: The batches a second that were measured at each worker count.
        pick: The fewest workers, of those measured, that come close to the best rate.
        saturated: The counts that met a limit unknown to the model, such as a disk's bandwidth.
        allowed: The counts that may be tried.
        making_s: The time to make one batch while no other is under way.
        at_ceiling: Whether some count already keeps the step busy, so that none can be faster.
    """
    good_rate = (1 - TOLERANCE) * max(rates.values())
    below = max((count for count in rates if count < pick), default=0)
    above = min((count for count in rates if count > pick), default=None)
    # One worker makes at most 1 / making_s batches a second, so no fewer than these can do.
    fewest = max(1.0, good_rate * making_s)

    def nearest(aim: float, low: float, high: float) -> int | None:
        """The allowed count between `low` and `high` that is nearest to `aim`."""
        inside = [count for count in allowed if low < count < high]
        return min(inside, key=lambda count: abs(math.log(count / aim)), default=None)

    # First look below the pick, for a cheaper count that does as well.
    start = max(below, fewest)
    if pick > _NEXT_STEP * start:
        # The fewest that could do often does, so try just above it. Once a count there has been
        # too slow, halve the gap between that one and the pick.
        aim = _NEXT_STEP * fewest if below < fewest else math.sqrt(start * pick)
        if found := nearest(aim, below, pick):
            return found

    # Then look above it, for a faster one.
    if at_ceiling:
        return None
    if above is None:
        return nearest(2 * max(pick, 1), pick, math.inf)
    # A pick that is saturated gains nothing from more workers. But if the next count is clearly
    # slower, the rate has a peak and no plateau, and the peak may lie between the two.
    # "Clearly" is twice the tolerance, of which `good_rate` already has one.
    falls_again = rates[above] < (1 - TOLERANCE) * good_rate
    if above > _WIDE_GAP * pick and (pick not in saturated or falls_again):
        return nearest(math.sqrt(max(pick, 1) * above), pick, above)
    return None
