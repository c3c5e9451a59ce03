"""Puts a disposable copy of a loader into a known state, and reads its dataset as it would."""

import multiprocessing
import time
from collections.abc import Iterable
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from ddp_bench.base import _compat
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.attributes import nested_datasets
from ddp_bench.loader.inspection.loaders import Loader


def samplers_of(loader: Loader) -> list[Any]:
    """The sampler that the loader iterates, then those that it wraps."""
    found: list[Any] = [loaders.index_sampler(loader)]
    for sampler in found:
        for name, value in _attributes(sampler).items():
            if _is_sampler(name, value) and all(value is not known for known in found):
                found.append(value)
    return found


def set_epoch_targets(loader: Loader) -> list[Any]:
    """What a training script would call `set_epoch` on: the outermost sampler and dataset that
    have it. If one of them fails to pass it on, the audit should find that."""
    chains = [loader], samplers_of(loader), nested_datasets(loader.dataset)
    firsts = (next((x for x in chain if hasattr(x, "set_epoch")), None) for chain in chains)
    return [target for target in firsts if target is not None]


def start_epoch(loader: Loader, epoch: int) -> None:
    """Calls `set_epoch` as a training script would."""
    for target in set_epoch_targets(loader):
        target.set_epoch(epoch)


def unshare_counters(loader: Loader) -> None:
    """Gives this fork its own copy of counters in shared memory, where an epoch is often kept."""
    owners = [*samplers_of(loader), *nested_datasets(loader.dataset)]
    helpers = [value for owner in owners for value in _attributes(owner).values()]
    context = multiprocessing.get_context(_start_method(loader))
    copies: dict[int, tuple[Any, Any]] = {}  # keeps the original alive, so that its id stays unique
    for attributes in map(_attributes, owners + helpers):
        for name, value in attributes.items():
            if id(value) not in copies and (own := _own_copy(value, context)) is not None:
                copies[id(value)] = value, own
            if id(value) in copies:
                attributes[name] = copies[id(value)][1]


def plain_loader(loader: Loader, workers: int, **arguments: Any) -> Loader:
    """A loader of the same dataset, whose workers are started and seeded as the user's are. They
    may be spawned, so `arguments` must be picklable."""
    return DataLoader(
        loader.dataset,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        generator=loader.generator,
        multiprocessing_context=_start_method(loader) if workers else None,
        persistent_workers=bool(workers and loader.persistent_workers),
        **arguments,
    )


def read_batches(loader: Loader, samples: int, seconds: float) -> None:
    """Reads batches as the job does, with none of the audit's code: an error is the job's own."""
    start_epoch(loader, 0)
    workers = min(loader.num_workers, 1)
    order: dict[str, Any] = {"batch_sampler": loader.batch_sampler}
    if loaders.is_stream(loader):
        workers = loader.num_workers
        order = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        order = {"batch_size": None, "sampler": loader.sampler}
    deadline = time.monotonic() + seconds
    for count, _ in enumerate(plain_loader(loader, workers, collate_fn=loader.collate_fn, **order)):
        enough = count * (loader.batch_size or 1) >= samples or time.monotonic() > deadline
        if enough and count + 1 >= workers:
            return


class DatasetReference:
    """Lets a collate function reach the dataset. `get()` is the copy that its own process reads."""

    def __init__(self, dataset: Any = None) -> None:
        self._dataset = dataset

    def get(self) -> Any:
        info = get_worker_info()
        return info.dataset if info else self._dataset

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DatasetReference, ()


def _start_method(loader: Loader) -> str:
    """Fork, which is far quicker, unless the user chose otherwise."""
    return loaders.start_method(loader) if loaders.asks_for_spawn(loader) else "fork"


def _is_sampler(name: str, value: Any) -> bool:
    """Whether a sampler's attribute looks like another sampler that it wraps."""
    if isinstance(value, Sampler):
        return True
    if not isinstance(value, Iterable) or isinstance(value, Dataset):
        return False
    if name.endswith("sampler"):
        return True
    return bool(_attributes(value)) and not hasattr(value, "__getitem__")


def _attributes(owner: Any) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _own_copy(value: Any, context: Any) -> Any:
    """A new shared counter with the same value, or None if the value is no shared counter."""
    if isinstance(value, Synchronized):
        return context.Value(type(value.get_obj()), value.get_obj().value)
    if _compat.is_raw_value(value):
        return context.RawValue(type(value), value.value)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1:
        return value.clone().share_memory_() if value.is_shared() else None
    return None
