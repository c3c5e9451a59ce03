"""A step that takes a given time: a part of it working on the host, and the rest asleep."""

import time
from array import array
from collections.abc import Callable
from typing import Any

from ddp_bench.base.process.cpu_load import spend_cpu
from ddp_bench.trials.steps.step import DeviceUse, Step


class PacedStep(Step):
    """A step of a given length, which ends when the slowest rank's step does.

    `seconds(batch)` is a step's length, of which `cpu_s` is spent working. `latest(time)` exchanges
    the ranks' end times and returns the latest. That happens during the step, so it is part of the
    given time and not added to it.
    """

    lockstep = True

    def __init__(
        self, seconds: Callable[[Any], float], latest: Callable[[float], float], cpu_s: float = 0.0
    ) -> None:
        self._seconds = seconds
        self._latest = latest
        self._cpu_s = cpu_s
        self._origin = time.perf_counter()
        self._busy_s = array("d")
        self._exchange_cpu_s = 0.0

    def begin(self) -> None:
        self._latest(0.0)  # nodes share no clock, so each counts from this exchange
        self._origin = time.perf_counter()
        self._busy_s = array("d")

    def __call__(self, batch: Any) -> None:
        now = time.perf_counter()
        cpu_before = time.thread_time()
        seconds = self._seconds(batch)
        self._busy_s.append(seconds)
        # The exchange itself is work on the host, so the last one's CPU time is taken off.
        working_s = max(0.0, min(self._cpu_s, seconds) - self._exchange_cpu_s)
        if working_s:
            spend_cpu(working_s)
            now = time.perf_counter()
        ends = self._latest(now - self._origin + seconds - working_s)
        self._exchange_cpu_s = time.thread_time() - cpu_before - working_s
        asleep_s = self._origin + ends - time.perf_counter()
        if self._cpu_s < seconds and asleep_s > 0:
            time.sleep(asleep_s)

    def end(self) -> DeviceUse:
        return DeviceUse(busy_s=self._busy_s.tolist())
