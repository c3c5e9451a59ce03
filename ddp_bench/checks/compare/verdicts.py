"""Turns ratios into verdicts: on a metric, on a case, and on a whole comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddp_bench.analysis.estimates.ratios import Estimate
from ddp_bench.base.records.comparison import CaseComparison, Change, Metric, Verdict

# The chance that any interval of a comparison misses, shared by its cases, metrics and looks.
RISK = 0.05
_RATE_SHARE = 0.6  # this share of the risk is spent on the rate,
_COST_SHARE = 0.2  # and this share on each of CPU time and memory

# A cost may always grow by this much: two launches of the same code can differ by less.
_CORES_FLOOR = 0.05
_MEMORY_FLOOR_BYTES = 32 * 2**20

_RATES = ("samples_per_s", "calls_per_s")
_WORST_FIRST = ("regressed", "incomparable", "inconclusive", "improved", "equivalent")
_NAMES = {"cpu_s_per_sample": "CPU time per sample", "peak_memory_bytes": "peak memory"}


@dataclass(frozen=True)
class MetricRatio:
    """One metric of both versions, and the estimate of their ratio."""

    base: float
    new: float
    ratio: Estimate


def judge(
    name: str,
    evidence: Mapping[Metric, MetricRatio],
    margin: float,
    risk: float,
    *,
    final: bool = True,
    measured_s: float | None = None,
) -> CaseComparison:
    """Judges one case. `evidence` has the rate first, and `final` says that no more will come."""
    base_rate = next(iter(evidence.values())).base
    changes = []
    for metric, found in evidence.items():
        floor = {
            "cpu_s_per_sample": _CORES_FLOOR / base_rate,
            "peak_memory_bytes": _MEMORY_FLOOR_BYTES,
        }.get(metric, 0.0)
        share = _RATE_SHARE if metric in _RATES else _COST_SHARE
        changes.append(_change(metric, found, max(margin, floor / found.base), risk * share, final))
    _, deciding = _decide(changes[0], changes[1:], final)
    return decided(name, changes, _more_seconds(deciding, measured_s), final)


def decided(
    name: str, changes: Sequence[Change], more_seconds: float | None, final: bool = True
) -> CaseComparison:
    """Builds a case's result from its changes, of which the rate comes first."""
    verdict, deciding = _decide(changes[0], changes[1:], final)
    return CaseComparison(
        name=name,
        verdict=verdict,
        reason=_reason(verdict, deciding, changes[1:]),
        changes=tuple(changes),
        more_seconds=more_seconds if verdict == "inconclusive" else None,
    )


def rejudged(change: Change, ratio: float, interval: tuple[float, float]) -> Change:
    """The change with another ratio, and the verdict that follows from that."""
    update = {"new": change.base * ratio, "ratio": ratio, "interval": interval}
    return _with_verdict(change.model_copy(update=update), final=True)


def worst(cases: Sequence[CaseComparison]) -> CaseComparison:
    """The case with the worst verdict, and of those the slowest."""

    def rank(case: CaseComparison) -> tuple[int, float]:
        return _WORST_FIRST.index(case.verdict), case.changes[0].ratio if case.changes else 0.0

    return min(cases, key=rank)


def _change(metric: Metric, found: MetricRatio, margin: float, risk: float, final: bool) -> Change:
    change = Change(
        metric=metric,
        base=found.base,
        new=found.new,
        ratio=found.ratio.value,
        interval=found.ratio.interval(risk),
        margin=margin,
        verdict="inconclusive",
    )
    return _with_verdict(change, final)


def _with_verdict(change: Change, final: bool) -> Change:
    """Judges one metric by where its interval lies, in units of the margin."""
    if change.interval is None:
        return change
    low, high = sorted(_gain(change, end) for end in change.interval)
    gain = _gain(change, change.ratio)
    verdict: Verdict = "inconclusive"
    if high < -1:
        verdict = "regressed"
    elif low > 1 or (final and low > 0 and gain > 1):
        verdict = "improved"
    # Once time is up it is enough that it got no worse: a gain near the margin must not fail CI.
    elif low >= -1 and (gain if final else high) <= 1:
        verdict = "equivalent"
    return change.model_copy(update={"verdict": verdict})


def _gain(change: Change, ratio: float) -> float:
    """The ratio in units of the margin: -1 is the most that it may worsen, and 1 as much better."""
    limit = 1 - change.margin if change.metric in _RATES else 1 + change.margin
    return -math.log(ratio) / math.log(limit)


def _decide(rate: Change, costs: Sequence[Change], final: bool) -> tuple[Verdict, Change]:
    """The verdict, and the metric that decided it. A cost counts only if there is no speed-up."""
    if rate.verdict in ("regressed", "improved") or rate.interval is None:
        return rate.verdict, rate
    may_be_faster = _gain(rate, rate.ratio if final else rate.interval[1]) > 1
    for cost in costs:
        if cost.verdict == "regressed" and not may_be_faster:
            return "regressed", cost
    for cost in costs:
        if rate.verdict == "equivalent" and _gain(cost, cost.ratio) < -1:
            return "inconclusive", cost
    return rate.verdict, rate


def _reason(verdict: Verdict, deciding: Change, costs: Sequence[Change]) -> str | None:
    """The clause that explains a verdict, where the rate alone does not."""
    if verdict == "improved":
        grown = [_growth(cost) for cost in costs if cost.verdict == "regressed"]
        return f"the speed has a price: {' and '.join(grown)}" if grown else None
    if deciding.interval is None:
        return "there are too few observations for an interval"
    if deciding.metric in _RATES:
        return "the interval reaches past the margin" if verdict == "inconclusive" else None
    return _growth(deciding) + ("" if verdict == "regressed" else ", which may be noise")


def _growth(cost: Change) -> str:
    return f"{_NAMES[cost.metric]} grew by {cost.ratio - 1:.0%}"


def _more_seconds(change: Change, measured_s: float | None) -> float | None:
    """Estimates the extra time until the interval clears the margin.

    An interval's width falls as the square root of the time.
    """
    if not measured_s:
        return None
    if change.interval is None:
        return 5 * measured_s
    gain = _gain(change, change.ratio)
    half_width = abs(_gain(change, change.interval[0]) - gain)
    # No time settles a change that is exactly the margin, so look no closer than half of it.
    distance = max(abs(gain + 1), 0.5)
    # Capped, since few observations widen an interval far more than their noise does.
    return measured_s * min(max((half_width / distance) ** 2 - 1, 0.5), 100)
