"""Whether a stream gives one sample to several workers or ranks, from the samples' keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from ddp_bench.checks.audit.evidence import Keys
from ddp_bench.checks.audit.repeats import alike

MIN_SHARDS = 4  # with fewer shards, two readers may draw alike by chance
RESAMPLES = "the stream may draw with replacement, so that repeats may be meant."


@dataclass(frozen=True)
class SharedKeys:
    """How many sample keys went to more than one worker or rank."""

    count: int  # samples that were certainly delivered again, to another reader
    pair: tuple[int, int] = (0, 0)  # two readers that share a key
    doubt: str | None = None  # why some shared keys do not count


def shared_keys(readers: Sequence[Sequence[Keys]]) -> SharedKeys | None:
    """Counts the keys that went to more than one reader. None if the keys do not settle it.

    A reader is all of a rank's workers, or one worker.
    """
    workers = [keys for reader in readers for keys in reader]
    none = np.zeros(0, np.int64)
    sets = [np.unique(np.concatenate([none, *(keys.ids for keys in each)])) for each in readers]
    values, counts = np.unique(np.concatenate(sets), return_counts=True)
    count = int(counts.sum()) - len(values)
    if not count:
        return SharedKeys(0)
    # A later stage may have dropped a sample whose key was read, as a split by rank does.
    undelivered = sum(len(keys.ids) - keys.delivered for keys in workers)
    # Draws with replacement repeat within a reader about as often as between two.
    own = sum(len(keys.ids) - len(np.unique(keys.ids)) for keys in workers)
    most_shared = values[counts.argmax()]
    first, second, *_ = (reader for reader, own_keys in enumerate(sets) if most_shared in own_keys)
    pair: tuple[int, int] | None = first, second
    if any(keys.may_resample for keys in workers) or 4 * len(workers) * own > count:
        pair = _in_lockstep(readers)
    if pair is None:
        return SharedKeys(0, doubt=RESAMPLES)
    return SharedKeys(count - undelivered, pair) if count > undelivered else None


def _in_lockstep(readers: Sequence[Sequence[Keys]]) -> tuple[int, int] | None:
    """Two readers that make the same draws all along, which chance does not explain."""
    for (first, ours), (second, theirs) in combinations(enumerate(readers), 2):
        for one, other in product(ours, theirs):
            if min(one.shards, other.shards) >= MIN_SHARDS and alike([one.ids, other.ids]):
                return first, second
    return None
