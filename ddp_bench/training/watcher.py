"""The entry points of `ddp-bench run` in each process of the job.

A loader's spawned workers come here too, so the monitor is imported only once a loader is built.
"""

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from ddp_bench import _compat
from ddp_bench.training import hook
from ddp_bench.training.activity import ACTIVITY
from ddp_bench.training.faults import report_fault

_MONITORS: dict[str, Any] = {}  # by the loader's name; None after a fault
_watching = _tuning = False


def start_watching() -> None:
    global _watching
    _watching = True
    os.register_at_fork(after_in_child=_MONITORS.clear)
    ACTIVITY.count_optimizer_steps_and_saves()
    hook.install(_on_iter, on_build=_import_monitor)
    _compat.observe_iterators(_costs_of)


def start_tuning() -> None:
    global _tuning
    _tuning = True
    start_watching()


def monitor_named(name: str) -> Any:
    """The `ReportingMonitor` of the loaders with this name. None outside `run`."""
    if _watching and name not in _MONITORS:
        _MONITORS[name] = None
        try:
            from ddp_bench.training.reporting import ReportingMonitor

            _MONITORS[name] = ReportingMonitor(name)
        except Exception as error:
            report_fault(error, name)
    return _MONITORS.get(name)


def _import_monitor(loader: hook.Loader, frame: object) -> None:
    """Now, so that the script's own timing of its first epoch does not include the import."""
    with contextlib.suppress(Exception):  # reported when the loader is used
        import_module("ddp_bench.training.reporting")
        if _tuning:
            _import_tuner()


def _on_iter(loader: hook.Loader, start: hook.StartIterator) -> Iterator[Any]:
    monitor = monitor_named(hook.loader_name(loader) or "")
    if monitor is None:
        return start()
    iterate = monitor.safely(_import_tuner) if _tuning else None
    timed: Iterator[Any] = monitor.timed(
        loader, (lambda: iterate(loader, monitor, start)) if iterate else start
    )
    return timed


def _import_tuner() -> Any:
    return import_module("ddp_bench.training.adaptive").iterate


def _costs_of(loader: hook.Loader) -> Any:
    name, context = hook.loader_name(loader), getattr(loader, "multiprocessing_context", None)
    # Workers that are threads, as in MONAI, never unpickle our stand-in for the indices.
    processes = context is None or type(context).__module__.startswith("multiprocessing.")
    monitor = name and processes and not hook.in_worker() and monitor_named(name)
    return monitor.costs if monitor and monitor.on else None
