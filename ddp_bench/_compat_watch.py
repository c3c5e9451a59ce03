"""The private names of torch that watching a job uses. See `_compat.py`."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

PRIVATE_NAMES = {
    "torch.utils.data.dataloader": ("_BaseDataLoaderIter",),
    "a DataLoader's iterator": ("_collate_fn", "_next_index", "_num_workers", "_sampler_iter"),
}


class BatchObserver(Protocol):
    def collate(self, loader: Any) -> Callable[[Any], Any]: ...

    def follow(self, sampler_iterator: object) -> None: ...

    def indices(self, indices: Any, to_workers: bool) -> Any: ...


def observe_iterators(observer_for: Callable[[Any], BatchObserver | None]) -> None:
    """Has each new iterator of torch or torchdata take its collate function from
    `observer_for(loader)`, and pass its indices through it. The loader itself is unchanged."""
    from torch.utils.data import dataloader

    base: Any = dataloader._BaseDataLoaderIter
    stock_init, stock_next_index = base.__init__, base._next_index

    @functools.wraps(stock_init)
    def init(iterator: Any, loader: Any) -> None:
        stock_init(iterator, loader)
        known = type(iterator).__module__.startswith(("torch.", "torchdata."))
        if known and (observer := observer_for(loader)):
            iterator.batch_observer, iterator._collate_fn = observer, observer.collate(loader)

    def next_index(iterator: Any) -> Any:
        indices = stock_next_index(iterator)
        if observer := getattr(iterator, "batch_observer", None):
            observer.follow(iterator._sampler_iter)
            return observer.indices(indices, iterator._num_workers > 0)
        return indices

    base.__init__, base._next_index = init, next_index
