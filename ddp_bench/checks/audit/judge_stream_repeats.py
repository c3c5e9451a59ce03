"""Whether a stream gives one sample to several workers or ranks.

Keys settle it where the samples have them. Otherwise their content is compared, and only equal
whole samples are proof: a field that agrees may be an id, but also a label or a counter.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import Ints, RankEvidence, Stream, Verdicts, unchecked
from ddp_bench.checks.audit.judge_keys import shared_keys
from ddp_bench.checks.audit.repeats import (
    Repeats,
    alike,
    find_lockstep,
    find_repeats,
    identities,
    is_identifying,
)
from ddp_bench.checks.audit.stream_views import View, samples_of

BY_WORKER = (
    "In __iter__, keep only this worker's share, by torch.utils.data.get_worker_info(). To draw "
    "with replacement, give each worker its own seed."
)
BY_RANK = "In __iter__, keep only this rank's share; shuffle first only with one seed for all."
UNRECOGNISABLE = "the samples are too random or too alike to show a repeat; give each a __key__."

Parts = list[tuple[View, list[Ints]]]  # under each view: the ids of each worker, or of each rank


def worker_duplicates(streams: list[Stream], views: list[View]) -> Verdicts:
    """Yields a finding if the workers of one rank give the same samples, or why that is unknown."""
    count = 0
    certain = False
    example = ""
    for rank, stream in enumerate(streams):
        busy = np.unique(stream.workers)
        alone = stream.one_worker_size
        if len(busy) < 2:
            continue
        if stream.keys and (shared := shared_keys([[keys] for keys in stream.keys.values()])):
            if shared.doubt:
                yield from unchecked(shared.doubt, "worker_duplicates")
            elif shared.count:
                first, second = busy[list(shared.pair)]
                count += shared.count
                certain = certain or shared.count >= len(busy)
                example = example or f"workers {first} and {second} of rank {rank} read one key"
            continue
        parts = [(v, [v.ids[rank][v.workers[rank] == worker] for worker in busy]) for v in views]
        repeats = _strongest(parts, stream.complete)
        items = parts[0][1]
        # If more workers gave no more samples, the repeats are in the data, unless the workers
        # make the same draws.
        in_the_data = repeats and alone is not None and len(stream.workers) <= alone
        if in_the_data:
            repeats = _lockstep(parts, distinct_too=True)
        if repeats:
            first, second = busy[list(repeats.pair)]
            count += repeats.count
            certain = certain or repeats.certain
            example = example or f"workers {first} and {second} of rank {rank} yield equal samples"
        elif alone and len(items[0]) == alone and alike(items):
            count += len(stream.workers) - alone
            certain = True
            example = example or f"each worker of rank {rank} yields what a lone one does"
        elif not in_the_data and not _shown_apart(parts, stream.complete):
            yield from unchecked(UNRECOGNISABLE, "worker_duplicates")
    if count:
        yield AuditFinding(
            kind="worker_duplicates",
            severity="error" if certain else "warning",
            count=count,
            message=f"{count:,} samples equal one that another worker yields.",
            example=example,
            remedy=BY_WORKER,
        )


def overlap(ranks: Sequence[RankEvidence], streams: list[Stream], views: list[View]) -> Verdicts:
    """Yields a finding if several ranks get the same samples, or why that is unknown."""
    keys = [list(stream.keys.values()) for stream in streams if stream.keys is not None]
    shared = shared_keys(keys) if len(keys) == len(streams) else None
    if shared is None:
        yield from _overlap_by_content(ranks, streams, views)
    elif shared.doubt:
        yield from unchecked(shared.doubt, "overlap", "padding")
    elif shared.count >= len(ranks):
        yield _overlap(shared.count, shared.pair, "have the key of", certain=True)
    elif shared.count:
        yield _few_repeats(shared.count, shared.pair, views[0])


def _overlap_by_content(
    ranks: Sequence[RankEvidence], streams: list[Stream], views: list[View]
) -> Verdicts:
    """Looks for an overlap among samples without keys, from the strongest evidence down."""
    complete = all(stream.complete for stream in streams)
    parts = [(view, view.ids) for view in views]
    seeded = [identities(rank.seeded[0].fields) for rank in ranks if rank.seeded]
    few = find_repeats(views[0].ids, complete)
    if repeats := _strongest(parts, complete):
        yield _overlap(repeats.count, repeats.pair, "equal", repeats.certain)
    elif not _shown_apart(parts, complete):
        yield from unchecked(UNRECOGNISABLE, "overlap", "padding")
    elif len(seeded) == len(ranks) and alike(seeded) and len(np.unique(seeded[0])) > 1:
        reason = (
            "given one seed, all ranks yield the same samples, which is right only if they are "
            "drawn at random."
        )
        yield from unchecked(reason, "overlap")
    elif few and few.count and not few.own and complete:
        yield _few_repeats(few.count, few.pair, views[0])
    elif (field := _shared_field(streams)) is not None:
        reason = (
            f"field {field} has the same values on the ranks, and the other fields differ; if it "
            "is the sample's id, the ranks overlap."
        )
        yield from unchecked(reason, "overlap")


def _overlap(count: int, pair: tuple[int, int], verb: str, certain: bool) -> AuditFinding:
    return AuditFinding(
        kind="overlap",
        severity="error" if certain else "warning",
        count=count,
        message=f"{count:,} samples {verb} one that another rank gets.",
        example="ranks {} and {} share samples".format(*pair),
        remedy=BY_RANK,
    )


def _few_repeats(count: int, pair: tuple[int, int], items: View) -> AuditFinding:
    """The warning for fewer repeats than there are ranks, as when a split is padded to be even."""
    even = count < len(items.ids) and len(set(map(len, items.ids))) == 1
    return AuditFinding(
        kind="padding" if even else "overlap",
        severity="warning",
        count=count,
        message=f"Samples equal to another rank's ({count:,}) count again in a metric.",
        example="ranks {} and {} yield an equal sample".format(*pair),
        remedy="Harmless in training. To evaluate, give each sample to one rank only.",
    )


def _strongest(parts: Parts, complete: bool) -> Repeats | None:
    """The clearest repeats under any view, if they are more than chance explains."""
    found = [_lockstep(parts)]
    apart = _shown_apart([(view, ids) for view, ids in parts if view.whole], complete)
    for view, ids in parts:
        if not view.whole and (apart or not complete or not _reordered_copy(ids)):
            continue
        repeats = find_repeats(ids, complete)
        if repeats and view.frozen:
            # Frozen generators can upset a shared shuffle, but never into a whole copy.
            whole_copy = repeats.count >= 0.9 * sorted(map(len, ids))[-2]
            repeats = repeats if whole_copy and all(map(is_identifying, ids)) else None
        found.append(repeats)
    real = [repeats for repeats in found if repeats and repeats.beyond_chance]
    return max(real, key=lambda repeats: (repeats.certain, repeats.count), default=None)


def _reordered_copy(ids: list[Ints]) -> bool:
    """Whether two epochs have the same values, each once, in another order. That is an id: labels
    recur within an epoch, and counters come in one order."""
    unique = [part for part in ids if len(np.unique(part)) == len(part)]
    return any(
        np.array_equal(np.sort(one), np.sort(other)) and not alike([one, other])
        for one, other in combinations(unique, 2)
    )


def _lockstep(parts: Parts, distinct_too: bool = False) -> Repeats | None:
    """Readers that give the very same sequence of whole samples, since they draw from one seed."""
    found = (find_lockstep(ids, distinct_too) for v, ids in parts if v.whole and not v.frozen)
    return next(filter(None, found), None)


def _shown_apart(parts: Parts, complete: bool) -> bool:
    """Whether some view would have shown repeats, and shows no more than chance explains."""
    found = (find_repeats(ids, complete) for view, ids in parts if view.repeatable)
    return any(repeats and not repeats.beyond_chance for repeats in found)


def _shared_field(streams: list[Stream]) -> int | None:
    """A field that tells a rank's samples apart, and of which two ranks have the same values."""
    first, second = (samples.fields for samples in samples_of(streams)[:2])
    for field in range(min(first.shape[1], second.shape[1])):
        ours = first[:, field]
        if is_identifying(ours) and np.isin(ours, second[:, field]).mean() > 0.9:
            return field
    return None
