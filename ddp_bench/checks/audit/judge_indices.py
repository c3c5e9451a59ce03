"""Judges how a map-style dataset is split between the ranks, from the sampler's indices alone.

A rank's *share* is the indices that its sampler gives in one epoch. In a sound job no index is in
two shares (`overlap`), and none is in no share (`missing`). A few repeats that only make the shares
equally long are `padding`. Indices can be compared like this only where they mean the same sample
on every rank. Elsewhere `judge_content` compares the samples themselves.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import (
    Draws,
    Ints,
    RankEvidence,
    Verdicts,
    differing,
    unchecked,
)
from ddp_bench.checks.audit.judge_content import datasets_differ, judge_shares

SHARD = (
    "Give the loader a DistributedSampler with the same seed on every rank, over the same data; "
    "a sampler that draws with replacement needs another seed on each."
)
EXACT = "Harmless in training. To evaluate, use ddp_bench.samplers.DistributedExactSampler."


def judge_indices(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Checks the order of the ranks' indices, and that each sample goes to exactly one rank."""
    draws = [rank.draws for rank in ranks if rank.draws]
    yield from _same_order(draws)
    first = draws[0]
    if first.repeats_across_ranks:
        yield from unchecked("the sampler repeats samples by design.", "overlap", "missing")
        return
    # True or False, or None where the rereads of a few samples could not settle it.
    datasets_are_unlike = datasets_differ(ranks) if len(ranks) > 1 else False
    subsets = [draw.subset for draw in draws if draw.subset is not None]
    if len(subsets) == len(draws) and any(not np.array_equal(subsets[0], s) for s in subsets):
        yield from _judge_subsets(ranks, draws, subsets, bool(datasets_are_unlike))
        return
    wanted = np.arange(first.dataset_size or 0) if all(d.positional for d in draws) else None
    if datasets_are_unlike:
        takes_part = _samplers_take_part(draws)
        yield from judge_shares(ranks, sampler_splits=takes_part)
        # Datasets of one size may be one dataset that each rank has loaded in its own way. Samplers
        # that split it must then still agree on the split.
        if takes_part and len({draw.dataset_size for draw in draws}) == 1:
            yield from _judge_split(draws, wanted)
        return
    if datasets_are_unlike is None and wanted is not None:
        reason = "it could not be shown that an index means the same sample on every rank."
        yield from unchecked(reason, "overlap", "missing")
    yield from _judge_split(draws, wanted)


def _judge_subsets(
    ranks: Sequence[RankEvidence], draws: list[Draws], subsets: list[Ints], are_unlike: bool
) -> Verdicts:
    """Judges ranks that each have their own `Subset`, by the indices of the dataset below it."""
    draws = [_underlying(draw, subset) for draw, subset in zip(draws, subsets, strict=True)]
    verdicts = list(_judge_split(draws, np.unique(np.concatenate(subsets))))
    yield from verdicts
    if are_unlike and not any(verdict.kind == "overlap" for verdict in verdicts):
        # The ranks may have shuffled that dataset differently, so that other indices are the same
        # samples. Only such an error is news: the indices have already shown anything milder.
        for verdict in judge_shares(ranks, sampler_splits=False):
            if isinstance(verdict, AuditFinding) and verdict.severity == "error":
                yield verdict


def _underlying(draw: Draws, subset: Ints) -> Draws:
    """The draws as indices into the dataset below a Subset."""
    later = None if draw.next_epoch is None else subset[draw.next_epoch]
    return replace(draw, indices=subset[draw.indices], next_epoch=later)


def _samplers_take_part(draws: list[Draws]) -> bool:
    """Whether the ranks take only part of their indices, as under a DistributedSampler."""
    # Some rank leaves out more than a `drop_last` would.
    if any((draw.dataset_size or 0) - len(draw.indices) >= draw.unit for draw in draws):
        return True
    # A dataset may be so small that a share is within one batch of all of it. Then the sign is that
    # the shares add up to one dataset, with at most one repeat each to even them out.
    return sum(len(draw.indices) for draw in draws) < (draws[0].dataset_size or 0) + len(draws)


