"""Puts a tuner behind a loader: each loader of `run --tune`, or one given to `adaptive`.

What a loader gets depends on the workers that its script asks for. With none, it gets only the
decoded cache. With one or more, its workers also reuse their memory. With two or more, and nothing
against it in `loader_rules`, it gets a resizable iterator and a `LiveTuner`. All others keep
torch's own iterator.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import MARK, LoaderSpec
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.job.in_rank import watcher
from ddp_bench.job.in_rank.monitor import LoaderMonitor
from ddp_bench.job.in_rank.periods import Period, SettingsValues
from ddp_bench.job.tuner.decoded_cache import node_cache, use_of
from ddp_bench.job.tuner.report import ChangeLog, TuningReport, left_alone_note
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.hooks.loader_names import rebuilds_loaders
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.resizable.allocator import keep_freed_memory
from ddp_bench.loader.resizable.buffers import reuse_buffers
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.iterator import resizable_iterator
from ddp_bench.loader.safety.inspection import inspect_loader
from ddp_bench.loader.safety.loader_rules import why_not_resizable, why_own_iterator

_REBUILDING_FRAMES = 12  # how far up the stack a framework that rebuilds a loader is looked for
_tunes_all = False
_cache_for_all: int | None = None  # bytes


@dataclass(eq=False)
class _Mark:
    """What `adaptive` leaves in the loader's attributes."""

    name: str
    report: TuningReport
    max_memory: int | None
    decoded_cache: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _install()  # as in a spawned rank


def tune_every_loader(decoded_cache: int | None) -> None:
    """The entry point of `run --tune` in each process of the job."""
    global _tunes_all, _cache_for_all
    _tunes_all = True
    _cache_for_all = decoded_cache
    _install()


def make_adaptive(
    loader: loaders.Loader,
    name: str,
    report: TuningReport,
    max_memory: int | None,
    decoded_cache: int | None,
) -> TuningReport:
    """Marks the loader, unless it is marked already. Returns the report that it keeps."""
    _install()
    mark: _Mark = vars(loader).setdefault(MARK, _Mark(name, report, max_memory))
    mark.max_memory = max_memory
    mark.decoded_cache = decoded_cache
    interception.intercept_iter(type(loader))
    monitor = _monitor_of(loader)
    reason = why_own_iterator(loader)
    if monitor and reason and not monitor.tuner:
        if not (_tunes_all or _compat.has_own_iterator(loader)):
            reason += " ddp-bench run --tune sees that iterator start, and may tune it."
        monitor.safely(_leave_alone, loader, monitor, reason)
    return mark.report


@functools.cache
def _install() -> None:
    watcher.install()
    interception.listen(_on_iter, _inherit_mark)
    _compat.replace_iterators(_make_iterator)


def _inherit_mark(loader: loaders.Loader, frame: FrameType) -> None:
    """Passes `adaptive` on to the loader that Lightning or Accelerate builds in the user's place.

    They have the user's loader in a local variable while they do so.
    """
    # Accelerate wraps an IterableDataset in one of its own.
    datasets = loader.dataset, getattr(loader.dataset, "__dict__", {}).get("dataset")
    stack = itertools.islice(traceback.walk_stack(frame), _REBUILDING_FRAMES)
    for rebuilder in filter(rebuilds_loaders, (each for each, _ in stack)):
        for value in rebuilder.f_locals.values():
            is_marked = issubclass(type(value), DataLoader) and MARK in vars(value)
            if is_marked and any(value.dataset is dataset for dataset in datasets):
                mark = vars(loader)[MARK] = vars(value)[MARK]
                vars(loader)["tuning_report"] = mark.report
                interception.intercept_iter(type(loader))
                return


def _monitor_of(loader: loaders.Loader) -> LoaderMonitor | None:
    """The loader's monitor, or None unless the loader is to be tuned."""
    return watcher.monitor_of(loader) if _tunes_all or MARK in vars(loader) else None


def _on_iter(loader: loaders.Loader, start: interception.StartIterator) -> Iterator[Any]:
    """Sees to a loader that makes its own iterator, and so never comes to `_make_iterator`."""
    if monitor := _monitor_of(loader):
        monitor.safely(_speed_up, loader, monitor)
        is_new = not (monitor.tuner or monitor.why_left_alone)
        if is_new and (reason := monitor.safely(why_own_iterator, loader)):
            monitor.safely(_leave_alone, loader, monitor, reason)
    return start()


