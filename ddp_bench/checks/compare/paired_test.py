"""A sequential paired test: measures two versions until it is known whether one is slower."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import fmean, median
from typing import Any

from ddp_bench.analysis.estimates.ratios import paired_ratio
from ddp_bench.base.records.comparison import METRICS, CaseComparison, Pair, Reading
from ddp_bench.checks.compare.verdicts import RISK, MetricRatio, judge

_DEADLINE_SHARE = 0.4  # this share of the risk is kept for the look at the deadline
_FIRST_LOOK = 6  # the pairs after which the result is first looked at
_LARGE_SLOWDOWN = 0.25  # measuring goes on past the deadline until this slowdown is ruled out
_LAST_OVERTIME_LOOK = 56  # but not beyond so many pairs


def _is_definite(case: CaseComparison) -> bool:
    return case.verdict != "inconclusive"


def alternate(
    name: str,
    base: Callable[[], Reading],
    new: Callable[[], Reading],
    *,
    rng: random.Random | None = None,
    **how: Any,
) -> CaseComparison:
    """Runs `run_pairs` on two versions that take turns. `how` holds its other arguments."""
    orders = _orders(rng or random.Random())

    def next_pair() -> Pair:
        if next(orders):
            return Pair(base=base(), new=new())
        return Pair(new=new(), base=base())

    return run_pairs(name, next_pair, **how)


def run_pairs(
    name: str,
    next_pair: Callable[[], Pair],
    *,
    margin: float,
    deadline: float,
    risk: float = RISK,
    launch_error: float = 0.0,
    may_stop: Callable[[CaseComparison], bool] = _is_definite,
    clock: Callable[[], float] = time.monotonic,
) -> CaseComparison:
    """Measures pairs until `may_stop` says so, or another pair would pass the deadline.

    An inconclusive result passes the gate, so it runs over while a large slowdown is still
    possible. `launch_error` is a standard error that all the pairs share.

    Stopping as soon as the data look good would invalidate the interval. So they are looked at
    only at counts fixed beforehand and at the deadline, and the looks' risks add up to `risk`.
    """
    pairs: list[Pair] = []
    started = clock()
    looks = _looks()
    overtime = False
    look_at, share = next(looks)
    while True:
        pairs.append(next_pair())
        spent_s = clock() - started
        look_share = 0.0
        if len(pairs) == look_at:
            look_share = share
            look_at, share = next(looks)
        time_is_up = clock() + spent_s / len(pairs) > deadline
        if time_is_up and not overtime and len(pairs) >= _FIRST_LOOK:
            look_share += _DEADLINE_SHARE
            overtime = True
        if not look_share:
            continue
        case = _look(name, pairs, margin, risk * look_share, spent_s, launch_error, final=overtime)
        may_give_up = _rules_out_large_slowdown(case) or len(pairs) >= _LAST_OVERTIME_LOOK
        if may_stop(case) or (overtime and (may_give_up or _is_definite(case))):
            return case


def _rules_out_large_slowdown(case: CaseComparison) -> bool:
    interval = case.changes[0].interval
    return interval is not None and interval[0] >= 1 - _LARGE_SLOWDOWN


def _looks() -> Iterator[tuple[int, float]]:
    """When to look: after 6, 8, 12, 18, 26, ... pairs, each time with a share of the risk."""
    pairs = _FIRST_LOOK
    for index in count():
        yield pairs, (1 - _DEADLINE_SHARE) * 0.25 * 0.75**index
        pairs += pairs // 4 * 2


def _orders(rng: random.Random) -> Iterator[bool]:
    """Whether the base goes first. ABBA or BAAB at random, so drift and periodic load cancel."""
    while True:
        base_first = rng.random() < 0.5
        yield from (base_first, not base_first)


def _look(
    name: str,
    pairs: Sequence[Pair],
    margin: float,
    risk: float,
    spent_s: float,
    launch_error: float,
    *,
    final: bool,
) -> CaseComparison:
    """Judges the pairs so far."""
    evidence = {}
    for metric in METRICS:
        both = [(getattr(pair.base, metric), getattr(pair.new, metric)) for pair in pairs]
        if measured := [values for values in both if all(values)]:
            base, new = zip(*measured, strict=True)
            # The new figure is derived from the ratio, so that a table's columns agree.
            ratio = paired_ratio(base, new).widened(launch_error)
            evidence[metric] = MetricRatio(median(base), median(base) * ratio.value, ratio)
    case = judge(name, evidence, margin, risk, final=final, measured_s=spent_s)
    case = case.model_copy(update={"pairs": tuple(pairs)})

    # Trimming would also drop a stall that only the new version has, now and then.
    base_s = fmean(1 / pair.base.samples_per_s for pair in pairs)
    new_s = fmean(1 / pair.new.samples_per_s for pair in pairs)
    overall = base_s / new_s
    if case.verdict in ("equivalent", "improved") and overall < 1 - margin:
        reason = f"a few slow observations make the new version {1 - overall:.0%} slower in all"
        return case.model_copy(
            update={"verdict": "inconclusive", "reason": reason, "more_seconds": spent_s}
        )
    return case
