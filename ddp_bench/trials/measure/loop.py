"""The one timed loop: it takes batches from a loader, gives each to the step, and notes the times.

Every command that runs a loader of its own goes through it, so that all their figures mean the
same.
"""

import copy
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ddp_bench.analysis.estimates.timer import StepTimer
from ddp_bench.base.process.heartbeat import Heartbeat, Phase
from ddp_bench.base.records.trace import Memory, Trace, Window
from ddp_bench.base.telemetry.limits import shm_available
from ddp_bench.base.telemetry.scheduler import scheduler_seconds
from ddp_bench.trials.steps.step import Step

_SAMPLE_EVERY_S = 0.2  # between looks at /dev/shm and the CPU clock, which cost a step 0.1 ms


class TimedLoop:
    """Feeds a window's batches to the step. What it has done so far survives a loader's error."""

    def __init__(self, step: Step, heartbeat: Heartbeat, window: Window) -> None:
        self.step = step
        self._heartbeat = heartbeat
        self.window = window
        self.steps = 0
        self.origin = 0.0  # the `time.monotonic()` at which it began
        self.spare_batch: Any = None
        self.iterator: Any = None  # kept, so that workers do not stop before every rank is done

    def run(
        self,
        batches: Iterable[Any],
        read_memory: Callable[[], Memory | None] = lambda: None,
        look: Callable[[Any], None] | None = None,
    ) -> Trace:
        """Runs the loop. Unless the epoch ends first, it leaves off with the queue still full.

        `look` is shown each batch. `read_memory` is called once, outside the timed time.
        """
        window = self.window
        step = self.step
        tick = self._heartbeat.tick
        shm_before = shm_available()
        shm_least = shm_before
        sample_at = 0.0  # when the next step's CPU time is read
        samples = 0  # the steps for which it was
        step_cpu_s = 0.0
        memory_cpu_s = 0.0
        pin_cpu_s = 0.0
        memory = None
        cut_short = False
        marks = {window.lead, window.batches, window.sample_memory_at}  # steps with more to do
        older_threads = set(threading.enumerate())

        tick(Phase.LOADING)
        timer = StepTimer()
        opened_queued_s = scheduler_seconds().queued_s
        cpu_before = time.thread_time()
        self.origin = timer.origin
        self.iterator = iter(batches)
        started_s = timer.elapsed_s()
        cpu_at = time.thread_time()
        process_at = time.process_time()
        for batch in self.iterator:
            now = timer.arrived()
            tick(Phase.STEPPING)
            if look:
                look(batch)
            self.steps += 1
            # The step may take its labels out. Holding an older batch would change how the
            # allocator reuses memory, and with that the rate.
            self.spare_batch = batch if isinstance(batch, Tensor) else copy.copy(batch)
            if now < sample_at:
                step(batch)
            else:
                sample_at = now + _SAMPLE_EVERY_S
                samples += 1
                shm_least = min(shm_least, shm_available())
                before = time.thread_time()
                step(batch)
                step_cpu_s += time.thread_time() - before
            if self.steps in marks:
                step.drain()  # a GPU may be steps behind the host
            timer.stepped()
            if self.steps in marks:
                if window.settings.pin_memory:
                    pin_cpu_s = _pin_thread_cpu_s(older_threads)
                cut_short = self.steps == window.batches and not window.whole
                if cut_short:
                    break
                if self.steps == window.lead:
                    step.open_window()
                    opened_queued_s = scheduler_seconds().queued_s
                # Reading the memory is slow, so its time is taken off the clock.
                if self.steps == window.sample_memory_at:
                    paused_s = timer.elapsed_s()
                    cpu_paused = time.thread_time()
                    memory = read_memory()
                    timer.origin += timer.elapsed_s() - paused_s
                    memory_cpu_s = time.thread_time() - cpu_paused
            tick(Phase.LOADING)
        step.drain()
        ended_s = timer.elapsed_s()

        step_cpu_s *= self.steps / max(samples, 1)
        return Trace(
            started_s,
            *timer.take(),
            ended_s,
            receive_cpu_s=max(0.0, time.thread_time() - cpu_at - step_cpu_s - memory_cpu_s),
            step_cpu_s=step_cpu_s,
            shm_bytes=shm_before - min(shm_least, shm_available()),
            memory=memory,
            memory_cpu_s=memory_cpu_s,
            cut_short=cut_short,
            start_cpu_s=cpu_at - cpu_before,
            lead=window.lead,
            queued_s=scheduler_seconds().queued_s - opened_queued_s,
            pin_cpu_s=pin_cpu_s,
            process_cpu_s=time.process_time() - process_at,
        )


def _pin_thread_cpu_s(older_threads: set[threading.Thread]) -> float:
    """The CPU time of the busiest thread that the loader has started, which is the pin thread."""
    threads = set(threading.enumerate()) - older_threads
    return max((scheduler_seconds(thread.native_id).running_s for thread in threads), default=0.0)
