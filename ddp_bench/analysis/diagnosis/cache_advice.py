"""Advises the decoded cache: the size that it needs, and what it would save."""

import math
from typing import NamedTuple

from ddp_bench.base import units
from ddp_bench.base.records.run import Breakdown

_HIT_COST = 0.2  # a hit costs this share of a decode, to hash the file and copy the pixels
_SAFE_SHARE = 0.7  # the share of the free memory that the advice may take
_LEAST_HELD = 0.1  # a cache that holds a smaller share of the data is not advised
_MARGIN = 1.1  # the estimate of the data's size is raised by this factor


class Room(NamedTuple):
    """What a job has to cache, and the memory that it has for that."""

    samples: int | None  # the dataset's length, if it has one
    memory_bytes: int  # the free memory on one node
    is_cached: bool = False  # the job already has a cache, which holds all that it decodes


class CacheAdvice(NamedTuple):
    """The advice to use the decoded cache, and how much the cache would save."""

    change: str  # a sentence
    held: float  # the share of the data that it holds
    saved: float  # the share of the decoding that goes; 0 if too little of the data would fit


def cache_advice(breakdown: Breakdown, room: Room) -> CacheAdvice | None:
    """Works out the cache's size and saving. None if the loader uses no decoder that it serves."""
    found = breakdown.images
    if not found:
        return None
    counts = [count for count in (room.samples, found.files) if count]
    size = _SAFE_SHARE * room.memory_bytes / 2
    held = 1.0
    holds = ", if all of the data fits"
    if found.decoded_bytes and counts:
        needed = _MARGIN * min(counts) * found.decoded_bytes
        # A hit on an image still reads its file, so the files keep their share of the page cache.
        spare = _SAFE_SHARE * room.memory_bytes - min(counts) * (found.encoded_bytes or 0)
        size = max(0.0, min(needed, spare))
        held = size / needed
        too_large = f"Decoded, the data takes about {units.size(round(needed))}"
        if held < _LEAST_HELD:
            return CacheAdvice(
                f"{too_large}, so --decoded-cache would not fit in memory.", held, 0.0
            )
        holds = "" if held == 1 else f". {too_large}, so only {units.share(held)} of it fits"
    change = f"Decode each file once, with `run --tune --decoded-cache {_as_flag(size)}`{holds}."
    return CacheAdvice(change, held, held * found.cacheable_share * (1 - _HIT_COST))


def _as_flag(size_bytes: float) -> str:
    """Rounds a size up to a figure that a person would type: whole GB, or hundreds of MB."""
    if size_bytes > 5e9:
        return f"{math.ceil(size_bytes / 1e9)}GB"
    return f"{math.ceil(size_bytes / 1e8) * 100}MB"