def _make_iterator(loader: loaders.Loader, make_stock: Callable[[], Any]) -> Any:
    """Stands in where torch builds an iterator: returns a resizable one, or else the stock one."""
    monitor = _monitor_of(loader)
    control = monitor.safely(_prepare, loader, monitor) if monitor else None
    return resizable_iterator(loader, control) if control else make_stock()


def _prepare(loader: loaders.Loader, monitor: LoaderMonitor) -> LoaderControl | None:
    """The control of the loader's tuner, or None if it keeps torch's iterator.

    Under `run`, a tuner outlives a loader that the script builds again with the same settings.
    """
    _speed_up(loader, monitor)  # a subclass may start its iterator as it is built, before `iter`
    if reason := why_not_resizable(loader):
        _leave_alone(loader, monitor, reason)
        return None
    # The search is slow to import, and a job with no such loader never needs it.
    from ddp_bench.job.tuner.team import Team
    from ddp_bench.job.tuner.tuner import LiveTuner

    given = loaders.settings_of(loader)
    if isinstance(monitor.tuner, LiveTuner) and monitor.tuner.control.script_settings == given:
        return monitor.tuner.control
    change_log = _new_change_log(loader, monitor)
    control = LoaderControl(given, monitor.costs)
    team = Team(f"{change_log.name} {given} {type(loader.dataset).__name__}")
    monitor.tuner = LiveTuner(
        control, monitor, change_log, _spec_of(loader), team, _max_memory_of(loader)
    )
    monitor.settings = SettingsValues.of(given)
    monitor.tuned = True
    return control


def _leave_alone(loader: loaders.Loader, monitor: LoaderMonitor, reason: str) -> None:
    """Says once why the loader's settings stay. `adaptive` also gets advice for its report."""
    if monitor.why_left_alone == reason and not monitor.tuned:
        return
    monitor.why_left_alone = reason
    monitor.tuner = None
    monitor.tuned = False
    change_log = _new_change_log(loader, monitor)
    change_log.note(left_alone_note(reason))
    if MARK in vars(loader):
        from ddp_bench.job.tuner.adviser import Adviser

        monitor.tuner = Adviser(change_log, _spec_of(loader), _max_memory_of(loader))


def _new_change_log(loader: loaders.Loader, monitor: LoaderMonitor) -> ChangeLog:
    monitor.describe(loader)
    mark = vars(loader).get(MARK)
    given = loaders.settings_of(loader)
    report = mark.report if mark else TuningReport(given, given, given)
    report.given = report.settings = report.recommended = given
    return ChangeLog(mark.name if mark else monitor.name, report, monitor)


def _spec_of(loader: loaders.Loader) -> LoaderSpec:
    spec = inspect_loader(loader, this_rank())
    return replace(spec, own_settings=loaders.settings_of(loader))


def _max_memory_of(loader: loaders.Loader) -> int | None:
    mark: _Mark | None = vars(loader).get(MARK)
    return mark.max_memory if mark else None


def _speed_up(loader: loaders.Loader, monitor: LoaderMonitor) -> None:
    """Adds what makes batches cheaper and leaves them the same. It serves torch's workers too."""
    setups = monitor.costs.worker_setups
    mark = vars(loader).get(MARK)
    if keep_freed_memory not in setups:
        setups.append(keep_freed_memory)
        if _max_memory_of(loader) is None:  # idle buffers are memory that no budget counts
            setups.append(reuse_buffers)
    size_bytes = (mark and mark.decoded_cache) or _cache_for_all
    if not size_bytes:
        return
    cache = node_cache(size_bytes)
    if cache.setup in setups:
        return
    setups.append(cache.setup)
    monitor.costs.rank_setups.append(cache.setup)

    def report_use(period: Period) -> None:
        # While the tuner measures, periods are too short for each to carry a report.
        if period.ends_epoch or not monitor.tuned or period.seconds > 1.0:
            use = use_of(cache)
            monitor.cache_used(use)
            if mark:
                mark.report.decoded_cache = use

    monitor.listeners.append(report_use)
