"""Judges a map-style dataset's randomness and cost, from the few samples that were read.

It finds augmentations that repeat between workers, ranks or epochs, samples that differ between two
runs with one seed, and ranks whose batches are larger or slower than the others'.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import Ints, RankEvidence, Verdicts, differing, unchecked

SEED_APART = (
    "Add the rank to the global seed. Make a dataset's own generator in each worker, from "
    "torch.initial_seed()."
)
MIN_VARIED = 3  # fewer samples than this could vary alike in two workers by chance
MIN_STEPS = 3  # with fewer steps, the ranks' batches are not compared
MANY_STEPS = 8  # with fewer, an imbalance must be larger to count
MIN_GAP_S = 0.004  # a smaller difference in a batch's time is lost in the scheduler's noise

Place = tuple[int, int]  # a rank, and a worker of it


def judge_samples(ranks: Sequence[RankEvidence]) -> Verdicts:
    yield from _same_augmentation(ranks)
    yield from _same_each_epoch(ranks)
    yield from _nondeterministic(ranks)
    if len(ranks) > 1 and all(rank.seeded for rank in ranks):
        yield from _imbalance(ranks)


def name_places(ranks: Sequence[RankEvidence], *places: Place) -> str:
    """Names workers for a finding's example, as in "worker 0 of rank 1 and worker 1 of rank 1"."""
    return " and ".join(
        f"worker {worker} of rank {rank}" if ranks[rank].num_workers else f"rank {rank}"
        for rank, worker in places
    )


def repeats_each_epoch(ranks: Sequence[RankEvidence], places: Sequence[Place]) -> AuditFinding:
    """The finding for workers that draw the same random numbers in every epoch."""
    return AuditFinding(
        kind="same_augmentation",
        severity="error",
        count=len(places),
        message=f"{len(places)} of the loading processes tried draw the same random numbers in "
        "every epoch.",
        example=f"{name_places(ranks, places[0])} augmented alike in epochs 0 and 1",
        remedy="Seed from the epoch, or in a worker from torch.initial_seed(), and not from a "
        "constant or the worker's id alone. To evaluate, this is harmless.",
    )


def _random_reads(ranks: Sequence[RankEvidence]) -> Iterator[tuple[Place, Ints]]:
    """The reads of each field that varies between reads of a sample: [epoch, sample, read]."""
    for number, rank in enumerate(ranks):
        if not rank.rereads:
            continue
        for table in (rank.rereads.free, rank.rereads.seeded):
            for worker, field in np.ndindex(table.shape[1], table.shape[-1]):
                reads = table[:, worker, :, :, field]
                if (reads[0] != reads[0, :, :1]).any(axis=1).sum() >= MIN_VARIED:
                    yield (number, worker), reads


def _same_each_epoch(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds workers whose augmentations are the same in epochs 0 and 1."""
    stuck = {place for place, reads in _random_reads(ranks) if np.array_equal(*reads)}
    if stuck:
        yield repeats_each_epoch(ranks, sorted(stuck))
    for rereads in filter(None, (rank.rereads for rank in ranks)):
        if rereads.seeds_itself and (rereads.free == rereads.free[:1, :1, :, :1]).all():
            reason = (
                "reading a sample seeds a generator, and gives the same result in every epoch; if "
                "that is an augmentation, add the epoch to its seed."
            )
            yield from unchecked(reason, "same_augmentation")


def _same_augmentation(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds workers whose augmentations are the same as another worker's."""
    alike: dict[bytes, set[Place]] = {}
    for place, reads in _random_reads(ranks):
        alike.setdefault(reads[0].tobytes(), set()).add(place)
    if groups := [sorted(places) for places in alike.values() if len(places) > 1]:
        count = len({place for group in groups for place in group})
        yield AuditFinding(
            kind="same_augmentation",
            severity="error",
            count=count,
            message=f"{count} of the loading processes tried draw the same random numbers as "
            "another.",
            example=f"{name_places(ranks, *groups[0][:2])} augmented the same samples alike",
            remedy=SEED_APART,
        )


def _nondeterministic(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds samples, or an order of batches, that differ between two runs with one seed."""
    runs = {number: rank.seeded for number, rank in enumerate(ranks) if rank.seeded}
    changed = {number: differing(a.fields, b.fields) for number, (a, b) in runs.items()}
    if count := sum(map(len, changed.values())):
        number = next(number for number, places in changed.items() if len(places))
        read = sum(min(len(a.fields), len(b.fields)) for a, b in runs.values())
        yield AuditFinding(
            kind="nondeterministic",
            severity="warning",
            count=count,
            message=f"{count:,} of {read:,} samples read differ between two runs with one seed.",
            example=f"read {changed[number][0]} on rank {number}",
            remedy="Seed every generator, such as default_rng(), from torch.initial_seed(), and "
            "keep clocks and process ids out of samples.",
        )
    elif count := sum(rank.num_workers for rank in ranks if rank.out_of_order):
        yield AuditFinding(
            kind="nondeterministic",
            severity="warning",
            count=count,
            message=f"The order of batches depends on which of {count} workers is quickest.",
            example="the loader has in_order=False",
            remedy="Set in_order=True where runs must repeat.",
        )


def _imbalance(ranks: Sequence[RankEvidence]) -> Verdicts:
    """Finds a rank whose batches are nearly always larger, or slower to read, than the others'."""
    runs = [rank.seeded for rank in ranks if rank.seeded]
    sizes = [first.step_bytes for first, _ in runs]
    # Noise only adds time, so the quicker of two runs is the more accurate.
    times = [tuple(map(min, first.step_s, second.step_s)) for first, second in runs]
    if min(map(len, sizes)) < MIN_STEPS:
        yield from unchecked(f"a rank has fewer than {MIN_STEPS} steps.", "imbalance")
        return
    for costs, least_ratio, least_gap, verb in (
        (sizes, 1.25, 0.0, "are {:.1f}× as large as"),
        (times, 2.0, MIN_GAP_S, "take {:.1f}× as long to read as"),
    ):
        steps = min(map(len, costs))
        if steps < MIN_STEPS:
            continue
        table = np.array([cost[:steps] for cost in costs], dtype=float)
        rank = int(table.sum(axis=1).argmax())
        others = np.delete(table, rank, axis=0).mean(axis=0)
        margin = least_ratio if steps >= MANY_STEPS else 1.25 * least_ratio
        costlier = int((table[rank] > margin * others + least_gap).sum())
        if costlier >= 0.85 * steps and others.sum():
            ratio = table[rank].sum() / others.sum()
            yield AuditFinding(
                kind="imbalance",
                severity="warning",
                count=costlier,
                message=f"One rank's batches cost more at {costlier} of the {steps} steps tried, "
                "and the others wait for it.",
                example=f"rank {rank}'s {verb.format(ratio)} the others'",
                remedy="Shuffle before sharding, or use "
                "ddp_bench.samplers.DistributedBucketSampler.",
            )
            return
