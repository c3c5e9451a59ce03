"""The CPU time of a user's steps, and their wait for a core, from a random sample of the steps.

Reading the clocks around one step costs it about 0.15 ms, which is too much to do for each.
"""

import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ddp_bench.base.records.trace import Array
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.scheduler import scheduler_seconds

_SETTLED_AT = 4  # batches, by when the first backward pass has started its threads
_FIRST_SAMPLES = 16  # in the first period, the gap between samples grows by one in so many batches


class CpuTimes(NamedTuple):
    """The CPU time that the training process spent on each batch, in seconds."""

    step_s: Array  # of all threads
    queued_s: Array  # in which the step's threads waited for a core
    receive_s: Array  # of the loop's thread, while it waited for the batch


class CpuSamples:
    """Reads the CPU clocks around a random sample of the steps.

    Call `arrived` for each batch from number `due` on, and `stepped` while `in_step`.
    """

    def __init__(self) -> None:
        self.due = 0
        self.in_step = False
        self._gap = 0  # the batches from one sampled step to the next; 0 in the first period
        self._next = 0  # the next batch whose step is sampled
        self._random = random.Random(0)  # even gaps would fall in step with accumulation windows
        self._clocks = _CpuClocks()
        self._step = _Readings()
        self._queued = _Readings()
        self._receive = _Readings()
        self.forget()

    def forget(self) -> None:
        """Drops the readings that have not been taken."""
        for readings in (self._step, self._queued, self._receive):
            readings.seconds.clear()
        self._asked_s: float | None = None
        self.in_step = False

    def arrived(self, batch: int) -> None:
        """Notes a batch's arrival, and starts the clocks if its step is to be sampled."""
        if self._asked_s is not None:
            self._receive.seconds[batch] = time.thread_time() - self._asked_s
        if batch in (0, _SETTLED_AT):
            self._clocks.find_threads()
        self._asked_s = None
        self.in_step = batch >= self._next
        if self.in_step:
            gap = self._gap or 1 + batch // _FIRST_SAMPLES
            self._next = batch + self._random.randrange(1, 2 * gap if batch >= _SETTLED_AT else 2)
            self._began = self._clocks.read()
        self.due = batch if self.in_step else self._next

    def stepped(self, batch: int) -> None:
        """Stops the clocks at the end of a sampled step."""
        process_s, queued_s = self._clocks.read()
        self._step.seconds[batch] = process_s - self._began[0]
        self._queued.seconds[batch] = queued_s - self._began[1]
        self._asked_s = time.thread_time()
        self.in_step = False

    def take(self, first_batch: int, paused: Array, gap: float) -> CpuTimes:
        """Returns the times for the batches from `first_batch` on, and samples one in `gap` next.

        The latest mean stands in for a step that was not sampled, or that `paused` marks.
        """
        times = CpuTimes(
            self._step.take(first_batch, paused),
            self._queued.take(first_batch, paused),
            self._receive.take(first_batch, np.zeros_like(paused)),
        )
        self._gap = max(1, int(gap))
        self._next = min(self._next, first_batch + len(paused) + self._gap)
        self.due = min(self.due, self._next)
        if self._asked_s is not None:
            self._asked_s = time.thread_time()  # our own work is no cost of receiving
        return times


class _Readings:
    """One clock's seconds for the sampled batches."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # by batch
        self._mean = 0.0

    def take(self, first_batch: int, unusable: Array) -> Array:
        """Removes the readings, and returns a value for each entry of `unusable`."""
        values = np.full(len(unusable), np.nan)
        for batch, seconds in self.seconds.items():
            if batch - first_batch < len(values):
                values[batch - first_batch] = seconds
        self.seconds.clear()
        if (known := ~(np.isnan(values) | unusable)).any():
            self._mean = float(values[known].mean())
        return np.asarray(np.maximum(0.0, np.where(known, values, self._mean)))


class _CpuClocks:
    """Reads the CPU time of the process, and the run-queue delay of the threads that run a step:
    the caller, and those that run backward passes on a GPU. It keeps no file open."""

    def __init__(self) -> None:
        self._threads: list[int | None] = [None]

    def find_threads(self) -> None:
        self._threads = [None]
        if torch.cuda.is_initialized():
            for task in Path("/proc/self/task").iterdir():
                with suppress_in_script(OSError):  # the thread has ended
                    if (task / "comm").read_text().startswith("pt_autograd"):
                        self._threads.append(int(task.name))

    def read(self) -> tuple[float, float]:
        """Returns the process's CPU time, and the step's threads' time waiting for a core."""
        queued_s = sum(scheduler_seconds(thread).queued_s for thread in self._threads)
        return time.process_time(), queued_s
