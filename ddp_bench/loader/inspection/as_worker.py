"""Reads a dataset outside a DataLoader, in the way that one of its workers would.

The dataset probe, the breakdown of a sample's time and the audit all read single samples. What they
learn holds for the real job only if they seed, start and read as torch does, so they share this.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ddp_bench.base import _compat


def seed_global_generators(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and torch. CUDA's are left alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def acting_as_worker(
    loader: DataLoader[Any], worker_id: int = 0, num_workers: int = 1, base_seed: int = 0
) -> Iterator[None]:
    """Makes this process look to the dataset like one of the loader's workers.

    As torch does, it seeds the global generators, sets what `get_worker_info()` returns, and calls
    the loader's `worker_init_fn`. Only `get_worker_info()` is put back afterwards, so use it in a
    process that will be thrown away.
    """
    _compat.seed_as_worker(base_seed, worker_id)
    info = _compat.worker_info(worker_id, num_workers, base_seed + worker_id, loader.dataset)
    previous = _compat.set_worker_info(info)
    try:
        if loader.worker_init_fn:
            loader.worker_init_fn(worker_id)
        yield
    finally:
        _compat.set_worker_info(previous)


def read_batch(dataset: Any, keys: Sequence[Any]) -> Any:
    """Reads the samples of a map-style dataset that a batch's collate function would be given.

    That is a list, unless the dataset has a `__getitems__` that returns something else.
    """
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(keys))
    return [dataset[key] for key in keys]
