"""Whether a stream gives one sample to several workers or ranks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.auditing.evidence import Ints, RankEvidence, Stream, Verdicts, unchecked
from ddp_bench.auditing.repeats import (
    Repeats,
    alike,
    find_lockstep,
    find_repeats,
    identities,
    is_identifying,
)
from ddp_bench.auditing.stream_views import View
from ddp_bench.schema.audit import Finding

BY_WORKER = (
    "In __iter__, keep only this worker's share, by torch.utils.data.get_worker_info(). To draw "
    "with replacement, give each worker its own seed."
)
BY_RANK = "In __iter__, keep only this rank's share; shuffle first only with one seed for all."
UNRECOGNISABLE = "the samples are too random, or too alike, to show a repeat; give each an id."

Parts = list[tuple[View, list[Ints]]]  # under each view: the ids of each worker, or of each rank


def worker_duplicates(streams: list[Stream], views: list[View]) -> Verdicts:
    count, certain, example = 0, False, ""
    for rank, stream in enumerate(streams):
        busy, alone = np.unique(stream.workers), stream.one_worker_size
        if len(busy) < 2:
            continue
        parts = [(v, [v.ids[rank][v.workers[rank] == worker] for worker in busy]) for v in views]
        repeats, items = _strongest(parts, stream.complete), parts[0][1]
        if repeats and alone is not None and len(stream.workers) <= alone:
            # More workers gave no more samples, so the repeats are in the data, unless the
            # workers make the same draws.
            repeats = _lockstep(parts, distinct_too=True)
        if repeats:
            first, second = busy[list(repeats.pair)]
            count, certain = count + repeats.count, certain or repeats.certain
            example = example or f"workers {first} and {second} of rank {rank} yield equal samples"
        elif alone and all(len(part) == alone for part in items) and not _disjoint(parts):
            count += len(stream.workers) - alone
            certain = certain or alike(items)
            example = example or f"each worker of rank {rank} yields {alone:,}, as a lone one does"
        elif not _recognisable(parts, stream.complete):
            yield from unchecked(UNRECOGNISABLE, "worker_duplicates")
    if count:
        yield Finding(
            kind="worker_duplicates",
            severity="error" if certain else "warning",
            count=count,
            message=f"{count:,} samples {'are' if certain else 'may be'} repeats of another "
            "worker's.",
            example=example,
            remedy=BY_WORKER,
        )


def overlap(ranks: Sequence[RankEvidence], streams: list[Stream], views: list[View]) -> Verdicts:
    complete = all(stream.complete for stream in streams)
    parts = [(view, view.ids) for view in views]
    seeded = [identities(rank.seeded[0].fields) for rank in ranks if rank.seeded]
    few = find_repeats(views[0].ids, complete)
    if not _recognisable(parts, complete):
        yield from unchecked(UNRECOGNISABLE, "overlap", "padding")
    if repeats := _strongest(parts, complete):
        yield Finding(
            kind="overlap",
            severity="error" if repeats.certain else "warning",
            count=repeats.count,
            message=f"{repeats.count:,} samples equal one that another rank gets.",
            example="ranks {} and {} yield equal samples".format(*repeats.pair),
            remedy=BY_RANK,
        )
    elif len(seeded) == len(ranks) and alike(seeded) and len(np.unique(seeded[0])) > 1:
        count = min(map(len, seeded))
        yield Finding(
            kind="overlap",
            severity="warning",
            count=count,
            message=f"Given one seed, all ranks yield the same first {count:,} samples.",
            example="rank 1's stream then equals rank 0's",
            remedy=f"Nothing, if samples are drawn at random or often equal. Otherwise: {BY_RANK}",
        )
    elif few and few.count and not few.own and complete:
        even = few.count < len(ranks) and len(set(map(len, views[0].ids))) == 1
        yield Finding(
            kind="padding" if even else "overlap",
            severity="warning",
            count=few.count,
            message=f"Samples equal to another rank's ({few.count:,}) count again in a metric.",
            example="ranks {} and {} yield an equal sample".format(*few.pair),
            remedy="Harmless in training. To evaluate, give each sample to one rank only.",
        )
    elif (field := _shared_field(streams)) is not None:
        reason = (
            f"field {field} has the same values on the ranks, and the other fields differ; if it "
            "is the sample's id, the ranks overlap."
        )
        yield from unchecked(reason, "overlap")


def _strongest(parts: Parts, complete: bool) -> Repeats | None:
    """The clearest repeats under any view, if they are more than chance explains."""
    found = [_lockstep(parts)]
    for view, ids in parts:
        repeats = find_repeats(ids, complete)
        if repeats and view.frozen:
            # Frozen generators can upset a shared shuffle, but never into a whole copy.
            whole_copy = repeats.count >= 0.9 * sorted(map(len, ids))[-2]
            repeats = repeats if whole_copy and all(map(is_identifying, ids)) else None
        found.append(repeats)
    real = [repeats for repeats in found if repeats and repeats.beyond_chance]
    return max(real, key=lambda repeats: (repeats.certain, repeats.count), default=None)


def _lockstep(parts: Parts, distinct_too: bool = False) -> Repeats | None:
    for view, ids in parts:
        if not view.frozen and (repeats := find_lockstep(ids, distinct_too)):
            # Under a partial view, distinct values in one order may be a counter of the worker's.
            return replace(repeats, certain=view.whole or find_lockstep(ids, False) is not None)
    return None


def _recognisable(parts: Parts, complete: bool) -> bool:
    """Whether finding no repeats means that there are none."""
    found = ((view, find_repeats(ids, complete)) for view, ids in parts if view.repeatable)
    return any(repeats and not (view.frozen and repeats.beyond_chance) for view, repeats in found)


def _disjoint(parts: Parts) -> bool:
    found = (find_repeats(ids, True) for view, ids in parts if view.repeatable)
    return any(repeats and not repeats.count for repeats in found)


def _shared_field(streams: list[Stream]) -> int | None:
    """A field that tells a rank's samples apart, and of which two ranks have the same values."""
    first, second = (stream.natural.fields for stream in streams[:2])
    for field in range(min(first.shape[1], second.shape[1])):
        if (
            is_identifying(first[:, field])
            and np.isin(first[:, field], second[:, field]).mean() > 0.9
        ):
            return field
    return None
