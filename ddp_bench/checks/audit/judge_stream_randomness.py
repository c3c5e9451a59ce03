"""Judges a stream's shuffling and augmentation.

A shuffle may rightly share a seed, so equal random draws are an error only where they are known to
alter the samples.
"""

from collections.abc import Sequence

import numpy as np

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import (
    LOCAL,
    RankEvidence,
    Stream,
    Verdicts,
    differing,
    unchecked,
)
from ddp_bench.checks.audit.judge_samples import SEED_APART, Place, name_places, repeats_each_epoch
from ddp_bench.checks.audit.repeats import identities

COMPARED = 8  # the samples of each worker that are compared
ALL_STATES = "the same state in every generator that they use"


def same_order(ranks: Sequence[RankEvidence], streams: list[Stream]) -> Verdicts:
    """Finds a stream that has `set_epoch`, and still begins every epoch alike."""
    count = 0
    for rank, stream in zip(ranks, streams, strict=True):
        if not (stream.has_set_epoch and rank.seeded and stream.next_epoch):
            yield from unchecked("the stream has no set_epoch.", "same_order")
            return
        first = rank.seeded[0].fields
        later = stream.next_epoch.fields
        if len(differing(first, later)):
            return
        count += min(len(first), len(later))
    if len(np.unique(identities(streams[0].natural.fields))) < 4:
        yield from unchecked("the samples are too much alike to show an order.", "same_order")
    else:
        yield AuditFinding(
            kind="same_order",
            severity="error" if streams[0].shuffle else "warning",
            count=count,
            message=f"The first {count:,} samples come in the same order despite set_epoch.",
            example="epoch 1 begins as epoch 0 does",
            remedy="To train, seed the shuffle in __iter__ from the epoch.",
        )


def same_draws(
    ranks: Sequence[RankEvidence], streams: list[Stream], repeated: bool, augmented: bool
) -> Verdicts:
    """Finds workers that draw the same random numbers as another.

    `augmented` says that the draws are known to alter the samples. `repeated` says that whole
    samples are known to repeat, which already explains equal fields.
    """
    # Group the workers by each sign of their randomness: its description, and its value.
    alike: dict[tuple[str, bytes], list[Place]] = {}
    for number, stream in enumerate(streams):
        for worker, states in stream.generators.items():
            # If all of a worker's generators match another's, so does the one that augments.
            signs = []
            if augmented and states:
                signs.append((ALL_STATES, b"".join(sorted(states.values()))))
            kept = (name for name in states if not name.startswith(LOCAL))  # often a shuffle buffer
            signs += [(f"the same state of {name}", states[name]) for name in kept]
            for field in () if repeated else sorted(stream.floating):
                values = stream.natural.fields[stream.workers == worker, field][:COMPARED]
                if len(np.unique(values)) == COMPARED:
                    signs.append((f"the same numbers in field {field}", values.tobytes()))
            for sign in signs:
                alike.setdefault(sign, []).append((number, worker))
    groups = [(sign, places) for (sign, _), places in alike.items() if len(places) > 1]
    if not groups:
        reason = "a generator that a stream creates for each sample cannot be inspected."
        yield from unchecked(reason, "same_augmentation")
        return
    cause, places = max(groups, key=lambda group: group[0] == ALL_STATES)
    example = f"{name_places(ranks, *places[:2])} have {cause}"
    if cause != ALL_STATES:
        reason = f"{example}, which is right only if that shuffles or shards."
        yield from unchecked(reason, "same_augmentation")
        return
    count = len({place for sign, group in groups if sign == ALL_STATES for place in group})
    yield AuditFinding(
        kind="same_augmentation",
        severity="error",
        count=count,
        message=f"{count} loading processes draw the same random numbers as another.",
        example=example,
        remedy=SEED_APART,
    )


def same_draws_each_epoch(ranks: Sequence[RankEvidence], streams: list[Stream]) -> Verdicts:
    """Finds workers whose generators start alike in every epoch, in a stream that augments."""
    places = []
    for number, stream in enumerate(streams):
        first, second = stream.epoch_generators or ({}, {})
        for worker, states in first.items():
            same = [name for name in states if second.get(worker, {}).get(name) == states[name]]
            if same and len(same) == len(states):
                places.append((number, worker))
            elif same:
                reason = f"{same[0]} restarts in every epoch, and may or may not augment."
                yield from unchecked(reason, "same_augmentation")
    if places:
        yield repeats_each_epoch(ranks, places)
