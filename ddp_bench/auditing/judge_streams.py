"""How an iterable dataset is split between ranks and workers, from the content of its samples."""

from collections.abc import Sequence

import numpy as np

from ddp_bench.auditing.evidence import Ints, RankEvidence, Stream, Verdicts, differing, unchecked
from ddp_bench.auditing.judge_stream_randomness import same_draws, same_order
from ddp_bench.auditing.repeats import Repeats, alike, find_repeats, identities
from ddp_bench.schema.audit import Finding

BY_WORKER = "In __iter__, keep only this worker's share, by torch.utils.data.get_worker_info()."
BY_RANK = "In __iter__, keep only this rank's share; shuffle first only with one seed for all."
TOO_ALIKE = "the samples are too much alike to tell a repeat from an equal value."


def judge_streams(ranks: Sequence[RankEvidence]) -> Verdicts:
    streams = [rank.stream for rank in ranks if rank.stream]
    # Augmentation makes two reads of a sample differ, so the fields free of it are tried too.
    views = [[identities(stream.natural.fields) for stream in streams]]
    if steady := _steady_fields(ranks):
        views.append([identities(stream.natural.fields[:, steady]) for stream in streams])
    verdicts = list(_worker_duplicates(streams, views))
    if any(isinstance(verdict, Finding) for verdict in verdicts):
        views = [[ids[s.workers == 0] for ids, s in zip(v, streams, strict=True)] for v in views]
    if len(ranks) > 1:
        verdicts += _overlap(ranks, streams, views)
    yield from verdicts
    repeated = any(isinstance(v, Finding) and v.severity == "error" for v in verdicts)
    if not all(stream.complete for stream in streams):
        read = min(len(stream.workers) for stream in streams if not stream.complete)
        reason = f"only the stream's first {read:,} samples were read."
        yield from unchecked(reason, "overlap", "padding", "missing", "worker_duplicates")
    else:
        yield from _missing(streams)
    yield from _idle_workers(ranks, streams)
    yield from same_order(ranks, streams)
    yield from same_draws(ranks, streams, repeated)


def _steady_fields(ranks: Sequence[RankEvidence]) -> list[int]:
    """Those that another seed leaves as they were, unless that is all of them."""
    widths, random = set(), set()
    for rank in ranks:
        if not (rank.seeded and rank.stream and rank.stream.other_seed):
            return []
        first, second = rank.seeded[0].fields, rank.stream.other_seed.fields
        widths |= {first.shape[1], second.shape[1], rank.stream.natural.fields.shape[1]}
        if len(widths) > 1:
            return []
        random |= {i for i in range(first.shape[1]) if len(differing(first[:, i], second[:, i]))}
    return sorted(set(range(widths.pop())) - random) if random else []


def _strongest(views: list[list[Ints]], complete: bool) -> Repeats | None:
    found = [find_repeats(view, complete) for view in views]
    return next((repeats for repeats in found if repeats and repeats.beyond_chance), found[0])


def _worker_duplicates(streams: list[Stream], views: list[list[Ints]]) -> Verdicts:
    count, certain, example = 0, False, ""
    for rank, stream in enumerate(streams):
        busy = np.unique(stream.workers)
        if len(busy) < 2:
            continue
        parts = [[view[rank][stream.workers == worker] for worker in busy] for view in views]
        repeats, alone = _strongest(parts, stream.complete), stream.one_worker_size
        if alone is not None and len(stream.workers) <= alone:
            continue  # more workers gave no more samples, so any repeats are in the data
        if repeats and repeats.beyond_chance:
            first, second = busy[list(repeats.pair)]
            count, certain = count + repeats.count, certain or repeats.certain
            example = example or f"workers {first} and {second} of rank {rank} yield equal samples"
        elif alone and all(len(part) == alone for part in parts[0]):
            count += len(stream.workers) - alone
            certain = certain or alike(parts[0])
            example = example or f"each worker of rank {rank} yields {alone:,}, as a lone one does"
        elif repeats is None:
            yield from unchecked(TOO_ALIKE, "worker_duplicates")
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


def _overlap(
    ranks: Sequence[RankEvidence], streams: list[Stream], views: list[list[Ints]]
) -> Verdicts:
    complete = all(stream.complete for stream in streams)
    repeats = _strongest(views, complete)
    seeded = [identities(rank.seeded[0].fields) for rank in ranks if rank.seeded]
    if repeats is None:
        yield from unchecked(TOO_ALIKE, "overlap", "padding")
    if repeats and repeats.beyond_chance:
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
    elif repeats and repeats.count and not repeats.own and complete:
        even = repeats.count < len(ranks) and len(set(map(len, views[0]))) == 1
        yield Finding(
            kind="padding" if even else "overlap",
            severity="warning",
            count=repeats.count,
            message=f"Samples equal to another rank's ({repeats.count:,}) count again in a metric.",
            example="ranks {} and {} yield an equal sample".format(*repeats.pair),
            remedy="Harmless in training. To evaluate, give each sample to one rank only.",
        )


def _missing(streams: list[Stream]) -> Verdicts:
    read = sum(len(stream.workers) for stream in streams)
    declared = {stream.declared_size or 0 for stream in streams}
    # A stream's length may be that of the whole or of a rank's share: only the lesser is owed.
    owed = max(min(declared), sum(stream.one_worker_size or 0 for stream in streams))
    if owed > read:
        rounding = sum(len(np.unique(stream.workers)) for stream in streams)
        yield Finding(
            kind="missing",
            severity="warning" if owed - read < rounding else "error",
            count=owed - read,
            message=f"{owed - read:,} of {owed:,} samples reach no rank in an epoch.",
            example=f"the ranks got {read:,}; the stream's length, or a lone worker, has {owed:,}",
            remedy="Shard by the real numbers of ranks and workers, and hand out the remainder.",
        )
    elif dropped := sum(stream.dropped for stream in streams):
        yield Finding(
            kind="missing",
            severity="warning",
            count=dropped,
            message=f"{dropped:,} of {read:,} samples reach no rank in an epoch.",
            example="drop_last drops the short last batch of every worker",
            remedy="Harmless in training. To evaluate, set drop_last=False.",
        )
    elif not min(declared):
        yield from unchecked("the stream has no __len__ to compare with.", "missing")


def _idle_workers(ranks: Sequence[RankEvidence], streams: list[Stream]) -> Verdicts:
    idle = [
        (number, worker)
        for number, (rank, stream) in enumerate(zip(ranks, streams, strict=True))
        for worker in np.setdiff1d(np.arange(rank.num_workers), stream.workers)
    ]
    if idle:
        yield Finding(
            kind="idle_workers",
            severity="warning",
            count=len(idle),
            message=f"{len(idle)} of {sum(r.num_workers for r in ranks)} workers yield nothing.",
            example="worker {1} of rank {0}".format(*idle[0]),
            remedy="Split the data into at least ranks × workers shards, or use fewer workers.",
        )
