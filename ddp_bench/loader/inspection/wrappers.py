"""Loaders as projects have them: inside a wrapper, or with one iterator that never ends."""

import itertools
import types
from collections.abc import Iterator
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base import _compat
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.loader.inspection.references import attributes, entries

SingleReader = Literal["a batch each", "one batch, split"]
_DEPTH = 4  # how far inside a wrapper its DataLoader is looked for


def unwrap(data: Any) -> Any:
    """The DataLoader inside a wrapper such as WebLoader, timm's PrefetchLoader or one that
    Accelerate has prepared. Anything else, a map-style dataset included, is returned as it is."""
    kind = type(data)  # Accelerate's wrapper passes isinstance(data, DataLoader)
    map_style = hasattr(kind, "__getitem__") and not issubclass(kind, IterableDataset)
    if map_style or not hasattr(kind, "__iter__"):
        return data
    if issubclass(kind, DataLoader) and kind.__iter__ is DataLoader.__iter__:
        return data
    # Search level by level. A wrapper around several loaders is left as it is.
    level = [data]
    for _ in range(_DEPTH):
        level = [part for owner in level for part in _parts(owner)]
        inner = {id(part): part for part in level if _is_loader(part) and part is not data}
        if inner:
            return unwrap(*inner.values()) if len(inner) == 1 else data
    return data


def single_reader(data: Any) -> SingleReader | None:
    """Says what rank 0 fetches in a step, if Accelerate has it read for all ranks; else None."""
    if any(base.__name__ == "DataLoaderDispatcher" for base in type(data).__mro__):
        return "one batch, split" if data.split_batches else "a batch each"
    return None


def why_fixed(loader: Loader) -> str | None:
    """Why the loader ignores a change of its settings, if it does."""
    if type(loader).__iter__ is DataLoader.__iter__:
        return None
    for name, part in attributes(loader).items():
        reads_from = _compat.is_loader_iterator(part) or _is_loader(part)
        if name != _compat.LOADER_ITERATOR and (reads_from or type(part) is types.GeneratorType):
            return (
                f"{type(loader).__name__} reads from an iterator or loader that it has already "
                f"made (.{name}), so its settings cannot be changed."
            )
    return None


def restartable(loader: Loader) -> Loader:
    """Replaces a loader that keeps one endless iterator by one that can be started again.

    That is a stock DataLoader with the same dataset, indices and settings, whose workers persist.
    The original's iterator is never read. Any other loader is returned as it is.
    """
    if not why_fixed(loader):
        return loader
    state = {name: part for name, part in vars(loader).items() if not isinstance(part, Iterator)}
    stock = DataLoader.__new__(DataLoader)
    vars(stock).update(state, batch_sampler=loader.batch_sampler, sampler=loader.sampler)
    stock = loaders.altered(stock, persistent_workers=loader.num_workers > 0)
    if loaders.is_stream(loader) or (batches := loaders.batches_in(loader)) is None:
        return stock
    return loaders.with_index_sampler(stock, _OneEpoch(loaders.index_sampler(loader), batches))


class _OneEpoch:
    """An epoch's worth of a sampler that repeats for ever."""

    def __init__(self, endless: Any, batches: int) -> None:
        self.endless = endless
        self._batches = batches

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.endless, self._batches)


def _is_loader(part: Any) -> bool:
    return not issubclass(type(part), type) and isinstance(part, DataLoader)


def _parts(owner: Any) -> list[Any]:
    """The objects that a wrapper holds, among which its DataLoader may be."""
    if issubclass(type(owner), type | types.ModuleType | types.FunctionType):
        return []
    parts = attributes(owner)
    if issubclass(type(owner), DataLoader):  # a loader inside its dataset is not one that it wraps
        return [part for part in parts.values() if _is_loader(part)]
    return [*itertools.islice(entries(owner) or (), 16), *parts.values()]
