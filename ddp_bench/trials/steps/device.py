"""Timing a device's work without making the host wait for it."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp_bench.base.telemetry.nvml import UtilizationSampler
from ddp_bench.trials.steps import device_time
from ddp_bench.trials.steps.step import DeviceUse, Replay


class Clock:
    """Wall clock for CPU work; `mark()` returns `perf_counter()`."""

    def mark(self) -> Any:
        return time.perf_counter()

    def reached(self, mark: Any) -> bool:
        return True

    def between_s(self, first: Any, second: Any) -> float:
        return float(second - first)


class CudaClock(Clock):
    """GPU clock; `mark()` records an event, which is reached when the work before it is done."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def between_s(self, first: Any, second: Any) -> float:
        return float(first.elapsed_time(second)) / 1e3


class Spans:
    """Times overlapping spans of work. Time that two of them share counts for the first only."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._open: deque[list[Any]] = deque()  # each a start and, in time, an end
        self._latest_end: Any = None
        self._seconds = array("d")

    def open(self) -> Callable[[], None]:
        """Starts a span, and returns what ends it, which any thread may call."""
        self._settle()
        marks = [self._clock.mark()]
        self._open.append(marks)
        return lambda: marks.append(self._clock.mark())

    def take(self) -> list[float]:
        """Every span since the last call. The device must have finished them."""
        self._settle()
        seconds = self._seconds.tolist()
        self._open.clear()
        self._latest_end = None
        self._seconds = array("d")
        return seconds

    def _settle(self) -> None:
        """Turns the spans that the device has passed into seconds, so that no events pile up."""
        clock = self._clock
        while self._open and len(self._open[0]) == 2 and all(map(clock.reached, self._open[0])):
            start, end = self._open.popleft()
            seconds = clock.between_s(start, end)
            if self._latest_end is not None:
                seconds = min(seconds, clock.between_s(self._latest_end, end))
            if seconds > 0:
                self._latest_end = end
            self._seconds.append(max(seconds, 0.0))


class Meter:
    """Device meter for CPU runs; it reports no device figures. The methods are those of `Step`."""

    clock = Clock()

    def begin(self) -> None:
        pass

    def open_window(self) -> None:
        pass

    def drain(self) -> None:
        pass

    def end(self) -> DeviceUse:
        return DeviceUse()

    def device_seconds(self, replay: Replay, alone: bool) -> float | None:
        return None


class CudaMeter(Meter):
    """Reads NVML and the peak memory of the step's GPUs. It adds nothing to a step.

    `borrowed` is for the user's own process: their peak-memory counter is not reset, and the
    profiler is not started, because it may slow down every later launch.
    """

    def __init__(self, devices: Sequence[torch.device], borrowed: bool = False) -> None:
        self.clock = CudaClock(devices[0])
        self._devices = devices
        self._borrowed = borrowed
        self._nvml = UtilizationSampler([_uuid(device) for device in devices])

    def begin(self) -> None:
        self.drain()
        if not self._borrowed:
            for device in self._devices:
                torch.cuda.reset_peak_memory_stats(device)
        self._nvml.start()

    def open_window(self) -> None:
        self._nvml.start()

    def drain(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)

    def end(self) -> DeviceUse:
        peak = None if self._borrowed else max(map(torch.cuda.max_memory_allocated, self._devices))
        return DeviceUse(gpu_memory_bytes=peak, nvml_utilization=self._nvml.stop())

    def device_seconds(self, replay: Replay, alone: bool) -> float | None:
        if alone and (seconds := device_time.by_nvml(replay)) is not None:
            return seconds
        return None if self._borrowed else device_time.by_profiler(replay, len(self._devices))


def meter_for(*devices: torch.device) -> Meter:
    return CudaMeter(devices) if devices[0].type == "cuda" else Meter()


def _uuid(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"
