"""Puts a tuner behind a loader: each loader of `run --tune`, or one given to `adaptive`."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import MARK
from ddp_bench.job.in_rank import watcher
from ddp_bench.job.in_rank.monitor import LoaderMonitor
from ddp_bench.job.in_rank.periods import Period, SettingsValues
from ddp_bench.job.tuner.decoded_cache import node_cache, use_of
from ddp_bench.job.tuner.report import ChangeLog, TuningReport, log_line
from ddp_bench.job.tuner.tuner import LiveTuner
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.hooks.loader_names import rebuilds_loaders
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.resizable.allocator import keep_freed_memory
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.iterator import resizable_iterator
from ddp_bench.loader.resizable.stock_workers import reuse_buffers
from ddp_bench.loader.safety.loader_rules import why_own_iterator, why_stock

_REBUILDING_FRAMES = 12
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
    global _tunes_all, _cache_for_all
    _tunes_all, _cache_for_all = True, decoded_cache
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
    mark.max_memory, mark.decoded_cache = max_memory, decoded_cache
    interception.intercept_iter(type(loader))
    reason = why_own_iterator(loader)
    if reason and not _tuner_in(_monitor_of(loader)):
        if not (_tunes_all or _compat.has_own_iterator(loader)):
            reason += " ddp-bench run --tune sees that iterator start, and may tune it."
        mark.report.notes[:] = [_left_alone(name, reason)]
    return mark.report


@functools.cache
def _install() -> None:
    watcher.install()
    interception.listen(_on_iter, _inherit_mark)
    _compat.replace_iterators(_make_iterator)


def _inherit_mark(loader: loaders.Loader, frame: FrameType) -> None:
    """Lightning and Accelerate have the user's loader at hand while they build its replacement."""
    datasets = loader.dataset, getattr(loader.dataset, "__dict__", {}).get("dataset")  # a stream's
    stack = itertools.islice(traceback.walk_stack(frame), _REBUILDING_FRAMES)
    for value in (v for each, _ in stack if rebuilds_loaders(each) for v in each.f_locals.values()):
        marked = issubclass(type(value), DataLoader) and MARK in vars(value)
        if marked and any(value.dataset is dataset for dataset in datasets):
            mark = vars(loader)[MARK] = vars(value)[MARK]
            vars(loader)["tuning_report"] = mark.report
            interception.intercept_iter(type(loader))
            return


def _monitor_of(loader: loaders.Loader) -> LoaderMonitor | None:
    """None unless the loader is to be tuned."""
    return watcher.monitor_of(loader) if _tunes_all or MARK in vars(loader) else None


def _on_iter(loader: loaders.Loader, start: interception.StartIterator) -> Iterator[Any]:
    monitor = _monitor_of(loader)
    if monitor:
        monitor.safely(_speed_up_workers, loader, monitor)
    if monitor and not _tuner_in(monitor):
        monitor.safely(_note_own_iterator, loader, monitor)
    return start()


def _speed_up_workers(loader: loaders.Loader, monitor: LoaderMonitor) -> None:
    """This serves torch's own workers too, such as a stream's."""
    setups, mark = monitor.costs.worker_setups, vars(loader).get(MARK)
    if keep_freed_memory not in setups:
        setups.append(keep_freed_memory)
        if not mark or mark.max_memory is None:  # no tuner could stop torch's workers keeping them
            setups.append(reuse_buffers)
    size_bytes = (mark and mark.decoded_cache) or _cache_for_all
    if size_bytes and (cache := node_cache(size_bytes)).setup not in setups:
        setups.append(cache.setup)

        def report_use(period: Period) -> None:
            if period.ends_epoch or not monitor.tuned or period.seconds > 1.0:
                monitor.cache_used(use := use_of(cache))
                if mark:
                    mark.report.decoded_cache = use

        monitor.listeners.append(report_use)


def _note_own_iterator(loader: loaders.Loader, monitor: LoaderMonitor) -> None:
    if reason := why_own_iterator(loader):
        text = _left_alone(monitor.name, reason) if MARK not in vars(loader) else reason
        monitor.describe(loader)
        monitor.recommend(loaders.settings_of(loader), text)


@functools.lru_cache(256)
def _left_alone(name: str, reason: str) -> str:
    """Logs it, once."""
    log_line(name, text := f"Its settings stay as they are. {reason}")
    return text


def _make_iterator(loader: loaders.Loader, make_stock: Callable[[], Any]) -> Any:
    monitor = _monitor_of(loader)
    if monitor:  # a subclass may start its iterator as it is built
        monitor.safely(_speed_up_workers, loader, monitor)
    tuner = monitor.safely(_prepare, loader, monitor) if monitor else None
    return (
        resizable_iterator(loader, tuner.control) if tuner and not tuner.why_stock else make_stock()
    )


def _tuner_in(monitor: LoaderMonitor | None) -> LiveTuner | None:
    listeners = monitor.listeners if monitor else ()
    return next((each for each in listeners if isinstance(each, LiveTuner)), None)


def _prepare(loader: loaders.Loader, monitor: LoaderMonitor) -> LiveTuner:
    """The loader's tuner. Under `run`, it outlives a loader that the script builds again."""
    mark, given, tuner = vars(loader).get(MARK), loaders.settings_of(loader), _tuner_in(monitor)
    if not (tuner and tuner.control.given == given):
        monitor.describe(loader)  # a subclass may start its iterator as it is built
        report = mark.report if mark else TuningReport(given, given, given)
        report.given = report.settings = report.recommended = given
        change_log = ChangeLog(mark.name if mark else monitor.name, report, monitor)
        control, old = LoaderControl(given, monitor.costs), tuner
        dataset = type(loader.dataset).__name__
        tuner = LiveTuner(control, monitor, change_log, dataset, mark.max_memory if mark else None)
        monitor.listeners[:] = [*(each for each in monitor.listeners if each is not old), tuner]
        monitor.settings, monitor.tuned = SettingsValues.of(given), True
    tuner.why_stock = why_stock(loader)
    return tuner
