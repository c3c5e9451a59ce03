"""Alternating two versions until it is known whether one is slower. Knows nothing of processes."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import fmean, median

from ddp_bench.regression.ratios import paired_ratio
from ddp_bench.regression.verdicts import RISK, MetricRatio, judge
from ddp_bench.schema.comparison import METRICS, CaseComparison, Pair, Reading

_FINAL_SHARE = 0.4  # of the risk, kept for the look that comes when time is up


def alternate(
    name: str,
    base: Callable[[], Reading],
    new: Callable[[], Reading],
    *,
    margin: float,
    deadline: float,
    risk: float = RISK,
    clock: Callable[[], float] = time.monotonic,
    rng: random.Random | None = None,
) -> CaseComparison:
    """Observes pairs until a verdict is certain, or another pair would pass the deadline.

    Stopping at the first good-looking moment would make any interval lie. So the data are seen
    only at counts fixed beforehand and at the deadline, and the looks' risks add up to `risk`.
    """
    pairs: list[Pair] = []
    started, looks = clock(), _looks()
    look_at, share = next(looks)
    for base_first in _orders(rng or random.Random()):
        first, second = (base(), new()) if base_first else (new(), base())
        pairs.append(Pair(base=first, new=second) if base_first else Pair(base=second, new=first))
        spent_s = clock() - started
        if clock() + spent_s / len(pairs) > deadline:
            break
        if len(pairs) == look_at:
            case = _look(name, pairs, margin, risk * share, spent_s, final=False)
            if case.verdict != "inconclusive":
                return case
            look_at, share = next(looks)
    return _look(name, pairs, margin, risk * _FINAL_SHARE, spent_s, final=True)


def _looks() -> Iterator[tuple[int, float]]:
    """After 6, 8, 12, 18, 26, ... pairs, each with its share of the risk."""
    pairs = 6
    for index in count():
        yield pairs, (1 - _FINAL_SHARE) * 0.25 * 0.75**index
        pairs += pairs // 4 * 2


def _orders(rng: random.Random) -> Iterator[bool]:
    """ABBA or BAAB by lot: drift cancels, and no periodic neighbour can keep in step."""
    while True:
        base_first = rng.random() < 0.5
        yield from (base_first, not base_first)


def _look(
    name: str, pairs: Sequence[Pair], margin: float, risk: float, spent_s: float, *, final: bool
) -> CaseComparison:
    evidence = {}
    for metric in METRICS:
        both = [(getattr(pair.base, metric), getattr(pair.new, metric)) for pair in pairs]
        if measured := [values for values in both if all(values)]:
            base, new = zip(*measured, strict=True)
            evidence[metric] = MetricRatio(median(base), median(new), paired_ratio(base, new))
    case = judge(name, evidence, margin, risk, final=final, measured_s=spent_s)
    case = case.model_copy(update={"pairs": tuple(pairs)})

    # Trimming would also drop a stall that only the new version has, now and then.
    overall = fmean(1 / pair.base.samples_per_s for pair in pairs) / fmean(
        1 / pair.new.samples_per_s for pair in pairs
    )
    if case.verdict in ("equivalent", "improved") and overall < 1 - margin:
        reason = f"a few slow observations make the new version {1 - overall:.0%} slower in all"
        return case.model_copy(
            update={"verdict": "inconclusive", "reason": reason, "more_seconds": spent_s}
        )
    return case
