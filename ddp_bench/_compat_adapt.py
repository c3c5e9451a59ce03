"""The private names of torch that the adaptive loader uses. See `_compat.py`."""

from __future__ import annotations

import functools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ddp_bench import _compat

PRIVATE_NAMES = {
    "torch._utils": ("ExceptionWrapper",),
    "torch.multiprocessing": ("_set_thread_name",),
    "torch.utils.data._utils.fetch": ("_MapDatasetFetcher",),
    "torch.utils.data._utils.signal_handling": ("_set_worker_signal_handlers",),
    "torch.utils.data._utils.worker": ("_generate_state",),
    "a DataLoader": ("_get_iterator",),
    "a DataLoader's iterator": ("_num_workers", "_prefetch_factor", "_reset", "_try_put_index"),
}


class Resettable:
    """An iterator that a DataLoader with persistent workers can keep, and start again."""

    def restart(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:  # scripts call this on torch's iterator
        self.close()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.restart()


def replace_iterators(make: Callable[[Any, Callable[[], Any]], Iterator[Any]]) -> None:
    """Has every DataLoader get its iterator from `make(loader, make_stock_iterator)`. That is
    below `__iter__`, so a subclass's own `__iter__` still runs."""
    from torch.utils.data import DataLoader

    stock = DataLoader._get_iterator

    @functools.wraps(stock)
    def get_iterator(loader: Any) -> Any:
        return make(loader, lambda: stock(loader))

    DataLoader._get_iterator = get_iterator  # type: ignore[method-assign, assignment]


def has_own_iterator(loader: Any) -> bool:
    from torch.utils.data import DataLoader

    return type(loader)._get_iterator is not DataLoader._get_iterator


def restart_iterator(iterator: Any, loader: Any) -> None:
    """Begins the next epoch of a stock iterator whose workers persist."""
    iterator._reset(loader)


def change_prefetch(iterator: Any, old: int, new: int) -> None:
    """Changes how far ahead a running stock iterator works. A shallower queue drains."""
    surplus = vars(iterator).pop("_try_put_index", None)
    to_skip = (old - new) * iterator._num_workers + (surplus.left if surplus else 0)
    iterator._prefetch_factor = max(new, iterator._prefetch_factor)  # it is only asserted
    for _ in range(-to_skip):
        iterator._try_put_index()
    if to_skip > 0:
        iterator._try_put_index = _SkippedRequests(iterator, to_skip)


class _SkippedRequests:
    def __init__(self, iterator: Any, count: int) -> None:
        self._owner, self.left = weakref.ref(iterator), count

    def __call__(self) -> None:
        self.left -= 1
        if not self.left:
            del vars(self._owner())["_try_put_index"]


def kill_worker(process: Any) -> None:
    """Kills it if it is alive, and removes the sockets and shared memory that it leaves."""
    _compat._kill([process])


def start_as_worker(base_seed: int, worker_id: int) -> None:
    """Sets this process's signal handlers, name and seeds as a DataLoader's worker does."""
    import numpy as np
    import torch
    from torch.utils.data._utils import signal_handling, worker

    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    torch.multiprocessing._set_thread_name("pt_data_worker")
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(worker._generate_state(base_seed, worker_id))


def map_fetcher(dataset: Any, batched: bool, collate_fn: Any) -> Callable[[Any], Any]:
    """The function with which a DataLoader turns indices into a batch."""
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    fetch: Callable[[Any], Any] = _MapDatasetFetcher(dataset, batched, collate_fn, False).fetch
    return fetch


def wrap_exception(worker_id: int) -> Any:
    """The exception being handled, as a worker sends it. It has `exc_msg` and `reraise()`."""
    from torch._utils import ExceptionWrapper

    return ExceptionWrapper(where=f"in DataLoader worker process {worker_id}")
