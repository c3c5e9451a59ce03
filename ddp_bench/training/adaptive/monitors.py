"""Finds the monitor that feeds a loader's tuner, with or without `run` around the job."""

import weakref
from typing import cast

from ddp_bench.training import hook, watcher
from ddp_bench.training.monitor import LoaderMonitor

_OWN_MONITORS: dict[int, LoaderMonitor] = {}


def monitor_of(loader: hook.Loader) -> LoaderMonitor:
    """The monitor that `run` has for this loader, or else one that lives as long as the loader."""
    if (name := hook.loader_name(loader)) and (monitor := watcher.monitor_named(name)):
        return cast(LoaderMonitor, monitor)
    if id(loader) not in _OWN_MONITORS:
        _OWN_MONITORS[id(loader)] = LoaderMonitor(type(loader).__name__)
        weakref.finalize(loader, _OWN_MONITORS.pop, id(loader))
    return _OWN_MONITORS[id(loader)]
