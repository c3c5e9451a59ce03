"""Measures one loader inside the user's own training loop, with or without `run` around it.

`iter(loader)` returns a `TimedIterator`, which tells the loader's `LoaderMonitor` of each request
and each arrival. Every iterator gets a *token*, so that the monitor can tell the one that it is
timing from an older one. The times go into a `BatchLog`, which is cut into a `Period` every few
seconds. A fault of ours turns the monitor off, and never reaches the script.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset, SequentialSampler

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.job.in_rank.activity import ACTIVITY
from ddp_bench.job.in_rank.batch_log import SLOW_S, BatchLog
from ddp_bench.job.in_rank.periods import Period, SettingsValues, Sums, metrics_of
from ddp_bench.job.in_rank.progress import ASKED, BATCHES, GAVE_UP, progress_cells
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.hooks.faults import report_fault

if TYPE_CHECKING:
    from ddp_bench.base.records.history import CacheUse
    from ddp_bench.base.records.settings import Settings
    from ddp_bench.job.in_rank.messages import Suggestion
    from ddp_bench.job.in_rank.rank_stacks import RankStacks
    from ddp_bench.loader.hooks.stack_sampler import StackSampler

_FIRST_PERIOD_S = 2.0
_LONGEST_PERIOD_S = 4.0  # closing a period costs the loop about 2 ms
_PEEKS = 3  # a script may look at one batch so many times before it trains; those are not steps
_MOST_RECENT = 32  # the periods that are kept for `metrics()`


class _Loading(threading.local):
    """Whether this thread is waiting for a loader."""

    active = False  # inside a timed iter() or next(), where any other loader is part of the wait


_LOADING = _Loading()
_clock = time.monotonic
_is_tracing = torch.compiler.is_dynamo_compiling
_compiler_callback = _compat.compiler_callback_getter()


class LoaderMonitor:
    """Times a loader's batches, and hands each `Period` to its listeners."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.on = True
        self.period_s = _FIRST_PERIOD_S
        self.step_limit = 0  # training batches after which the process ends; 0 for no limit
        self.listeners: list[Callable[[Period], None]] = []
        self.tuner: Callable[[Period], None] | None = None  # one more listener, which may change
        self.why_left_alone: str | None = None  # why a loader that was to be tuned is not
        self.costs = BatchCosts()
        self.log = BatchLog(self.costs)
        self.progress = progress_cells()
        self.stacks: RankStacks | None = None
        self.settings: SettingsValues  # from the first epoch on
        self.tuned = False  # the settings come from `settings_changed`, not from the loader
        self.keeps_periods_from = 0.0  # time.monotonic(); an epoch that ends sooner is forgotten
        self._may_train = False
        self._pid = os.getpid()
        self._iterators = 0
        self._recent: list[Sums] = []  # of the latest periods
        self.current: object = None  # the token of the iterator that is being timed

    def timed(
        self, loader: interception.Loader, start: interception.StartIterator
    ) -> Iterator[Any]:
        """Begins an epoch, and returns the iterator that `start()` makes, wrapped so as to be
        timed.
        """
        if _LOADING.active:
            return start()
        self.safely(self.describe, loader)
        token = self.safely(self._begin_epoch, loader)
        iterator: Iterator[Any] = self.waiting_for(start, token=None)
        self.log.started_s = self.log.timer.elapsed_s()
        return TimedIterator(iterator, self, token)

    def waiting_for(self, call: Callable[[], Any], token: object) -> Any:
        """Makes a call in which the loop waits, and shows `run` that wait while it lasts.

        The call is `next` on the iterator with this `token`, or `iter(loader)` if the token is
        None.
        """
        progress = self.progress
        stacks = self.stacks
        sampler = None
        progress[GAVE_UP] = 0.0
        progress[ASKED] = now = time.monotonic()
        _LOADING.active = True
        try:
            if stacks and self.on:
                try:
                    sampler = stacks.enter(now, progress, sampled=token is not None)
                except Exception as error:
                    self.turn_off(error)
            result = call()
        except BaseException as error:
            self._stop_waiting(sampler)
            self.gave_up(error, token)
            raise
        self._stop_waiting(sampler)
        progress[ASKED] = 0.0
        return result

    def _stop_waiting(self, sampler: StackSampler | None) -> None:
        _LOADING.active = False
        if self.stacks and sampler:
            self.stacks.leave(sampler)

    def gave_up(self, error: BaseException, token: object) -> None:
        """Notes that the wait for a batch has ended in an exception, which may be the epoch's
        end."""
        self.safely(self.log.end_quick_run)
        self.progress[BATCHES] = max(self.progress[BATCHES], self.log.batches)
        is_end = isinstance(error, StopIteration)
        self.progress[GAVE_UP] = self.progress[ASKED] if is_end else time.monotonic()
        if is_end and token:
            self.safely(self.end_epoch, token, True)

    def describe(self, loader: interception.Loader) -> None:
        """Tells `run`, if it is there, what kind of loader this is."""

    def costs_for(self, loader: interception.Loader) -> BatchCosts | None:
        """Where one of torch's iterators is to record its batches, if it can."""
        context = getattr(loader, "multiprocessing_context", None)
        # Workers that are threads, as in MONAI, never unpickle our stand-in for the indices.
        processes = context is None or type(context).__module__.startswith("multiprocessing.")
        return self.costs if self.on and processes else None

    def settings_changed(self, settings: Settings, reason: str) -> None:
        """Takes the tuner's new settings. Call it before their first batch is delivered."""
        self.close_period()
        self.settings = SettingsValues.of(settings)

    def recommend(
        self, settings: Settings | None, note: str | None, suggestions: tuple[Suggestion, ...]
    ) -> None:
        """Tells `run`, if it is there, what the tuner would write into the script."""

    def cache_used(self, use: CacheUse) -> None:
        """Tells `run`, if it is there, of the node's decoded cache."""

    @property
    def trains(self) -> bool:
        """Whether it is a training loader. Until an optimizer has stepped on the batches of some
        loader, that is a guess: a step that replays a CUDA graph never calls its optimizer."""
        return self.log.optimizes or (self._may_train and not ACTIVITY.knows_training_loader)

    def recent_metrics(self) -> dict[str, float]:
        """The figures of `metrics()`: over the latest periods, or else over the open one."""
        parts = self._recent or [self.log.open_sums()]
        sums = Sums(*(math.fsum(column) for column in zip(*parts, strict=True)))
        return metrics_of([sums], self.settings.num_workers) if sums.seconds > 0 else {}

    def close_period(self) -> None:
        self.safely(self._close_period)

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `action`, unless the monitor is off. An error in it turns the monitor off."""
        try:
            return action(*arguments) if self.on else None
        except Exception as error:
            self.turn_off(error)
            return None

    def turn_off(self, error: Exception) -> None:
        report_fault(error, self.name)
        self.on = self.costs.quick_run.is_on = False

    def before_batch(self, token: object) -> None:
        """Ends the step, since the loop asks for a batch, and closes the period if it is due."""
        self.log.end_quick_run()
        if token is not self.current:  # an older iterator goes on, after a peek with a new one
            self._close_period()
            self.current = token
            self.log.start(*self._sizes)
        elif self.log.stepping and self.log.stepped() >= self.period_s:
            if not self.tuned:  # a tuner sets the length itself
                self.period_s = _LONGEST_PERIOD_S
            self._close_period()
        if self.step_limit and self.log.batches >= self.step_limit and self.trains:
            self._close_period()
            self._end_process()

    def _end_process(self) -> None:
        raise SystemExit(0)

    def end_epoch(self, token: object, exhausted: bool) -> None:
        """Closes the epoch of the iterator with this token.

        `exhausted` says that it ran to its end.
        """
        if token is self.current and os.getpid() == self._pid:
            self.current = None
            self.log.end_quick_run()
            self.log.leave()
            self._close_period(exhausted)

    @property
    def _one_batch_each(self) -> bool:
        """Whether the loop calls `next(iter(loader))` for each step, which the next `iter` ends."""
        return self._iterators > self.log.batches + _PEEKS

    def _begin_epoch(self, loader: interception.Loader) -> object:
        """Ends any epoch that the loop left early, begins the next, and returns its token."""
        self.log.end_quick_run()
        if self.current:
            if self._one_batch_each:
                self.before_batch(self.current)
            self.end_epoch(self.current, exhausted=False)
        self._iterators += 1
        if not self.tuned:
            self.settings = SettingsValues.of(loader)
        # Validation usually runs without gradients, in order, on a loader that was built later.
        shuffled = not isinstance(_innermost_sampler(loader), SequentialSampler)
        self._may_train = torch.is_grad_enabled() and (
            shuffled or interception.was_built_first(loader)
        )
        self._sizes = batch_size_of(loader), _epoch_batches(loader)
        self.current = object()
        self.log.start(*self._sizes)
        return self.current

    def _close_period(self, ends_epoch: bool = False) -> None:
        """Cuts a period from the log, and hands it to the listeners and the tuner."""
        if self.keeps_periods_from and time.monotonic() < self.keeps_periods_from:
            return
        self.log.end_quick_run()
        if period := self.log.take(self.settings, self.trains, ends_epoch, self.period_s):
            self._remember(period.sums)
            for listener in self.listeners:
                listener(period)
            if self.tuner:
                self.tuner(period)

    def _remember(self, sums: Sums) -> None:
        """Keeps the latest periods that together cover about two seconds, for `metrics()`."""
        recent = [*self._recent, sums][-_MOST_RECENT:]
        while sum(each.seconds for each in recent[1:]) > _FIRST_PERIOD_S:
            del recent[0]
        self._recent = recent


class TimedIterator:
    """Stands in for a loader's iterator. Its attributes are that iterator's.

    It has no finalizer, in which Python would drop a signal handler's exception. An epoch that the
    loop leaves early is closed by the next one, or at exit.
    """

    __slots__ = ("__weakref__", "_timed")

    def __init__(self, iterator: Iterator[Any], monitor: LoaderMonitor, token: object) -> None:
        object.__setattr__(
            self, "_timed", (iterator, monitor, token, monitor.costs.quick_run, monitor.progress)
        )

    def __next__(self) -> Any:
        """Gets the next batch. A quick loop is served here, and any other by `_next_in_full`.

        After a step the CPU's caches are cold and each call costs a microsecond, so this repeats a
        little of `LoaderMonitor.waiting_for` in place of calling it.
        """
        if _is_tracing() or _compiler_callback():
            return self._next_uncompiled()
        iterator, monitor, token, run, progress = self._timed
        times = run.times
        now = _clock()
        is_quick = run.is_on and len(times) < run.most_times and now < times[-1] + SLOW_S
        if not is_quick or token is not monitor.current or _LOADING.active:
            return self._next_in_full()
        times.append(now)
        progress[ASKED] = now
        _LOADING.active = True
        try:
            batch = next(iterator)
        except BaseException as error:
            monitor.gave_up(error, token)
            raise
        finally:
            _LOADING.active = False
        progress[ASKED] = 0.0
        times.append(_clock())
        return batch

    def _next_in_full(self) -> Any:
        """Gets the next batch, with all the bookkeeping before and after it."""
        iterator, monitor, token, *_ = self._timed
        if _LOADING.active:
            return next(iterator)
        try:
            if monitor.on:
                monitor.before_batch(token)
        except Exception as error:
            monitor.turn_off(error)
        # A lambda would put a frame of ours below `waiting_for`, and the stack sampler would then
        # take the time in a loader's own `__iter__` for our own.
        batch = monitor.waiting_for(partial(next, iterator), token)
        monitor.progress[BATCHES] = max(monitor.progress[BATCHES], monitor.log.batches) + 1
        if not monitor.on:
            with suppress_in_script(OSError, ValueError):
                monitor.costs.drain()  # the workers go on recording
            return batch
        try:
            monitor.log.arrived(batch)
            if not monitor.step_limit:
                monitor.log.begin_quick_run()
        except Exception as error:
            monitor.turn_off(error)
        return batch

    _next_uncompiled = interception.not_compiled(_next_in_full)

    def __iter__(self) -> TimedIterator:
        return self

    def __len__(self) -> int:
        return len(self._timed[0])

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_timed")[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._timed[0], name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._timed[0])


def batch_size_of(loader: interception.Loader) -> int | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _innermost_sampler(loader: interception.Loader) -> Any:
    """The sampler that orders the indices, below any batch samplers."""
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Accelerate's
    return loader.sampler if batches is None else getattr(batches, "sampler", None)


def _epoch_batches(loader: interception.Loader) -> int | None:
    """The loader's length, where asking is harmless.

    A stream or a custom batch sampler is not asked: counting may be slow, or draw from its random
    generator.
    """
    batches = type(loader.batch_sampler).__module__.split(".")[0]
    if batches in ("torch", "torchdata", "accelerate", "builtins"):
        with suppress_in_script(Exception):
            return None if isinstance(loader.dataset, IterableDataset) else len(loader)
    return None
