"""The one interception of `DataLoader`: tells listeners of each loader that is built or iterated.

It wraps two things that the class already has, and adds no attribute to the class or to a loader.
Subclasses are covered, and so are the loaders that Lightning and Accelerate rebuild. Accelerate's
own wrappers are not DataLoaders: what is seen is the DataLoader inside them.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import OUR_COPY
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
_SEEN: dict[int, str | None] = {}  # the name of each living loader that was announced, by its id


def listen(on_iter: OnIter | None = None, on_build: OnBuild | None = None) -> None:
    """Adds listeners, which are not called in a worker.

    From now on `iter(loader)` returns `on_iter(loader, start)`, where `start()` returns the
    iterator that the loader would have given.

    `on_build(loader, frame)` is called once for each loader, when its constructor has set its
    dataset and its worker count. For one that was copied or unpickled, that is at its first `iter`.
    """
    if not (_ON_ITER or _ON_BUILD):
        _intercept_building()
        intercept_iter(DataLoader)
    if on_iter:
        _ON_ITER.append(on_iter)
    if on_build:
        _ON_BUILD.append(on_build)


def give_name(loader: Loader, frame: FrameType) -> str:
    """For `on_build`: names the loader by where the user built it, such as `train.py:88`."""
    name = NAMES.assign(loader.dataset, frame)
    _SEEN[id(loader)] = name
    intercept_iter(type(loader))
    return name


def loader_name(loader: Loader) -> str | None:
    """The loader's name. None for a copy of our own, and for a loader that was given no name."""
    return _SEEN.get(id(loader))


def was_built_first(loader: Loader) -> bool:
    return loader_name(loader) == NAMES.first


def ignore(loader: Loader) -> Loader:
    """Takes the loader's name away, so that it is no longer watched."""
    _SEEN[id(loader)] = None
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
    """Has the class's `__iter__` go through the listeners, unless it does so already."""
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
        if "dataset" in vars(loader):  # a wrapper may subclass DataLoader only to pass for one
            _announce((loader, sys._getframe(1)))
        NAMES.mark_used(loader_name(loader) or "")
        start: StartIterator = functools.partial(stock_iter, loader)
        for on_iter in reversed(_ON_ITER):
            start = functools.partial(on_iter, loader, start)
        return start()

    vars(intercepted_iter)["intercepted"] = True
    loader_class.__iter__ = intercepted_iter  # type: ignore[method-assign]


def _intercept_building() -> None:
    """Wraps the setter of `multiprocessing_context`, which every loader's constructor uses.

    Some loaders, such as StatefulDataLoader, skip `DataLoader.__init__`. A patch of `__setattr__`
    would not last, since Lightning swaps that method and swaps it back.
    """
    stock = vars(DataLoader)["multiprocessing_context"]

    def set_context(loader: Loader, context: Any) -> None:
        if "dataset" in vars(loader):
            _announce((loader, sys._getframe(1)))
        stock.fset(loader, context)

    DataLoader.multiprocessing_context = stock.setter(set_context)  # type: ignore[method-assign]


@not_compiled
def _announce(loader_and_frame: tuple[Loader, FrameType]) -> None:
    """Tells the listeners of a loader that is new to them."""
    loader, frame = loader_and_frame
    if id(loader) in _SEEN or OUR_COPY in vars(loader) or in_worker():
        return
    _SEEN[id(loader)] = None
    weakref.finalize(loader, _SEEN.pop, id(loader)).atexit = False
    for on_build in _ON_BUILD:
        try:
            on_build(loader, frame)
        except Exception as error:
            report_fault(error, type(loader).__name__)