def _judge_split(draws: list[Draws], wanted: Ints | None) -> Verdicts:
    """Finds repeated and missing indices. `wanted` are those that an epoch should cover."""
    first = draws[0]
    complete = all(draw.complete for draw in draws)
    shares = [draw.indices for draw in draws]
    if not complete and first.dataset_size:  # of an endless sampler, keep one epoch's worth
        shares = [share[: max(first.dataset_size // len(draws), 1)] for share in shares]
    ids, counts = np.unique(np.concatenate(shares), return_counts=True)
    repeats = int(counts.sum()) - len(ids)
    absent = ids[:0] if wanted is None else np.setdiff1d(wanted, ids, assume_unique=True)
    padded = _is_padding(first, shares, repeats, len(absent))
    repeats_within_a_rank = any(len(np.unique(share)) < len(share) for share in shares)
    resamples = first.resamples or not complete or (repeats_within_a_rank and not padded)

    if resamples:
        yield from _same_draws(shares)
    elif repeats and padded:
        yield AuditFinding(
            kind="padding",
            severity="warning",
            count=repeats,
            message=f"Repeats that even out the ranks ({repeats:,}) count again in a metric.",
            example=_readers(int(ids[counts > 1][0]), shares, first),
            remedy=EXACT,
        )
    elif repeats:
        shared = ids[counts > 1]
        yield AuditFinding(
            kind="overlap",
            severity="error",
            count=len(shared),
            message=f"{len(shared):,} of {len(ids):,} samples go to more than one rank.",
            example=_readers(int(shared[0]), shares, first),
            remedy=SHARD,
        )

    if wanted is None:
        yield from unchecked("the sampler's keys are not positions in the dataset.", "missing")
    elif len(absent) and resamples:
        yield from unchecked("the sampler draws with replacement, or never ends.", "missing")
    elif len(absent):
        yield _missing(draws, absent, len(wanted), overlaps=repeats > 0 and not padded)


def _most_dropped(draw: Draws, ranks: int) -> int:
    """The most samples that cutting all ranks' shares to one length can leave out."""
    return ranks * (draw.unit if draw.drop_last else 1) - 1


def _is_padding(draw: Draws, shares: list[Ints], repeats: int, absent: int) -> bool:
    """Whether the repeats do no more than make the shares equally long."""
    ranks = len(shares)
    length = len(shares[0])
    if draw.resamples or any(len(share) != length for share in shares):
        return False
    if absent > (_most_dropped(draw, ranks) if draw.drop_last else 0):
        return False
    if repeats < ranks:  # as a DistributedSampler pads
        return True
    # Other samplers fill up each rank's last batch or block. But where half of all draws are
    # repeats, the ranks have simply read the same small dataset.
    fills_last_unit = length % draw.unit == 0 and repeats < ranks * draw.unit
    return fills_last_unit and repeats < ranks * length / 2


def _readers(index: int, shares: list[Ints], draw: Draws) -> str:
    """An example for a finding: the ranks that read one index."""
    ranks = [str(n) for n, share in enumerate(shares) for _ in np.flatnonzero(share == index)]
    sample = f"index {index}" if draw.positional else "one key"
    more = " and more" if len(ranks) > 8 else ""
    return f"{sample} is read by ranks {', '.join(ranks[:8])}{more}"


def _same_draws(shares: list[Ints]) -> Verdicts:
    """Finds ranks that draw with replacement from one seed.

    Independent draws collide now and then, but never all the way.
    """
    starts: dict[bytes, int] = {}
    for rank, share in enumerate(shares):
        twin = starts.setdefault(share[:64].tobytes(), rank)
        distinct = len(np.unique(share))
        if twin != rank and distinct >= 4 and not len(differing(share, shares[twin])):
            yield AuditFinding(
                kind="overlap",
                severity="error",
                count=distinct,
                message=f"Ranks draw the same {distinct:,} samples, in the same order.",
                example=f"ranks {twin} and {rank} both start with {share[:4].tolist()}",
                remedy=SHARD,
            )
            return


def _missing(draws: list[Draws], absent: Ints, size: int, overlaps: bool) -> AuditFinding:
    """The finding for samples that reach no rank.

    It is only a warning where that looks intended.
    """
    later = np.concatenate([d.indices if d.next_epoch is None else d.next_epoch for d in draws])
    rotates = bool(np.isin(absent, later).any())
    even = len({len(draw.indices) for draw in draws}) == 1
    if len(absent) <= _most_dropped(draws[0], len(draws)) and (even or draws[0].drop_last):
        intended = True
        remedy = f"They are dropped to keep the batches even. {EXACT}"
    elif draws[0].sharded > 1 and not overlaps:
        intended = False
        remedy = (
            "The data is sharded twice, as when Accelerate prepares a loader that has a "
            "DistributedSampler. Remove that sampler, and pass shuffle=True."
        )
    elif draws[0].picks_subset or (rotates and not overlaps):
        intended = True
        remedy = "Nothing, if an epoch is meant to use only part of the dataset."
    else:
        intended = False
        remedy = "Shard by the job's real rank and size, with one seed for all."
    return AuditFinding(
        kind="missing",
        severity="warning" if intended else "error",
        count=len(absent),
        message=f"{len(absent):,} of {size:,} samples reach no rank in an epoch.",
        example=f"index {absent[0]}",
        remedy=remedy,
    )


def _same_order(draws: list[Draws]) -> Verdicts:
    """Finds a shuffled order that is the same in every epoch."""
    first = draws[0]
    order_changes = any(draw.next_epoch is not None for draw in draws)
    if first.shuffle is False or order_changes:
        return
    if not first.positional and not first.shuffle:
        yield from unchecked("the sampler does not say whether it shuffles.", "same_order")
        return
    rises = [np.diff(draw.indices) for draw in draws]
    # Count how often the indices change direction. An order in sequence hardly ever does.
    turns = [min((rise < 0).sum(), (rise > 0).sum()) for rise in rises]
    if max(turns) < 2:  # in sequence, give or take the padding: it is not meant to be shuffled
        return
    count = sum(len(draw.indices) for draw in draws)
    yield AuditFinding(
        kind="same_order",
        severity="error" if first.has_set_epoch or first.shuffle else "warning",
        count=count,
        message=f"All {count:,} samples come in the same order in every epoch, "
        + ("despite set_epoch." if first.has_set_epoch else "and the sampler has no set_epoch."),
        example=f"rank 0 always starts with {first.indices[:4].tolist()}",
        remedy="To train, seed the shuffle from the epoch, and have every wrapping sampler pass "
        "set_epoch on.",
    )
