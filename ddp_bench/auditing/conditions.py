"""Putting a disposable copy of a loader into a known state, and fingerprinting what it yields."""

import dataclasses
import multiprocessing
import random
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from ddp_bench.auditing.evidence import Ints
from ddp_bench.data.attributes import nested_datasets
from ddp_bench.data.digest import digest

MAX_FIELDS = 8


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that the loader iterates, then those that it wraps."""
    found: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for sampler in found:
        for name, value in getattr(sampler, "__dict__", {}).items():
            wrapped = isinstance(value, Sampler) or (
                name.endswith("sampler") and isinstance(value, Iterable)
            )
            if wrapped and all(value is not known for known in found):
                found.append(value)
    return found


def epoch_takers(loader: DataLoader[Any]) -> list[Any]:
    """What a training script would call `set_epoch` on: the outermost sampler and dataset that
    have it. One that fails to pass it on is a fault to find."""
    chains = [loader], samplers_of(loader), nested_datasets(loader.dataset)
    firsts = (next((x for x in chain if hasattr(x, "set_epoch")), None) for chain in chains)
    return [taker for taker in firsts if taker is not None]


def start_epoch(loader: DataLoader[Any], epoch: int) -> None:
    for taker in epoch_takers(loader):
        taker.set_epoch(epoch)


def unshare_counters(loader: DataLoader[Any]) -> None:
    """A fork shares shared memory, where an epoch is often kept: gives this process its own."""
    owners = [*samplers_of(loader), *nested_datasets(loader.dataset)]
    helpers = [value for owner in owners for value in _attributes(owner).values()]
    copies: dict[int, tuple[Any, Any]] = {}  # holds the original, so that its id stays its own
    for attributes in map(_attributes, owners + helpers):
        for name, value in attributes.items():
            if id(value) not in copies and (own := _own_copy(value)) is not None:
                copies[id(value)] = value, own
            if id(value) in copies:
                attributes[name] = copies[id(value)][1]


def _attributes(owner: Any) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _own_copy(value: Any) -> Any:
    if isinstance(value, Synchronized):
        return multiprocessing.Value(type(value.get_obj()), value.get_obj().value)
    if hasattr(value, "_wrapper") and hasattr(value, "_type_") and hasattr(value, "value"):
        return multiprocessing.RawValue(type(value), value.value)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1:
        return value.clone().share_memory_() if value.is_shared() else None
    return None


def plain_loader(loader: DataLoader[Any], workers: int, **arguments: Any) -> DataLoader[Any]:
    """Over the same dataset, with workers that are seeded and set up as the loader's own are."""
    return DataLoader(
        loader.dataset,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        generator=loader.generator,
        multiprocessing_context="fork" if workers else None,
        **arguments,
    )


def fields_of(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        parts = list(sample.values())
    elif dataclasses.is_dataclass(sample):
        parts = [getattr(sample, field.name) for field in dataclasses.fields(sample)]
    else:
        parts = list(sample) if isinstance(sample, tuple) else [sample]
    if len(parts) > MAX_FIELDS:
        parts[MAX_FIELDS - 1 :] = [parts[MAX_FIELDS - 1 :]]
    return parts


def short_digest(item: Any) -> int:
    return int.from_bytes(digest(item)[:8], "little", signed=True)


def fingerprint(sample: Any) -> list[int]:
    return [short_digest(field) for field in fields_of(sample)]


def as_table(fingerprints: Sequence[list[int]]) -> Ints:
    width = max(map(len, fingerprints), default=1)
    rows = [row + [0] * (width - len(row)) for row in fingerprints]
    return np.array(rows, dtype=np.int64).reshape(len(rows), width)
