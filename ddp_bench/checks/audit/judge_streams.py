"""Judges how an IterableDataset is split between ranks and workers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit import judge_stream_randomness as randomness
from ddp_bench.checks.audit.evidence import RankEvidence, Stream, Verdicts, unchecked
from ddp_bench.checks.audit.judge_stream_repeats import overlap, worker_duplicates
from ddp_bench.checks.audit.stream_views import View, is_augmented, views_of


def judge_streams(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Runs every check of a stream on the ranks' evidence."""
    streams = [rank.stream for rank in ranks if rank.stream]
    views = views_of(streams)
    verdicts = list(worker_duplicates(streams, views))
    if any(isinstance(verdict, AuditFinding) for verdict in verdicts):
        views = list(map(_first_worker_only, views))
    if len(ranks) > 1:
        verdicts += overlap(ranks, streams, views)
    yield from verdicts
    repeated = any(isinstance(v, AuditFinding) and v.severity == "error" for v in verdicts)
    if not all(stream.complete for stream in streams):
        read = min(len(stream.workers) for stream in streams if not stream.complete)
        reason = f"only the stream's first {read:,} samples were read."
        yield from unchecked(reason, "overlap", "padding", "missing", "worker_duplicates")
    else:
        yield from _missing(streams)
    yield from _idle_workers(ranks, streams)
    augmented = is_augmented(streams)
    yield from randomness.same_order(ranks, streams)
    yield from randomness.same_draws(ranks, streams, repeated, augmented)
    if augmented:
        yield from randomness.same_draws_each_epoch(ranks, streams)


def _first_worker_only(view: View) -> View:
    """Keeps only worker 0's samples, since duplicates between workers would hide those of ranks."""
    pairs = zip(view.ids, view.workers, strict=True)
    ids = [ids[workers == 0] for ids, workers in pairs]
    return replace(view, ids=ids, workers=[np.zeros_like(part) for part in ids])


def _missing(streams: list[Stream]) -> Verdicts:
    """Finds samples that reach no rank, by the stream's length or by what a lone worker reads."""
    read = sum(len(stream.workers) for stream in streams)
    declared = {stream.declared_size or 0 for stream in streams}
    # A stream's length may be that of the whole or of a rank's share: only the lesser is certain.
    expected = max(min(declared), sum(stream.one_worker_size or 0 for stream in streams))
    if expected > read:
        rounding = sum(len(np.unique(stream.workers)) for stream in streams)
        yield AuditFinding(
            kind="missing",
            severity="warning" if expected - read < rounding else "error",
            count=expected - read,
            message=f"{expected - read:,} of {expected:,} samples reach no rank in an epoch.",
            example=f"the ranks got {read:,}; len() or a lone worker gives {expected:,}",
            remedy="Shard by the real numbers of ranks and workers, and hand out the remainder.",
        )
    elif dropped := sum(stream.dropped for stream in streams):
        yield AuditFinding(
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
    """Finds workers that the stream gives nothing to read."""
    idle = [
        (number, worker)
        for number, (rank, stream) in enumerate(zip(ranks, streams, strict=True))
        for worker in np.setdiff1d(np.arange(rank.num_workers), stream.workers)
    ]
    if idle:
        yield AuditFinding(
            kind="idle_workers",
            severity="warning",
            count=len(idle),
            message=f"{len(idle)} of {sum(r.num_workers for r in ranks)} workers yield nothing.",
            example="worker {1} of rank {0}".format(*idle[0]),
            remedy="Split the data into at least ranks × workers shards, or use fewer workers.",
        )
