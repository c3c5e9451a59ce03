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

_LONG = 1000  # a container with fewer entries matters only for what its entries hold
_MOST_SAMPLED = 4000  # the entries of a container whose addresses are looked at
_MOST_SKIPPED = 100_000  # the most of a container's first entries that are passed over
_LEAVES = (str, bytes, int, float, np.ndarray, type)


def copied_bytes(objects: Iterable[Any]) -> int:
    """Estimates the bytes that reading all the containers among `objects` would copy.

    The objects must come nearest first, so that a container is met before those inside it.
    """
    counted: set[int] = set()  # ids of sampled entries: these are part of a larger estimate
    pages = 0.0
    for part in objects:
        items = _items(part)
        if items is not None and len(items) > SMALL and id(part) not in counted:
            pages += _pages(items, counted)
    return int(pages) * mmap.PAGESIZE


def _items(part: Any) -> Any:
    """The entries of a container or of an array of objects, or None for anything else."""
    if issubclass(type(part), np.ndarray):
        return np.asarray(part).flat if part.dtype == object else None
    return entries(part)


def _pages(items: Any, counted: set[int]) -> float:
    """Estimates the pages that one container's entries lie on, from a sample of them."""
    total = len(items)
    size = min(total, _MOST_SAMPLED, 3 * math.isqrt(total)) if total > _LONG else 8
    # A container that cannot be indexed is sampled by a run of entries. That skips the first ones,
    # which fill the heap's holes and so lie far apart.
    indexed = isinstance(items, list | tuple | np.flatiter)
    start = min(total // 2, _MOST_SKIPPED)
    run = [] if indexed else list(itertools.islice(items, start, start + size))
    sample = run or [items[index] for index in random.Random(0).sample(range(total), size)]
    if sum(id(item) in counted for item in itertools.islice(items, 2)) == 2:
        return 0.0  # another view of the same objects
    counted.update(map(id, itertools.islice(items, SMALL)))
    hits: Counter[int] = Counter()  # for each page, the sampled entries that lie on it
    nested = 0.0
    for item in sample:
        item_pages: set[int] = set()
        nested += _note_pages(item, item_pages, depth=3)
        hits.update(item_pages)
    once = sum(count == 1 for count in hits.values())
    twice = sum(count == 2 for count in hits.values())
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
