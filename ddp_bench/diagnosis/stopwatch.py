"""Charging wall time to stages and functions.

Known stages are timed exactly. The time outside them is shared among functions by sampling the
stack, which unlike tracing does not slow Python code and so does not exaggerate it.
"""

import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any

OTHER = "other"
_INTERVAL_S = 0.001


class SampleTimeout(BaseException):
    """Raised inside a sample that runs past `Stopwatch.cutoff`."""


class Stopwatch:
    def __init__(self, name_of: Callable[[FrameType], str | None]) -> None:
        self.cutoff = float("inf")  # on `perf_counter`
        self._name_of = name_of
        self._thread = threading.get_ident()
        self._stage: str | None = None  # None between samples, when no time is charged
        self._since = self._sampled_at = perf_counter()
        self._stages_s: dict[str, float] = defaultdict(float)
        self._functions_s: dict[str, float] = defaultdict(float)

    def run(self, stage: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it, and charges `stage` with its time, less that of the stages within it."""
        if threading.get_ident() != self._thread:
            return function(*args, **kwargs)  # the sample is charged for waiting on that thread
        outer = self._switch(stage)
        try:
            return function(*args, **kwargs)
        finally:
            self._switch(outer)

    def take(self) -> dict[str, float]:
        """The seconds of each stage and function since the last call."""
        self._switch(None)  # `SampleTimeout` may have left a stage open
        stages_s, functions_s = self._stages_s, self._functions_s
        self._stages_s, self._functions_s = defaultdict(float), defaultdict(float)
        if functions_s:
            scale = stages_s.pop(OTHER, 0.0) / sum(functions_s.values())
            for name, sampled_s in functions_s.items():
                stages_s[name] += sampled_s * scale
        return stages_s

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Only the main thread may enter this."""
        previous = signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)  # C libraries' reads restart, and do not fail
        self._sampled_at = perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S, _INTERVAL_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)

    def _switch(self, stage: str | None) -> str | None:
        now, outer = perf_counter(), self._stage
        if outer is not None:
            self._stages_s[outer] += now - self._since
        self._stage, self._since = stage, now
        return outer

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        # A long call into C holds the handler back, so a tick is worth the time since the last.
        now = perf_counter()
        elapsed_s, self._sampled_at = now - self._sampled_at, now
        if self._stage == OTHER and frame:
            self._functions_s[self._name_of(frame) or OTHER] += elapsed_s
        if now > self.cutoff and self._stage is not None:
            self.cutoff = float("inf")
            raise SampleTimeout
