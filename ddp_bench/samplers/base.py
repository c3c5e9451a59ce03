"""What the samplers share: a rank, a seed and an epoch."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import Sampler

from ddp_bench.base.errors import UserError

T = TypeVar("T")
CHUNK = 1 << 16  # the indices that are turned into Python integers at a time


class RankSampler(Sampler[T]):
    """The base class of our samplers. It knows its rank, and seeds itself for each epoch."""

    def __init__(self, num_replicas: int | None, rank: int | None, seed: int) -> None:
        in_job = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if in_job else 1
        self.num_replicas = positive("num_replicas", num_replicas)
        if rank is None and num_replicas > 1 and not in_job:
            raise UserError("There is no process group to take the rank from: pass rank=.")
        if rank is None:
            rank = dist.get_rank() if num_replicas > 1 else 0
        if not 0 <= rank < num_replicas:
            raise UserError(f"rank is {rank}: give one from 0 to {num_replicas - 1}.")
        self.rank = rank
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Call it on every rank before each epoch, or all epochs get the same order."""
        self.epoch = epoch

    def _generator(self, *stream: int) -> np.random.Generator:
        """A generator for this seed and epoch.

        Different values of `stream` give independent ones.
        """
        # Not seed + epoch, under which the next seed replays this one's epochs, one early.
        return np.random.default_rng([int(n) % 2**64 for n in (self.seed, self.epoch, *stream)])


def positive(name: str, value: object) -> int:
    """The value of the argument `name`, which must be a whole number above 0."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise UserError(f"{name} is {value!r}: give a whole number, 1 or more.")
    return int(value)


def per_sample(name: str, values: Any, dtype: type | None = None) -> NDArray[Any]:
    """A list, array or tensor of one value a sample, as an array."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().numpy()
    try:
        array: NDArray[Any] = np.asarray(values, dtype=dtype)
        if array.ndim == 1:
            return array
    except (TypeError, ValueError):
        pass
    raise UserError(f"{name} is not one value a sample: give a flat list, array or tensor.")


def as_ints(indices: NDArray[Any]) -> Iterator[int]:
    """The array's values as Python integers.

    They are converted in chunks, since a list of them takes five times the array's memory.
    """
    for start in range(0, len(indices), CHUNK):
        yield from indices[start : start + CHUNK].tolist()
