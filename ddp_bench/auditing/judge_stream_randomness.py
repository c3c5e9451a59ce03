"""A stream's shuffling and augmentation. Its samples cannot be read twice at will, and a shuffle
may rightly share a seed, so what is found here is mostly a warning."""

from collections.abc import Sequence

import numpy as np

from ddp_bench.auditing.evidence import RankEvidence, Stream, Verdicts, differing, unchecked
from ddp_bench.auditing.judge_samples import SEED_APART, Place, name_places
from ddp_bench.auditing.repeats import identities
from ddp_bench.schema.audit import Finding

COMPARED = 8  # samples of each worker


def same_order(ranks: Sequence[RankEvidence], streams: list[Stream]) -> Verdicts:
    count = 0
    for rank, stream in zip(ranks, streams, strict=True):
        if not (rank.seeded and stream.next_epoch):
            yield from unchecked("the stream has no set_epoch.", "same_order")
            return
        first, later = rank.seeded[0].fields, stream.next_epoch.fields
        if len(differing(first, later)):
            return
        count += min(len(first), len(later))
    if len(np.unique(identities(streams[0].natural.fields))) < 4:
        yield from unchecked("the samples are too much alike to show an order.", "same_order")
    else:
        yield Finding(
            kind="same_order",
            severity="error" if streams[0].shuffle else "warning",
            count=count,
            message=f"The first {count:,} samples come in the same order despite set_epoch.",
            example="epoch 1 begins as epoch 0 does",
            remedy="To train, seed the shuffle in __iter__ from the epoch.",
        )


def same_draws(ranks: Sequence[RankEvidence], streams: list[Stream], repeated: bool) -> Verdicts:
    """`repeated`: whole samples are known to repeat, which explains equal fields."""
    alike: dict[tuple[str, bytes], list[Place]] = {}
    for number, stream in enumerate(streams):
        for worker, states in stream.generators.items():
            signs = [(f"the same state of {name}", state) for name, state in states.items()]
            for field in () if repeated else sorted(stream.floating):
                values = stream.natural.fields[stream.workers == worker, field][:COMPARED]
                if len(np.unique(values)) == COMPARED:
                    signs.append((f"the same numbers in field {field}", values.tobytes()))
            for sign in signs:
                alike.setdefault(sign, []).append((number, worker))
    groups = [(sign, places) for (sign, _), places in alike.items() if len(places) > 1]
    if not groups:
        reason = "a generator local to a stream's __iter__ cannot be inspected."
        yield from unchecked(reason, "same_augmentation")
        return
    count = len({place for _, places in groups for place in places})
    yield Finding(
        kind="same_augmentation",
        severity="warning",
        count=count,
        message=f"{count} loading processes seem to draw the same random numbers as another.",
        example=f"{name_places(ranks, *groups[0][1][:2])} have {groups[0][0]}",
        remedy=f"Nothing, if those only shuffle or shard. Otherwise: {SEED_APART}",
    )
