"""Turns every rank's evidence into the audit's result.

It calls the `judge_*` modules, each of which yields findings and checks that could not be made.
"""

from collections.abc import Sequence

import numpy as np

from ddp_bench.base import units
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.audit import Audit, AuditFinding, Unchecked
from ddp_bench.checks.audit.evidence import RankEvidence, Verdicts, differing, unchecked
from ddp_bench.checks.audit.judge_indices import judge_indices
from ddp_bench.checks.audit.judge_samples import judge_samples
from ddp_bench.checks.audit.judge_streams import judge_streams


def judge(ranks: Sequence[RankEvidence], dataset: str | None = None) -> Audit:
    """Runs every check on the ranks' evidence. Raises if some rank's loader could not be run."""
    world_size = len(ranks)
    notes = []
    if ranks[0].single_reader:
        ranks = ranks[:1]
        notes.append("Accelerate has rank 0 read for all ranks, so only its loader was checked.")
    for number, rank in enumerate(ranks):
        if rank.failure:
            raise JobFailure(f"The loader could not be read on rank {number}: {rank.failure}")
    steps = (None,) * world_size if ranks[0].single_reader else tuple(rank.steps for rank in ranks)
    if groups := _groups_that_share_batches(ranks):
        ranks = [ranks[group[0]] for group in groups]
        notes.append(
            f"The ranks form {units.count(len(groups), 'model-parallel group')} of "
            f"{len(groups[0])}, whose members get the same batches. Each group was checked as one "
            "rank."
        )
    verdicts = list(dict.fromkeys(_verdicts(ranks, is_grouped=bool(groups))))
    findings = [verdict for verdict in verdicts if isinstance(verdict, AuditFinding)]
    found = {finding.kind for finding in findings if finding.severity == "error"}
    return Audit(
        dataset=dataset or ranks[0].dataset,
        world_size=world_size,
        num_workers=ranks[0].num_workers,
        steps_by_rank=steps,
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        unchecked=tuple(v for v in verdicts if isinstance(v, Unchecked) and v.kind not in found),
        notes=tuple(notes),
    )


def _groups_that_share_batches(ranks: Sequence[RankEvidence]) -> list[tuple[int, ...]]:
    """The job's process groups of tensor or pipeline parallelism, if it has any.

    They are groups that divide the ranks among them, and whose members all read the same. Ranks
    that read the same and are in no such group are sharded wrongly.
    """
    candidates = {group for rank in ranks for group in rank.model_groups}
    alike = [
        group
        for group in candidates
        if len(group) > 1
        and max(group) < len(ranks)
        and all(_read_the_same(ranks[group[0]], ranks[other]) for other in group[1:])
    ]
    for size in sorted(set(map(len, alike)), reverse=True):
        groups = sorted(group for group in alike if len(group) == size)
        if sorted(rank for group in groups for rank in group) == list(range(len(ranks))):
            return groups
    return []


def _read_the_same(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether two ranks get the same samples in the same order."""
    if one.draws and other.draws:
        return np.array_equal(one.draws.indices, other.draws.indices)
    if one.seeded and other.seeded:
        return not len(differing(one.seeded[0].fields, other.seeded[0].fields))
    return False


def _verdicts(ranks: Sequence[RankEvidence], is_grouped: bool) -> Verdicts:
    """Yields the findings of all the checks, and the checks that could not be made."""
    for rank in ranks:
        yield from rank.unchecked
    yield from _unreadable(ranks)
    if len(ranks) == 1 and not is_grouped:
        reason = "there is one rank; audit with as many as the job will have."
        if ranks[0].single_reader:
            reason = "Accelerate's own split of rank 0's batches was not run."
        yield from unchecked(reason, "overlap", "padding", "uneven_steps", "imbalance")
    if all(rank.draws for rank in ranks):
        yield from judge_indices(ranks)
    elif all(rank.stream for rank in ranks):
        yield from judge_streams(ranks)
    elif any(rank.draws or rank.stream for rank in ranks):
        reason = "the ranks' datasets could not be read in the same way."
        yield from unchecked(reason, "overlap", "padding", "missing", "same_order")
    yield from _uneven_steps(ranks)
    yield from _stale_epoch(ranks)
    yield from judge_samples(ranks)


def _unreadable(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds ranks on which reading batches fails, or gives none."""
    failed = {number: rank.unreadable for number, rank in enumerate(ranks) if rank.unreadable}
    if not failed and all(rank.steps == 0 for rank in ranks):
        failed = dict.fromkeys(range(len(ranks)), "the epoch ends before its first batch")
    if failed:
        yield AuditFinding(
            kind="unreadable",
            severity="error",
            count=len(failed),
            message=f"Reading batches fails on {len(failed)} of {units.count(len(ranks), 'rank')}.",
            example="rank {}: {}".format(*min(failed.items())),
            remedy="Check the data's paths, and run `for batch in loader: pass` with "
            "num_workers=0 to see where it fails.",
        )


def _uneven_steps(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds ranks whose epochs have different numbers of batches."""
    ended = {number: rank.steps for number, rank in enumerate(ranks) if rank.steps is not None}
    # A stream that was cut short has at least the steps that were read.
    read = [len(r.stream.natural.step_bytes) if r.stream else r.steps or 0 for r in ranks]
    if len(ranks) > 1 and len(ended) < len(ranks):
        yield from unchecked("the epoch was not read to its end.", "uneven_steps")
    if not ended or min(ended.values()) == max(read):
        return
    fewest = min(ended, key=lambda number: read[number])
    most = read.index(max(read))
    exact = all(rank.draws and rank.draws.exact for rank in ranks)
    gap = read[most] - read[fewest]
    at_least = "" if most in ended else "at least "
    yield AuditFinding(
        kind="uneven_steps",
        severity="warning" if exact else "error",
        count=gap,
        message=f"The ranks' steps in an epoch differ by {at_least}{gap:,}, which hangs DDP "
        "training.",
        example=f"rank {fewest} has {read[fewest]:,} and rank {most} {at_least}{read[most]:,}",
        remedy="To train, give every rank as many batches, or run the loop under model.join(). "
        "To evaluate, use DistributedExactSampler and no collective inside the loop.",
    )


def _stale_epoch(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds a dataset whose `set_epoch` does not reach its persistent workers."""
    if stale := [rank for rank in ranks if rank.stale_epoch]:
        workers = sum(rank.num_workers for rank in stale)
        yield AuditFinding(
            kind="stale_epoch",
            severity="error",
            count=workers,
            message=f"The dataset's set_epoch does not reach its persistent workers ({workers}).",
            example=f"after set_epoch(1), their copies of {stale[0].dataset} are still at epoch 0",
            remedy="Keep the epoch in a multiprocessing.Value, or set persistent_workers=False.",
        )
