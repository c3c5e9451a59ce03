"""An audit as text."""

from collections import defaultdict

from ddp_bench.base import units
from ddp_bench.base.records.audit import Audit, Kind


def audit_text(audit: Audit) -> str:
    """The whole report: the verdict, each finding, what was not checked, and the totals."""
    steps = ["unknown" if count is None else str(count) for count in audit.steps_by_rank]
    lines = [
        _verdict(audit),
        f"{audit.dataset}: {units.count(audit.world_size, 'rank')}, "
        f"{units.count(audit.num_workers, 'worker')} a rank; "
        f"steps an epoch: {', '.join(steps if len(set(steps)) > 1 else steps[:1])}",
    ]
    lines += audit.notes
    for finding in audit.findings:
        allowed = " (allowed)" if finding.kind in audit.allowed else ""
        lines += [
            "",
            f"{finding.severity} {finding.kind}{allowed}: {finding.message}",
            f"  Example: {finding.example}",
            f"  Remedy:  {finding.remedy}",
        ]
    kinds_by_reason = defaultdict(list)
    for gap in audit.unchecked:
        kinds_by_reason[gap.reason].append(gap.kind)
    if kinds_by_reason:
        lines += ["", "Not checked, or only in part:"]
        lines += [f"  {', '.join(kinds)}: {reason}" for reason, kinds in kinds_by_reason.items()]
    return "\n".join([*lines, "", _totals(audit)])


def _verdict(audit: Audit) -> str:
    kinds = [
        f.kind for f in audit.findings if f.severity == "error" and f.kind not in audit.allowed
    ]
    if kinds:
        return f"The ranks do not get the data that they should: {', '.join(dict.fromkeys(kinds))}."
    verdict = "No error was found"
    if audit.unchecked:
        verdict += " in the checks that ran"
    if any(finding.severity == "warning" for finding in audit.findings):
        verdict += ", but see the warnings"
    return f"{verdict}."


def _totals(audit: Audit) -> str:
    """The last line, which counts the errors, the warnings and the checks that were not run."""

    def counted(kinds: list[Kind], noun: str, suffix: str = "") -> str:
        allowed = sum(kind in audit.allowed for kind in kinds)
        return units.count(len(kinds), noun) + suffix + (f" ({allowed} allowed)" if allowed else "")

    errors, warnings = (
        counted([each.kind for each in audit.findings if each.severity == severity], severity)
        for severity in ("error", "warning")
    )
    gaps = list({gap.kind for gap in audit.unchecked})
    fails = audit.strict and not set(gaps) <= set(audit.allowed)
    not_run = counted(gaps, "check", " not run") + (", which --strict fails on" if fails else "")
    return f"{errors}, {warnings}, {not_run}."
