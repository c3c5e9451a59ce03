"""Times the batches of one loader as a user's loop takes them, and cuts them into periods."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from ddp_bench.data.batches import batch_bytes, count_samples
from ddp_bench.measure.timer import StepTimer
from ddp_bench.training.activity import ACTIVITY, CpuClocks
from ddp_bench.training.costs import BatchCosts
from ddp_bench.training.pauses import FETCH_ONLY_S, PauseFinder
from ddp_bench.training.periods import Period

if TYPE_CHECKING:
    from ddp_bench.schema.settings import Settings

# Reading the CPU clocks around a step costs it 0.1 ms, so that is done for two batches in every so
# many. These are primes, so that they meet every part of an accumulation window.
_SAMPLINGS = (2, 5, 11, 17, 37, 101)
_SAMPLES_IN_A_PERIOD = 6  # at least
_STEPS_TO_JUDGE = 4  # before the first period, so that a slow first step can be told from the rest
_NOT_READ = (math.nan,) * 3


class BatchLog:
    """Call `start`, then `arrived` and `stepped` for each batch, and `take` between batches."""

    def __init__(self, costs: BatchCosts) -> None:
        self.batches = 0  # finished, over all epochs
        self.optimizes = False  # an optimizer has stepped on this loader's batches
        self.stepping = False
        self._costs, self._pauses, self._clocks = costs, PauseFinder(), CpuClocks()
        self._sampling, self._computed, self._batch_bytes = 1, 0, 0
        self._means: dict[str, float] = {}
        self.start(None, None)

    def start(self, batch_size: int | None, epoch_batches: int | None) -> None:
        """Just before `iter(loader)`. A batch whose step has not ended is forgotten."""
        self._batch_size, self._epoch_batches = batch_size, epoch_batches
        self.started_s: float | None = None
        self.stepping, self._reads_ahead, self._epoch_steps = False, 0, 0
        self._rows: list[tuple[float, ...]] = []
        self._asked_clocks = _NOT_READ
        self._optimized_before = self._left_early = False
        self._cut_s, self.timer = 0.0, StepTimer()

    def arrived(self, batch: Any) -> None:
        self._number, samples = self._costs.deliver()
        self._samples = samples or self._batch_size or count_samples(batch)
        if not self._batch_bytes:
            self._batch_bytes = batch_bytes(batch) or 1
        if self.batches in (0, _STEPS_TO_JUDGE):  # the first backward pass starts threads
            self._clocks.find_threads()
            self._asked_clocks = _NOT_READ
        ACTIVITY.interruptions += 1
        self._interruptions = ACTIVITY.interruptions
        self._optimizer_steps = ACTIVITY.optimizer_steps()
        sampled = self.batches % self._sampling < 2
        self._arrived_clocks = self._clocks.read() if sampled else _NOT_READ
        self.stepping = True
        self._arrived_s = self.timer.arrived()  # last, since to the loop our work is a wait

    def stepped(self) -> float:
        """Returns the length of the open period, or 0 where it is a bad moment to close it."""
        now_s, self.stepping = self.timer.stepped(), False
        cpu = clocks = _NOT_READ
        if self._arrived_clocks is not _NOT_READ:
            (process_s, thread_s, queued_s), clocks = self._arrived_clocks, self._clocks.read()
            cpu = clocks[0] - process_s, clocks[2] - queued_s, thread_s - self._asked_clocks[1]
        interrupted = ACTIVITY.interruptions != self._interruptions
        optimized = ACTIVITY.optimizer_steps() != self._optimizer_steps
        # One gap in a validation loader's batches may hold any amount of training.
        self.optimizes |= optimized and (self._optimized_before or not interrupted)
        self._optimized_before = optimized
        self._rows.append((self._number, self._samples, self._costs.was_ready, interrupted, *cpu))
        self._asked_clocks = clocks

        computed = now_s - self._arrived_s > FETCH_ONLY_S
        self._reads_ahead += not computed and self._reads_ahead == self._epoch_steps
        self._epoch_steps += 1
        self._computed += computed
        self.batches += 1
        early = self._computed < _STEPS_TO_JUDGE
        if (early or (self._pauses.fetch_batches > 1 and not computed)) and len(self._rows) < 256:
            return 0.0
        return now_s - self._cut_s

    def leave(self) -> None:
        """The loop has left with a batch in hand, as Lightning does at each epoch's end. Nobody
        sees that step end, so it is taken to be a usual one."""
        if self.stepping and self.batches:
            self.timer.stepped()
            self._rows.append(
                (self._number, self._samples, self._costs.was_ready, False, *_NOT_READ)
            )
            self.batches += 1
            self.stepping, self._left_early = False, True

    def take(
        self, settings: Settings, trains: bool, ends_epoch: bool, period_s: float
    ) -> Period | None:
        """Closes the open period; None if no step has ended in it. The next lasts `period_s`."""
        if not self._rows:
            return None
        now_s, began = self.timer.elapsed_s(), self.timer.origin + self._cut_s
        arrived_s, stepped_s = self.timer.take()
        numbers, samples, ready, interrupted, cpu_s, queued_s, receive_s = np.array(self._rows).T
        pauses_s = np.zeros(len(numbers))
        if seen := len(numbers) - self._left_early:
            pauses_s[:seen] = self._pauses.find(
                (stepped_s - arrived_s)[:seen], interrupted[:seen] > 0
            )
        stepped_s[seen:] = arrived_s[seen:] + self._pauses.usual_s
        steps_s, cut_s = stepped_s - arrived_s, now_s if ends_epoch else float(stepped_s[-1])
        step_s = float(steps_s.sum() - pauses_s.sum())
        if ends_epoch and self._last_step_unseen():
            step_s += self._pauses.usual_s
        records, paused = self._costs.take_records(numbers), pauses_s > 0
        period = Period(
            settings=settings,
            began=began,
            ended=self.timer.origin + cut_s,
            first_batch=self.batches - len(numbers),
            samples=int(samples.sum() - records["short_by"].sum()),
            wait_s=cut_s - self._cut_s - float(steps_s.sum()),
            step_s=step_s,
            started_s=self.started_s,
            ends_epoch=ends_epoch,
            step_cpu_s=float(self._filled("step", cpu_s, paused).sum()),
            receive_cpu_s=float(self._filled("receive", receive_s, False).sum()),
            fetch_batches=self._pauses.fetch_batches,
            epoch_batches=self._epoch_batches,
            batch_bytes=self._batch_bytes,
            trains=trains,
            arrived_s=arrived_s - self._cut_s,
            stepped_s=stepped_s - self._cut_s,
            pauses_s=pauses_s,
            queued_s=self._filled("queued", queued_s, paused),
            was_ready=ready > 0,
            records=records,
        )
        most = period_s * len(numbers) / period.seconds / _SAMPLES_IN_A_PERIOD
        self._sampling = max((each for each in _SAMPLINGS if each <= most), default=1)
        self._rows, self._cut_s, self.started_s = [], cut_s, None
        if self._asked_clocks is not _NOT_READ:
            self._asked_clocks = (math.nan, time.thread_time(), math.nan)
        return period

    def _filled(self, clock: str, values: Any, unusable: Any) -> Any:
        """With the latest mean in place of those that were not read, or are unusable."""
        if (known := ~(np.isnan(values) | unusable)).any():
            self._means[clock] = float(values[known].mean())
        return np.maximum(0.0, np.where(known, values, self._means.get(clock, 0.0)))

    def _last_step_unseen(self) -> bool:
        """Accelerate and other wrappers read one batch ahead, so the loader ends a step early."""
        computes = self._pauses.usual_s > 2 * FETCH_ONLY_S
        return computes and self._reads_ahead >= self._pauses.fetch_batches
