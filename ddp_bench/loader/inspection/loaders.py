"""Copies of a DataLoader that differ in their settings and in nothing else."""

from __future__ import annotations

import copy
import functools
import multiprocessing
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import MARK, OUR_COPY

if TYPE_CHECKING:
    from ddp_bench.base.records.settings import Settings

Loader = DataLoader[Any]


def settings_of(loader: Loader) -> Settings:
    from ddp_bench.base.records.settings import Settings  # a job that is only watched is spared it

    return Settings.of(
        loader.num_workers, loader.prefetch_factor, loader.persistent_workers, loader.pin_memory
    )


def altered(loader: Loader, **attributes: Any) -> Loader:
    """Copies a loader, with these attributes changed and no workers running.

    A subclass's constructor may take anything, so none is called. DataLoader's own guard against
    assignment is passed by.
    """
    twin = copy.copy(loader)
    if hasattr(type(twin), "__del__"):  # it would end the original's workers
        kind: Any = type(twin)
        object.__setattr__(twin, "__class__", _without_finalizer(kind))
    vars(twin).update({**attributes, _compat.LOADER_ITERATOR: None, OUR_COPY: True})
    vars(twin).pop(MARK, None)
    if "next_iter_state" in vars(twin):  # a StatefulDataLoader's place fits one worker count only
        vars(twin).update(next_iter_state=None, _initial_iter_for_state_dict=False)
    return twin


@functools.cache
def _without_finalizer(kind: type) -> type:
    """A subclass whose `__del__` does nothing."""
    if kind.__del__ is _do_nothing:  # type: ignore[attr-defined]
        return kind
    return type(kind.__name__, (kind,), {"__del__": _do_nothing, "__module__": kind.__module__})


def _do_nothing(loader: Loader) -> None:
    pass


def with_settings(loader: Loader, settings: Settings) -> Loader:
    """Copies a loader with other settings.

    With no workers, it drops the arguments that need some.
    """
    need_workers = {} if settings.num_workers else {"timeout": 0, _compat.LOADER_CONTEXT: None}
    return altered(loader, **settings, **need_workers)


def forking(loader: Loader) -> Loader:
    """Copies a loader so that its workers are forked."""
    return altered(loader, **{_compat.LOADER_CONTEXT: multiprocessing.get_context("fork")})


def start_method(loader: Loader) -> str:
    """How the loader's workers would be started: fork, spawn or forkserver."""
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    # Asking without allow_none would fix the default, and the user could no longer set it.
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def asks_for_spawn(loader: Loader) -> bool:
    """Whether the user chose not to fork. A process that `mp.spawn` started only inherits that."""
    inherited = multiprocessing.parent_process() is not None
    if loader.multiprocessing_context is None:
        return start_method(loader) == "spawn" and not inherited
    return start_method(loader) != "fork"


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def index_sampler(loader: Loader) -> Any:
    """What the loader draws one item from for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: Loader, sampler: Any) -> Loader:
    """Copies a loader so that it draws its batches' indices from `sampler`."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return altered(loader, **{name: sampler})


def set_epoch(loader: Loader, epoch: int) -> None:
    """Tells the samplers the epoch.

    The dataset's own `set_epoch` is the training script's to call.
    """
    for sampler in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", loader.sampler)):
        if tell := getattr(sampler, "set_epoch", None):
            tell(epoch)


def batches_in(loader: Loader) -> int | None:
    """The loader's length, or None if it has none."""
    try:
        return len(altered(loader))  # len() leaves a mark on the loader of a stream
    except (TypeError, NotImplementedError):
        return None
