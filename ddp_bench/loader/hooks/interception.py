"""The one interception of `DataLoader`: tells listeners of each loader that is built or iterated.

Subclasses are covered, and so are the loaders that Lightning and Accelerate rebuild. Accelerate's
own wrappers are not DataLoaders: what is seen is the DataLoader inside them.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import NAME
from ddp_bench.loader.hooks.faults import report_fault
from ddp_bench.loader.hooks.loader_names import LoaderNames
from ddp_bench.loader.hooks.recorder import worker_id

Loader = DataLoader[Any]
StartIterator = Callable[[], Iterator[Any]]
OnIter = Callable[[Loader, StartIterator], Iterator[Any]]
OnBuild = Callable[[Loader, FrameType], None]

NAMES = LoaderNames()
_ON_ITER: list[OnIter] = []
_ON_BUILD: list[OnBuild] = []


def listen(on_iter: OnIter, on_build: OnBuild) -> None:
    """From now on `iter(loader)` returns `on_iter(loader, start)`, where `start()` returns the
    iterator that the loader would have given. `on_build(loader, frame)` is called as each loader
    gets its dataset. Neither is called in a worker."""
    if not _ON_ITER:
        DataLoader.dataset = _DatasetSetter()  # type: ignore[assignment, misc]
        intercept_iter(DataLoader)
    _ON_ITER.append(on_iter)
    _ON_BUILD.append(on_build)


def give_name(loader: Loader, frame: FrameType) -> str:
    """For `on_build`: names the loader by where the user built it, such as `train.py:88`."""
    name = vars(loader)[NAME] = NAMES.assign(loader.dataset, frame)
    intercept_iter(type(loader))
    return name


def loader_name(loader: Loader) -> str | None:
    """None for a copy of our own, and for a loader that was given no name."""
    return vars(loader).get(NAME)


def was_built_first(loader: Loader) -> bool:
    return loader_name(loader) == NAMES.first


def ignore(loader: Loader) -> Loader:
    vars(loader).pop(NAME, None)
    return loader


def in_worker() -> bool:
    return worker_id() is not None


def not_compiled(function: Callable[[Any], Any]) -> Any:
    """Hides a method from torch.compile, which skips torch's loader but would trace our code."""
    hidden = None

    @functools.wraps(function)
    def call(owner: Any) -> Any:
        nonlocal hidden
        if hidden is None:
            if _compat.COMPILER not in sys.modules:  # importing it takes seconds
                return function(owner)
            hidden = torch.compiler.disable(function)
        return hidden(owner)

    return call


def intercept_iter(loader_class: type[Loader]) -> None:
    stock_iter = loader_class.__iter__
    if getattr(stock_iter, "intercepted", False):
        return

    @not_compiled
    @functools.wraps(stock_iter)
    def intercepted_iter(loader: Loader) -> Any:
        outermost = type(loader).__iter__
        through_super = outermost is not intercepted_iter and hasattr(outermost, "intercepted")
        if through_super or in_worker():
            return stock_iter(loader)
        NAMES.mark_used(loader_name(loader) or "")
        start: StartIterator = functools.partial(stock_iter, loader)
        for on_iter in reversed(_ON_ITER):
            start = functools.partial(on_iter, loader, start)
        return start()

    vars(intercepted_iter)["intercepted"] = True
    loader_class.__iter__ = intercepted_iter  # type: ignore[method-assign]


class _DatasetSetter:
    """Stands as `DataLoader.dataset`, and leaves reading it to the loader's own attributes.

    Every loader sets its dataset, but some, such as StatefulDataLoader, skip `DataLoader.__init__`.
    A patch of `__setattr__` would not last, since Lightning swaps that method and swaps it back.
    """

    def __set__(self, loader: Loader, dataset: Any) -> None:
        vars(loader)["dataset"] = dataset
        _tell_of_build((loader, sys._getframe(1)))

    def __delete__(self, loader: Loader) -> None:
        del vars(loader)["dataset"]


@not_compiled
def _tell_of_build(build: tuple[Loader, FrameType]) -> None:
    loader, caller = build
    for on_build in () if in_worker() else _ON_BUILD:
        try:
            on_build(loader, caller)
        except Exception as error:
            report_fault(error, type(loader).__name__)
