"""Tells streams that share samples from data in which equal values are simply common.

Here a stream is an array of ids, one for each sample that a worker or a rank gave, in order. Two
streams may hold the same id because the data was split wrongly, or because the dataset has
duplicates. Duplicates in the data also recur within a stream, which is how the two are told apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ddp_bench.checks.audit.evidence import Ints, differing

OWN_REPEATS = 0.1  # a stream that repeats itself more has values that identify no sample
MIN_DISTINCT = 4  # fewer different values cannot show that two streams are the same
MIN_DISTINCT_IF_ENDLESS = 16  # for streams that were not read to their end
MIN_LOCKSTEP = 16  # shorter streams may be equal by chance
CHANCE_PAIRS = 8  # the equal pairs that are put down to chance even where no stream repeats itself


@dataclass(frozen=True)
class Repeats:
    """How often values recur between streams, and whether chance could explain it."""

    count: int  # appearances of a value in a stream after the first stream that has it
    distinct: int
    own: int  # repeats within streams
    beyond_chance: bool
    certain: bool  # too many, or too orderly, to be duplicates in the data
    pair: tuple[int, int]  # two streams that share a value


def identities(fields: Ints) -> Ints:
    """One number for each row of digests."""
    identity: Ints = (fields * (2 * np.arange(fields.shape[1]) + 1)).sum(axis=1)
    return identity


def alike(streams: Sequence[Ints]) -> bool:
    """Whether all the streams are equal, as far as they go, and none is empty."""
    return all(len(stream) and not len(differing(streams[0], stream)) for stream in streams)


def is_identifying(values: Ints) -> bool:
    """Whether the values are distinct enough to stand for samples."""
    return len(np.unique(values)) >= max(MIN_DISTINCT, (1 - OWN_REPEATS) * len(values))


def find_lockstep(streams: Sequence[Ints], distinct_too: bool) -> Repeats | None:
    """Finds two streams that are equal all along, in an irregular order.

    Such streams draw with replacement from one seed. Sorted or cyclic labels are equal all along
    too, and are not counted. With `distinct_too`, streams of distinct values count as well.
    """
    first_with: dict[bytes, int] = {}
    for number, stream in enumerate(streams):
        twin = first_with.setdefault(stream[:MIN_LOCKSTEP].tobytes(), number)
        if twin == number or len(stream) < MIN_LOCKSTEP or len(differing(stream, streams[twin])):
            continue
        # A sorted or cyclic order has about one kind of transition for each value, and a random
        # one has more.
        distinct = len(np.unique(stream))
        steps = np.column_stack([stream[:-1], stream[1:]])
        changes = len(np.unique(steps[steps[:, 0] != steps[:, 1]], axis=0))
        if changes >= distinct + 4 or (distinct_too and is_identifying(stream)):
            count = sum(len(other) for other in streams if alike([stream, other])) - len(stream)
            return Repeats(
                count=count,
                distinct=distinct,
                own=len(stream) - distinct,
                beyond_chance=True,
                certain=True,
                pair=(twin, number),
            )
    return None


def find_repeats(streams: Sequence[Ints], complete: bool) -> Repeats | None:
    """Counts the ids that several streams have. None if the ids are too alike to stand for samples.

    `complete` says that each stream was read to its end.
    """
    if not complete:
        streams = [_first_lap(stream) for stream in streams]
    sets = [np.unique(stream) for stream in streams]
    values, counts = np.unique(np.concatenate(sets), return_counts=True)
    total = sum(map(len, streams))
    own = total - int(counts.sum())
    count = int(counts.sum()) - len(values)
    enough = MIN_DISTINCT if complete else MIN_DISTINCT_IF_ENDLESS
    if count and (own > OWN_REPEATS * total or len(values) < enough):
        return None
    # Were equal values scattered at random, each other stream would share about as many with a
    # stream as that has within itself.
    pairs = int((counts * (counts - 1) // 2).sum())
    other_streams = sum(len(own_ids) > 0 for own_ids in sets) - 1
    chance = other_streams * (2 * own + min(CHANCE_PAIRS, total / 4))
    holders = [0, 0]  # the streams that have the most shared value
    if count:
        holders = [n for n, own_ids in enumerate(sets) if values[counts.argmax()] in own_ids]
    # Endless streams that each reshuffle all the data are a way of sampling, and start apart.
    starts = [stream[:MIN_DISTINCT].tobytes() for stream in streams if len(stream)]
    return Repeats(
        count=count,
        distinct=len(values),
        own=own,
        beyond_chance=count > 0 and pairs > chance,
        certain=count >= 0.15 * total if complete else len(set(starts)) < len(starts),
        pair=(holders[0], holders[1]),
    )


def _first_lap(stream: Ints) -> Ints:
    """The part before an endless stream starts to repeat itself."""
    repeat = np.ones(len(stream), dtype=bool)
    repeat[np.unique(stream, return_index=True)[1]] = False
    fresh = np.flatnonzero(repeat.cumsum() <= OWN_REPEATS * np.arange(len(stream)))
    return stream[: fresh[-1] + 1] if len(fresh) else stream
