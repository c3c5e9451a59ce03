"""An audit as text."""

from collections import defaultdict

from ddp_bench import units
from ddp_bench.schema.audit import Audit


def audit_text(audit: Audit) -> str:
    steps = ["unknown" if count is None else str(count) for count in audit.steps_by_rank]
    lines = [
        f"{audit.dataset}: {units.count(audit.world_size, 'rank')}, "
        f"{units.count(audit.num_workers, 'worker')} a rank; "
        f"steps an epoch: {', '.join(steps if len(set(steps)) > 1 else steps[:1])}"
    ]
    lines += audit.notes
    for finding in audit.findings:
        lines += [
            "",
            f"{finding.severity} {finding.kind}: {finding.message}",
            f"  Example: {finding.example}",
            f"  Remedy:  {finding.remedy}",
        ]
    kinds_by_reason = defaultdict(list)
    for gap in audit.unchecked:
        kinds_by_reason[gap.reason].append(gap.kind)
    if kinds_by_reason:
        lines += ["", "Not checked, or only in part:"]
        lines += [f"  {', '.join(kinds)}: {reason}" for reason, kinds in kinds_by_reason.items()]
    errors = sum(finding.severity == "error" for finding in audit.findings)
    total = (
        f"{units.count(errors, 'error')}, {units.count(len(audit.findings) - errors, 'warning')}."
    )
    return "\n".join([*lines, "", total])
