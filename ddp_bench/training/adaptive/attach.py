"""Puts a tuner behind a loader: each loader of `run --tune`, or one given to `adaptive`."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ddp_bench import _compat
from ddp_bench.data import loaders
from ddp_bench.training import hook
from ddp_bench.training.adaptive.announcer import Announcer
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.iterator import AdaptiveIterator
from ddp_bench.training.adaptive.mark import AdaptiveCollate, mark_of
from ddp_bench.training.adaptive.monitors import monitor_of
from ddp_bench.training.adaptive.report import TuningReport, log_line
from ddp_bench.training.adaptive.stock import StockIterator, why_stock, why_untuned
from ddp_bench.training.adaptive.tuner import LiveTuner
from ddp_bench.training.monitor import LoaderMonitor


@dataclass
class _Attachment:
    monitor: LoaderMonitor
    control: LoaderControl | None = None


_ATTACHED: dict[int, _Attachment] = {}  # by the loader's id, for as long as it lives


def iterate(
    loader: loaders.Loader, monitor: LoaderMonitor, start: hook.StartIterator
) -> Iterator[Any]:
    """The iterator that `start()` makes, which is an adaptive one where that is safe."""
    install()
    monitor.safely(_attach, loader, monitor)
    return start()


def make_adaptive(
    loader: loaders.Loader, name: str, report: TuningReport, max_memory: int | None
) -> TuningReport:
    """Marks the loader, unless it is marked already. Returns the report that it keeps."""
    install()
    if mark := mark_of(loader):
        mark.max_memory = max_memory
        return mark.report
    if reason := why_untuned(loader):
        report.notes.append(reason)
        log_line(name, reason)
    else:  # Lightning replays this assignment on the loader that it builds in this one's place
        mark = AdaptiveCollate(loader.collate_fn, loader.dataset, name, report, max_memory)
        loader.collate_fn = mark
    return report


@functools.cache
def install() -> None:
    _compat.replace_iterators(_make_iterator)
    stock_iter = DataLoader.__iter__
    if hasattr(stock_iter, "intercepted"):  # `run` times every loader already
        return

    @functools.wraps(stock_iter)
    def timed_iter(loader: loaders.Loader) -> Iterator[Any]:
        if not mark_of(loader) or get_worker_info():
            return stock_iter(loader)
        return monitor_of(loader).timed(loader, lambda: stock_iter(loader))

    def costs_of(loader: loaders.Loader) -> Any:
        attached = _ATTACHED.get(id(loader))
        return attached.monitor.costs if attached and attached.control else None

    DataLoader.__iter__ = timed_iter  # type: ignore[method-assign, assignment]
    _compat.observe_iterators(costs_of)


def _attach(loader: loaders.Loader, monitor: LoaderMonitor) -> None:
    if id(loader) in _ATTACHED:
        return
    if reason := why_untuned(loader):
        _say_once(monitor.name, reason)
        monitor.recommend(loaders.settings_of(loader), reason)
    else:
        _ATTACHED[id(loader)] = _Attachment(monitor)
        weakref.finalize(loader, _detach, id(loader))


_say_once = functools.cache(log_line)


def _detach(loader_id: int) -> None:
    if control := _ATTACHED.pop(loader_id).control:
        control.close()


def _make_iterator(loader: loaders.Loader, make_stock: Callable[[], Any]) -> Any:
    if get_worker_info():
        return make_stock()
    if mark_of(loader):
        _attach(loader, monitor_of(loader))
    attached = _ATTACHED.get(id(loader))
    tuner = attached and attached.monitor.safely(_prepare, loader, attached)
    if not tuner:
        return make_stock()
    if tuner.stock:
        return StockIterator(tuner.control, make_stock())
    return AdaptiveIterator(tuner.control)


def _prepare(loader: loaders.Loader, attached: _Attachment) -> LiveTuner:
    """Readies the loader's tuner for an epoch."""
    monitor, control = attached.monitor, attached.control
    mark, given = mark_of(loader), loaders.settings_of(loader)
    plain = loaders.altered(loader, collate_fn=mark.collate_fn if mark else loader.collate_fn)
    tuner = next((each for each in monitor.listeners if isinstance(each, LiveTuner)), None)
    if not (control and control.given == given and control.loader.dataset is loader.dataset):
        if control:
            control.close()
        control = attached.control = LoaderControl(plain, monitor.costs)
        if tuner:  # under `run`, it outlives a loader that the script builds again
            control.inherit(tuner.control)
    control.loader = hook.ignore(plain)  # the script may have replaced its collate function
    if tuner and tuner.control.given == given:
        tuner.attach(control)
    else:
        monitor.listeners[:] = [each for each in monitor.listeners if each is not tuner]
        report = mark.report if mark else TuningReport(given, given, given)
        report.given = report.settings = report.recommended = given
        announcer = Announcer(mark.name if mark else monitor.name, report, monitor)
        tuner = LiveTuner(control, monitor, announcer, mark.max_memory if mark else None)
        monitor.listeners.append(tuner)
        monitor.settings, monitor.tuned = given, True
    tuner.stock = why_stock(loader)
    if not (tuner.stock or given.num_workers):  # it must not be read here before the check
        control.poll_check(wait=True)
        tuner.stock = control.objection()
    if tuner.stock:
        tuner.announcer.note(f"num_workers stays at {given.num_workers}. {tuner.stock}")
    tuner.prepare_epoch()
    return tuner
