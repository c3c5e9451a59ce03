"""Compares figures that were stored at different times."""

import math
from collections.abc import Mapping
from pathlib import Path

from ddp_bench.analysis.estimates.ratios import Estimate, unpaired_ratio
from ddp_bench.base.records.comparison import CaseComparison, Metric
from ddp_bench.base.records.figures import StoredCase, StoredResults
from ddp_bench.checks.compare.read_stored import read_results
from ddp_bench.checks.compare.verdicts import RISK, MetricRatio, judge

_DRIFT_NOTE = "These were measured at different times, so any drift of the machine is in the ratio."


def is_stored(name: str) -> bool:
    """Whether an argument of `compare` names stored results, and not a pipeline to run."""
    return name.endswith(".json") or (Path(name) / "run.json").is_file()


def compare_files(
    base_name: str, new_name: str, margin: float
) -> tuple[list[CaseComparison], list[str]]:
    """Compares each case that both files have, and names those that one lacks.

    Also returns notes.
    """
    base = read_results(base_name)
    new = read_results(new_name)
    if base.kind != new.kind:
        return [_incomparable("all", f"the base is {base.kind} and the new one {new.kind}")], []
    if other := _differences(base.hardware, new.hardware):
        return [_incomparable("all", f"the hardware differs: {other}")], []
    notes = [_DRIFT_NOTE]
    if other := _differences(base.software, new.software):
        notes.append(f"The software differs: {other}.")

    matched = [(case, match) for case in base.cases if (match := _matching(case, new))]
    matched = [(case, match) for case, match in matched if not (case.skipped and match.skipped)]
    cases = [_compare(*pair, base, new, margin, RISK / len(matched)) for pair in matched]
    covered = [case.workload for case, _ in matched]
    # A case that only one side has makes the result incomparable, unless it was never needed.
    for mine, theirs, lacking in ((base, new, "new"), (new, base, "base")):
        for case in mine.cases:
            excused = case.skipped or (case.optional and case.workload in covered)
            if not excused and not _matching(case, theirs):
                cases.append(_incomparable(case.name, _why_missing(case, theirs, lacking)))
    # Drop the duplicates that looking from both sides has made.
    cases = list({(case.name, case.reason, case.changes): case for case in cases}.values())
    return cases or [_incomparable("all", "they hold no measured case")], notes


def _matching(case: StoredCase, others: StoredResults) -> StoredCase | None:
    same = (o for o in others.cases if (o.name, o.workload) == (case.name, case.workload))
    return next(same, None)


def _why_missing(case: StoredCase, others: StoredResults, lacking: str) -> str:
    """Explains why a case has no match, by how it differs from the nearest one."""

    def distance(other: StoredCase) -> tuple[int, bool]:
        apart = sum(other.workload.get(key) != value for key, value in case.workload.items())
        return apart, other.name != case.name

    # A test that is gone is not a changed form of some other test.
    similar = [o for o in others.cases if o.name == case.name or "dataset" in o.workload]
    if nearest := min(similar, key=distance, default=None):
        base, new = (case, nearest) if lacking == "new" else (nearest, case)
        if other := _differences(base.workload, new.workload):
            return f"the workload differs: {other}"
    return f"it is missing from the {lacking} results"


def _compare(
    before: StoredCase,
    after: StoredCase,
    base: StoredResults,
    new: StoredResults,
    margin: float,
    risk: float,
) -> CaseComparison:
    """Judges one case on each figure that both sides have."""
    if before.figures and after.failure and not after.skipped:
        reason = f"the new version did not run: {after.failure}"
        return CaseComparison(name=after.name, verdict="regressed", reason=reason)
    for role, case in (("base", before), ("new", after)):
        if not case.figures:
            why = case.failure or "it was never measured"
            return _incomparable(case.name, f"the {role} version did not run: {why}")
    evidence = {}
    for metric in before.figures:
        if metric in after.figures:
            old = _estimate(before, metric, base)
            present = _estimate(after, metric, new)
            evidence[metric] = MetricRatio(old.value, present.value, unpaired_ratio(old, present))
    measured_s = (before.seconds or 0) + (after.seconds or 0)
    return judge(after.name, evidence, margin, risk, measured_s=measured_s)


def _estimate(case: StoredCase, metric: Metric, results: StoredResults) -> Estimate:
    """A figure with its error. A trial has few observations, so it borrows the others' scatter."""
    figure = case.figures[metric]
    pooled_cases = results.cases if "dataset" in case.workload else (case,)
    known = [
        (found.spread, found.count - 1)
        for other in pooled_cases
        if (found := other.figures.get(metric)) and found.spread is not None
    ]
    if not (freedom := sum(count for _, count in known)):
        return Estimate(figure.value)
    pooled = math.sqrt(sum(spread**2 * count for spread, count in known) / freedom)
    error = max(pooled, figure.spread or 0) / math.sqrt(figure.count)
    return Estimate(figure.value, error, freedom)


def _differences(base: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Lists the values that differ, as text. It is empty if none does."""
    return "; ".join(
        f"{key} {base.get(key, 'unknown')} against {new.get(key, 'unknown')}"
        for key in {**base, **new}
        if base.get(key) != new.get(key)
    )


def _incomparable(name: str, reason: str) -> CaseComparison:
    return CaseComparison(name=name, verdict="incomparable", reason=reason)
