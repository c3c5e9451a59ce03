"""Notices every DataLoader that a process builds, and intercepts `iter(loader)`.

Subclasses are covered, and so are the loaders that Lightning and Accelerate rebuild. Accelerate's
own wrappers are not DataLoaders: what is seen is the DataLoader inside them.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ddp_bench.training.faults import report_fault
from ddp_bench.training.loader_names import LoaderNames

Loader = DataLoader[Any]
StartIterator = Callable[[], Iterator[Any]]
OnIter = Callable[[Loader, StartIterator], Iterator[Any]]

_NAME = "_ddp_bench_name"  # a plain string on the loader, so that it survives pickling
_NAMES = LoaderNames()


def install(on_iter: OnIter, on_build: Callable[[Loader, FrameType], None] | None = None) -> None:
    """From now on `iter(loader)` returns `on_iter(loader, start)`, where `start()` returns the
    iterator that the loader would have given. `on_build(loader, frame)` is called as each loader
    gets its dataset. Call this once in a process."""
    stock_setattr = DataLoader.__setattr__

    # Every loader sets its dataset, but some, such as StatefulDataLoader, skip DataLoader.__init__.
    @functools.wraps(stock_setattr)
    def set_attribute(loader: Loader, attribute: str, value: Any) -> None:
        stock_setattr(loader, attribute, value)
        if attribute == "dataset" and not in_worker():
            try:
                vars(loader)[_NAME] = _NAMES.assign(value, sys._getframe(1))
                _intercept_iter(type(loader), on_iter)
            except Exception as error:
                report_fault(error, type(loader).__name__)
            if on_build:
                on_build(loader, sys._getframe(1))

    DataLoader.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]
    _intercept_iter(DataLoader, on_iter)


def loader_name(loader: Loader) -> str | None:
    """Where the user built it, such as `train.py:88`. None for a loader that is ignored, or that
    was built before `install`."""
    return vars(loader).get(_NAME)


def in_worker() -> bool:
    return get_worker_info() is not None


def was_built_first(loader: Loader) -> bool:
    return loader_name(loader) == _NAMES.first


def ignore(loader: Loader) -> Loader:
    """Hides a loader of our own, or a copy of the user's, from `on_iter`."""
    vars(loader).pop(_NAME, None)
    return loader


def _intercept_iter(loader_class: type[Loader], on_iter: OnIter) -> None:
    stock_iter = loader_class.__iter__
    if getattr(stock_iter, "intercepted", False):
        return

    @functools.wraps(stock_iter)
    def intercepted_iter(loader: Loader) -> Iterator[Any]:
        name, outermost = loader_name(loader), type(loader).__iter__
        through_super = outermost is not intercepted_iter and hasattr(outermost, "intercepted")
        if name is None or through_super or in_worker():
            return stock_iter(loader)
        _NAMES.mark_used(name)
        return on_iter(loader, lambda: stock_iter(loader))

    vars(intercepted_iter)["intercepted"] = True
    loader_class.__iter__ = intercepted_iter  # type: ignore[method-assign, assignment]
