"""Does every rank get the data it should? The document that `audit --json` prints."""

from typing import Literal

from ddp_bench.base.records.base import QuotedText, Record

Kind = Literal[
    "overlap",
    "padding",
    "missing",
    "uneven_steps",
    "same_order",
    "stale_epoch",
    "worker_duplicates",
    "idle_workers",
    "same_augmentation",
    "nondeterministic",
    "imbalance",
    "unreadable",
]
Severity = Literal["error", "warning"]


class AuditFinding(Record):
    """One fault that the audit found, with an example of it and its remedy."""

    kind: Kind
    severity: Severity
    count: int  # of what the message names: samples, steps, workers or ranks
    message: str
    example: str
    remedy: str


class Unchecked(Record):
    """A check that could not be made, or only in part."""

    kind: Kind
    reason: QuotedText


class Audit(Record):
    """The result of an audit: the faults found, and the checks that could not run."""

    format: int = 1
    dataset: str  # as the user named it, or its class
    world_size: int
    num_workers: int  # on the first rank
    steps_by_rank: tuple[int | None, ...]  # None: it was not read to its end
    findings: tuple[AuditFinding, ...] = ()  # errors first
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    strict: bool = False  # a check that did not run fails the audit
    allowed: tuple[Kind, ...] = ()  # these never fail it

    @property
    def ok(self) -> bool:
        """No finding is an error and, if `strict`, every check ran. `allowed` kinds are exempt."""
        errors = {finding.kind for finding in self.findings if finding.severity == "error"}
        gaps = {gap.kind for gap in self.unchecked if self.strict}
        return (errors | gaps) <= set(self.allowed)
