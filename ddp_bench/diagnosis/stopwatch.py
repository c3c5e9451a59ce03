"""Charging wall time and CPU time to stages and functions.

Known stages are timed exactly. The time outside them is shared among functions by sampling the
stack, which unlike tracing does not slow Python code and so does not exaggerate it.
"""

import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time
from types import FrameType
from typing import Any

OTHER = "other"
_INTERVAL_S = 0.001


class SampleTimeout(BaseException):
    """Raised inside a sample that runs past `Stopwatch.cutoff`."""


class _Totals:
    """One clock's seconds, by stage and by sampled function."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._switched_at = self._sampled_at = clock()
        self._stages_s: dict[str, float] = defaultdict(float)
        self._functions_s: dict[str, float] = defaultdict(float)

    def end_stage(self, stage: str | None) -> None:
        now = self._clock()
        if stage is not None:
            self._stages_s[stage] += now - self._switched_at
        self._switched_at = now

    def sample(self, function: str | None, weight: float) -> None:
        now = self._clock()
        if function is not None:
            self._functions_s[function] += weight * (now - self._sampled_at)
        self._sampled_at = now

    def take(self) -> dict[str, float]:
        stages_s, functions_s = self._stages_s, self._functions_s
        self._stages_s, self._functions_s = defaultdict(float), defaultdict(float)
        if sampled_s := sum(functions_s.values()):
            scale = stages_s.pop(OTHER, 0.0) / sampled_s
            for name, function_s in functions_s.items():
                stages_s[name] += function_s * scale
        return stages_s


class Stopwatch:
    def __init__(self, name_of: Callable[[FrameType], str | None]) -> None:
        self.cutoff = float("inf")  # on `perf_counter`
        self._name_of = name_of
        self._thread = threading.get_ident()
        self._stage: str | None = None  # None between samples, when no time is charged
        self._wall, self._cpu = _Totals(perf_counter), _Totals(process_time)
        self._timer_began = self._sampled_at = perf_counter()

    def run(self, stage: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it, and charges `stage` with its time, less that of the stages within it."""
        if threading.get_ident() != self._thread:
            return function(*args, **kwargs)  # the sample is charged for waiting on that thread
        outer = self._switch(stage)
        try:
            return function(*args, **kwargs)
        finally:
            self._switch(outer)

    def take(self) -> tuple[dict[str, float], dict[str, float]]:
        """The wall seconds and the CPU seconds of each stage and function since the last call."""
        self._switch(None)  # `SampleTimeout` may have left a stage open
        return self._wall.take(), self._cpu.take()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Only the main thread may enter this."""
        previous = signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)  # C libraries' reads restart, and do not fail
        self._sample(signal.SIGALRM, None)
        self._timer_began = self._sampled_at
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S, _INTERVAL_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)

    def _switch(self, stage: str | None) -> str | None:
        outer = self._stage
        self._wall.end_stage(outer)
        self._cpu.end_stage(outer)
        self._stage = stage
        return outer

    def _ticks_until(self, moment: float) -> int:
        return int((moment - self._timer_began) / _INTERVAL_S)

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        function = (self._name_of(frame) or OTHER) if self._stage == OTHER and frame else None
        # A call into C delays the handler. So a sample is worth the timer's ticks since the last,
        # and not the time since then, which would charge the call for its delay as well.
        before, self._sampled_at = self._sampled_at, (now := perf_counter())
        ticks = self._ticks_until(now) - self._ticks_until(before)
        weight = ticks * _INTERVAL_S / (now - before) if ticks else 0.0
        self._wall.sample(function, weight)
        self._cpu.sample(function, weight)
        if now > self.cutoff and self._stage is not None:
            self.cutoff = float("inf")
            raise SampleTimeout
