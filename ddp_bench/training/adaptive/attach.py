"""Puts a tuner behind a loader: each loader of `run --tune`, or one given to `adaptive`."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ddp_bench import _compat_adapt, _compat_watch
from ddp_bench.data import loaders
from ddp_bench.training import hook
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.iterator import AdaptiveIterator
from ddp_bench.training.adaptive.report import TuningReport, log_line
from ddp_bench.training.adaptive.stock import StockIterator, why_stock, why_untuned
from ddp_bench.training.adaptive.tuner import Tuner
from ddp_bench.training.monitor import LoaderMonitor, monitor_of

_TUNED: weakref.WeakKeyDictionary[loaders.Loader, tuple[Tuner, LoaderControl]]
_TUNED = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class AdaptiveCollate:
    """Marks a loader as adaptive. It stands in for the collate function, because Lightning and
    Accelerate carry that over when they rebuild a loader, and so does pickling."""

    collate_fn: Callable[[Any], Any]
    dataset: Any  # a loader of other data that borrows this function is not adaptive
    name: str
    report: TuningReport
    max_memory: int | None

    def __post_init__(self) -> None:
        _install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _install()

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "collate_fn"), name)


def iterate(
    loader: loaders.Loader, monitor: LoaderMonitor, start: hook.StartIterator
) -> Iterator[Any]:
    """The iterator that `start()` makes, which is an adaptive one where that is safe."""
    _install()
    monitor.safely(_prepare, loader, monitor)
    return start()


def mark(
    loader: loaders.Loader, name: str, report: TuningReport, max_memory: int | None
) -> TuningReport:
    """Makes the loader adaptive, unless it already is. Returns the report that it keeps."""
    if marked := mark_of(loader):
        marked.max_memory = max_memory
        return marked.report
    if reason := why_untuned(loader):
        report.notes.append(f"Its settings stay as they are. {reason}")
        log_line(name, report.notes[0])
    else:  # Lightning replays this assignment on the loader that it builds in this one's place
        loader.collate_fn = AdaptiveCollate(
            loader.collate_fn, loader.dataset, name, report, max_memory
        )
    return report


def mark_of(loader: loaders.Loader) -> AdaptiveCollate | None:
    found, dataset = vars(loader).get("collate_fn"), vars(loader).get("dataset")
    if isinstance(found, AdaptiveCollate) and get_worker_info() is None:
        inner = getattr(dataset, "__dict__", {}).get("dataset")  # Accelerate wraps a stream
        if found.dataset is dataset or (loaders.is_stream(loader) and found.dataset is inner):
            return found
    return None


def _prepare(loader: loaders.Loader, monitor: LoaderMonitor) -> None:
    marked, given = mark_of(loader), loaders.settings_of(loader)
    collate_fn = marked.collate_fn if marked else loader.collate_fn
    plain = hook.ignore(loaders.altered(loader, collate_fn=collate_fn))
    tuner = next((each for each in monitor.listeners if isinstance(each, Tuner)), None)
    control = _TUNED[loader][1] if loader in _TUNED else None
    if control and control.given == given and control.loader.dataset is loader.dataset:
        control.loader = plain  # the script may have replaced its collate function or generator
    else:
        control = LoaderControl(plain, monitor.costs)
        weakref.finalize(loader, control.close)
    if tuner is None or tuner.control.given != given:
        if tuner:
            monitor.listeners.remove(tuner)
        report = marked.report if marked else TuningReport(given, given, given)
        report.given = report.settings = report.recommended = given
        name, max_memory = (marked.name, marked.max_memory) if marked else (monitor.name, None)
        tuner = Tuner(name, control, monitor, report, max_memory)
        monitor.listeners.append(tuner)
        monitor.settings, monitor.tuned = given, True
    elif tuner.control is not control:
        tuner.attach(control)
    if reason := why_untuned(loader):
        tuner.stock = reason
        tuner.note(f"Its settings stay as they are. {reason}")
        return
    tuner.stock = why_stock(loader)
    if not tuner.stock and not given.num_workers:  # it must not be read here before the check
        control.poll_check(wait=True)
        tuner.stock = control.check.objection() if control.check else None
    if tuner.stock:
        tuner.note(f"num_workers stays at {given.num_workers}. {tuner.stock}")
    tuner.prepare_epoch()
    _TUNED[loader] = tuner, control


def _make_iterator(loader: loaders.Loader, make_stock: Callable[[], Any]) -> Any:
    if loader not in _TUNED and mark_of(loader):
        monitor = monitor_of(loader)  # under `run` without --tune
        monitor.safely(_prepare, loader, monitor)
    if loader not in _TUNED or get_worker_info() is not None:
        return make_stock()
    tuner, control = _TUNED[loader]
    return StockIterator(control, make_stock()) if tuner.stock else AdaptiveIterator(control)


@functools.cache
def _install() -> None:
    _compat_adapt.replace_iterators(_make_iterator)
    stock_iter = DataLoader.__iter__
    if hasattr(stock_iter, "intercepted"):  # `run` times every loader already
        return

    @functools.wraps(stock_iter)
    def timed_iter(loader: loaders.Loader) -> Iterator[Any]:
        if not mark_of(loader):
            return stock_iter(loader)
        monitor = monitor_of(loader)
        return monitor.timed(loader, lambda: iterate(loader, monitor, lambda: stock_iter(loader)))

    DataLoader.__iter__ = timed_iter  # type: ignore[method-assign, assignment]
    _compat_watch.observe_iterators(lambda ld: _TUNED[ld][1].costs if ld in _TUNED else None)
