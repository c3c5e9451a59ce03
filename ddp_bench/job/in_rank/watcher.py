"""Gives a monitor to each loader that is watched: all of them under `ddp-bench run`, and otherwise
those that `adaptive` has marked.

A loader's spawned workers come here too, so the monitor is imported only once a loader is built.
"""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from ddp_bench.base import _compat
from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.base.records.loader_spec import MARK
from ddp_bench.job.in_rank.activity import ACTIVITY
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.hooks.faults import report_fault

if TYPE_CHECKING:
    from ddp_bench.job.in_rank.messages import LoaderFacts
    from ddp_bench.job.in_rank.monitor import LoaderMonitor
    from ddp_bench.job.in_rank.periods import LateSteps, Period
    from ddp_bench.job.in_rank.relay import Relay
    from ddp_bench.job.in_rank.reporting import ReportingMonitor

_MONITORS: dict[str, ReportingMonitor | None] = {}  # under `run`, by name; None after a fault
_MARKED: dict[int, LoaderMonitor] = {}  # otherwise by the loader's id, for as long as it lives
_BRIEF_S = 0.2  # a marked loader that is gone sooner costs next to nothing
_under_run = False
_relay: Relay | None = None


def start_watching() -> None:
    """The entry point of `ddp-bench run` in each process of the job."""
    global _under_run
    _under_run = True
    os.register_at_fork(after_in_child=_MONITORS.clear)
    _compat.observe_default_group(_on_group)
    ACTIVITY.count_optimizer_steps_and_saves()
    install()


def _on_group(group: Any) -> None:
    """Starts the relay at the first process group of several ranks."""
    global _relay
    if _relay is None and group is not None and group.size() > 1:
        try:
            from ddp_bench.job.in_rank.mailbox import mailbox
            from ddp_bench.job.in_rank.relay import Relay

            _relay = Relay(mailbox(), exchange_folder(), _flush_monitors)
            mailbox().subscribe(_relay)
        except Exception as error:
            report_fault(error, "the other nodes")


def _flush_monitors() -> None:
    for monitor in filter(None, _MONITORS.values()):
        monitor.flush()


def _tell_other_nodes(name: str, facts: LoaderFacts, period: Period | LateSteps) -> None:
    if _relay:
        _relay.add(name, facts, period)


@functools.cache
def install() -> None:
    """Hooks the building and the iterating of loaders, once."""
    interception.listen(_on_iter, _on_build)
    _compat.observe_iterators(_costs_of)


def monitor_of(loader: interception.Loader) -> LoaderMonitor | None:
    """The loader's monitor, or None if it is not watched.

    Under `run`, loaders of one name share it.
    """
    if interception.in_worker():
        return None
    if _under_run and (name := interception.loader_name(loader)):
        return _reporting_monitor(name)
    if MARK in vars(loader) and id(loader) not in _MARKED:
        from ddp_bench.job.in_rank.monitor import LoaderMonitor

        _MARKED[id(loader)] = LoaderMonitor(vars(loader)[MARK].name)
        _MARKED[id(loader)].keeps_periods_from = time.monotonic() + _BRIEF_S
        weakref.finalize(loader, _MARKED.pop, id(loader)).atexit = False
    return _MARKED.get(id(loader))


def training_monitor() -> LoaderMonitor | None:
    """Of the loaders that have given a batch, the one that has trained on most."""
    used = [each for each in (*_MONITORS.values(), *_MARKED.values()) if each and each.log.batches]
    return max(used, key=lambda each: (each.trains, each.log.batches), default=None)


def _reporting_monitor(name: str) -> LoaderMonitor | None:
    if name not in _MONITORS:
        _MONITORS[name] = None
        try:
            from ddp_bench.job.in_rank.reporting import ReportingMonitor

            _MONITORS[name] = ReportingMonitor(name, _tell_other_nodes)
        except Exception as error:
            report_fault(error, name)
    return _MONITORS[name]


def _on_build(loader: interception.Loader, frame: FrameType) -> None:
    if _under_run:
        interception.give_name(loader, frame)
        import ddp_bench.job.in_rank.reporting  # noqa: F401  # now, and not in the first epoch's time


def _on_iter(loader: interception.Loader, start: interception.StartIterator) -> Iterator[Any]:
    monitor = monitor_of(loader)
    return monitor.timed(loader, start) if monitor else start()


def _costs_of(loader: interception.Loader) -> Any:
    monitor = monitor_of(loader)
    return monitor and monitor.costs_for(loader)
