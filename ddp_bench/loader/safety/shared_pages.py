"""Measures the memory that a forked worker will copy from its parent over an epoch.

Reading a Python object writes to its reference count, so the kernel copies the page that it is on.
We sample each long container, note the pages that its entries lie on, and estimate how many there
are in all from how often two entries share one.
"""

import itertools
import math
import mmap
import random
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ddp_bench.loader.inspection.references import SMALL, attributes, entries

_LONG = 1000  # entries; a shorter container matters only for what its entries hold
_MOST_SAMPLED = 4000  # the entries of a container whose addresses are looked at
_MOST_SKIPPED = 100_000  # the first entries, which are passed over
_LEAVES = (str, bytes, int, float, np.ndarray, type)


def copied_bytes(objects: Iterable[Any]) -> int:
    """For the containers among `objects`, which come nearest first."""
    counted: set[int] = set()  # ids of sampled entries: these are part of a larger estimate
    pages = 0.0
    for part in objects:
        items = _items(part)
        if items is not None and len(items) > SMALL and id(part) not in counted:
            pages += _pages(items, counted)
    return int(pages) * mmap.PAGESIZE


def _items(part: Any) -> Any:
    if issubclass(type(part), np.ndarray):
        return np.asarray(part).flat if part.dtype == object else None
    return entries(part)


def _pages(items: Any, counted: set[int]) -> float:
    total = len(items)
    size = min(total, _MOST_SAMPLED, 3 * math.isqrt(total)) if total > _LONG else 8
    indexed = isinstance(items, list | tuple | np.flatiter)
    start = min(total // 2, _MOST_SKIPPED)  # the first entries fill the heap's holes, far apart
    run = [] if indexed else list(itertools.islice(items, start, start + size))
    sample = run or [items[index] for index in random.Random(0).sample(range(total), size)]
    if sum(id(item) in counted for item in itertools.islice(items, 2)) == 2:
        return 0.0  # another view of the same objects
    counted.update(map(id, itertools.islice(items, SMALL)))
    hits: Counter[int] = Counter()
    nested = 0.0
    for item in sample:
        on: set[int] = set()
        nested += _note_pages(item, on, depth=3)
        hits.update(on)
    once, twice = (sum(count == times for count in hits.values()) for times in (1, 2))
    # Chao's estimate of the pages that the sample missed holds for a random sample only.
    missed = once * (once - 1) / (2 * (twice + 1)) if indexed else math.inf
    return min(len(hits) + missed, len(hits) * total / size) + nested * total / size


def _note_pages(item: Any, pages: set[int], depth: int) -> float:
    """Adds the pages of the item and its parts. Returns an estimate for its long containers."""
    pages.add(id(item) // mmap.PAGESIZE)
    if not depth or isinstance(item, _LEAVES):
        return 0.0
    parts = entries(item)
    if parts is None:
        parts = attributes(item).values()
    if len(parts) > SMALL:
        head: set[int] = set()
        for part in itertools.islice(parts, SMALL):
            _note_pages(part, head, 0)
        # The first page may be shared with other entries, or hold only constants.
        return (len(head) - 1) * len(parts) / SMALL if len(head) > 2 else 0.0
    return sum(_note_pages(part, pages, depth - 1) for part in itertools.islice(parts, 16))
