"""Judges the split of map-style datasets that differ between the ranks.

Equal indices then say nothing about equal samples, so the samples' content is compared instead.
"""

from collections.abc import Sequence

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import RankEvidence, Rereads, Verdicts, unchecked
from ddp_bench.checks.audit.repeats import find_repeats, identities

SAME_ORDER = (
    "Build the dataset in one order on every rank: sort listings and sets, and give any shuffle "
    "one seed for all. Then let a DistributedSampler split it."
)


def datasets_differ(ranks: Sequence[RankEvidence]) -> bool | None:
    """Whether an index means another sample on some rank. None: it could not be established."""
    if len({rank.draws.dataset_size for rank in ranks if rank.draws}) > 1:
        return True
    rereads = [rank.rereads for rank in ranks if rank.rereads and rank.rereads.keys]
    if len(rereads) < len(ranks):
        return None
    if len({reread.frozen.shape[2:] for reread in rereads}) > 1:
        return True
    steady, agreeing = _compare_fields(rereads)
    if set(steady) - set(agreeing):
        return True
    # Equal labels alone do not show it, if most of the rereads have the same one.
    everything = len(steady) == rereads[0].frozen.shape[-1]
    return False if everything or _varies(rereads[0], agreeing) else None


def needs_shares(ranks: Sequence[RankEvidence]) -> bool:
    """Whether each rank should read its samples, for `judge_shares`."""
    readable = all(rank.rereads and rank.rereads.keys for rank in ranks)
    return len(ranks) > 1 and readable and bool(datasets_differ(ranks))


def judge_shares(ranks: Sequence[RankEvidence], sampler_splits: bool) -> Verdicts:
    """Looks for samples that several ranks have, by their content.

    `sampler_splits` says that each rank takes only a part of its indices, as if the datasets were
    equal.
    """
    reason = "each rank has a dataset of its own, so their indices cannot be compared."
    yield from unchecked(reason, "missing", "padding")
    shares = [rank.share for rank in ranks if rank.share]
    rereads = [rank.rereads for rank in ranks if rank.rereads]
    widths = {share.fields.shape[1] for share in shares} | {r.frozen.shape[-1] for r in rereads}
    resamples = any(rank.draws and rank.draws.resamples for rank in ranks)
    if len(shares) < len(ranks) or len(widths) > 1 or resamples:
        yield from unchecked(reason, "overlap")
        return
    steady, agreeing = _compare_fields(rereads)
    # Only a field that differs between the ranks can tell. The others may just hold the index.
    telling = [field for field in steady if field not in agreeing]
    complete = all(share.complete for share in shares)
    repeats = find_repeats(
        [identities(share.fields[:, telling]) for share in shares], complete=True
    )
    read = sum(len(share.fields) for share in shares)
    if sampler_splits:
        is_suspicious = repeats is None and bool(telling)
    else:
        is_suspicious = _varies(rereads[0], agreeing)
    if repeats and repeats.beyond_chance:
        yield AuditFinding(
            kind="overlap",
            severity="error" if repeats.certain or sampler_splits or not complete else "warning",
            count=repeats.count,
            message=f"An index means another sample on each rank, and {repeats.count:,} of the "
            f"{read:,} samples read are also another rank's.",
            example="ranks {} and {} get equal samples from their own datasets".format(
                *repeats.pair
            ),
            remedy=SAME_ORDER,
        )
    elif is_suspicious:
        reason = (
            f"field {(telling or [0])[0]} of one index differs between the ranks, and their "
            "samples could not be matched; that is right only if each has its own shard."
        )
        yield from unchecked(reason, "overlap")
    elif repeats is None or not complete:
        reason = f"each rank has a dataset of its own, and {read:,} samples showed no overlap."
        yield from unchecked(reason, "overlap")


def _compare_fields(rereads: Sequence[Rereads]) -> tuple[list[int], list[int]]:
    """The fields that every read of a sample agrees on, and those of them that all ranks do."""
    tables = [reread.frozen[0] for reread in rereads]  # [worker, sample, read, field]
    steady = np.all([(table == table[:1, :, :1]).all(axis=(0, 1, 2)) for table in tables], axis=0)
    agreeing = np.zeros_like(steady)
    if len({reread.keys for reread in rereads}) == 1:
        firsts = np.stack([table[0, :, 0] for table in tables])
        agreeing = steady & (firsts == firsts[0]).all(axis=(0, 1))
    return np.flatnonzero(steady).tolist(), np.flatnonzero(agreeing).tolist()


def _varies(rereads: Rereads, fields: list[int]) -> bool:
    """Whether these fields tell most of the samples that were reread apart."""
    values = identities(rereads.frozen[0, 0, :, 0][:, fields])
    return bool(fields) and 2 * len(np.unique(values)) >= len(set(rereads.keys or ()))
