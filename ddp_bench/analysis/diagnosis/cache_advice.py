"""Advises the cache of decoded images: the size that it needs, and what it would save."""

import math
from typing import NamedTuple

from ddp_bench.base import units
from ddp_bench.base.records.run import Breakdown

_HIT_COST = 0.2  # of a decode: hashing the file, and copying the pixels
_SAFE_SHARE = 0.7  # of the free memory
_LEAST_HELD = 0.1


class Room(NamedTuple):
    samples: int | None  # in the dataset
    memory_bytes: int  # free on a node
    is_cached: bool = False  # the job has a cache, which takes all that it decodes


class CacheAdvice(NamedTuple):
    change: str  # a sentence
    held: float  # the share of the images that it holds
    saved: float  # the share of the decoding that goes


def cache_advice(breakdown: Breakdown, room: Room) -> CacheAdvice | None:
    """Every hit still reads its file, so the files keep their share of the page cache."""
    images = breakdown.images
    if not images:
        return None
    size, held, holds = _SAFE_SHARE * room.memory_bytes / 2, 1.0, ", if all its images fit"
    if images.decoded_bytes and images.encoded_bytes and room.samples:
        needed = 1.1 * room.samples * images.decoded_bytes
        size = min(needed, _SAFE_SHARE * room.memory_bytes - room.samples * images.encoded_bytes)
        held = size / needed
        holds = f", which holds {units.share(held)} of the images" * (held < 1)
    if held < _LEAST_HELD:
        return None
    flag = f"{math.ceil(size / 1e9)}GB" if size > 5e9 else f"{math.ceil(size / 1e8) * 100}MB"
    change = f"Decode each image once, with `run --tune --decoded-cache {flag}`{holds}."
    return CacheAdvice(change, held, held * images.cacheable_share * (1 - _HIT_COST))
