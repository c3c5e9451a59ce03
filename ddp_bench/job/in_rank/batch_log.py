"""Times the batches of one loader as a user's loop takes them, and cuts them into periods."""

import math
import operator
from typing import Any

import numpy as np

from ddp_bench.analysis.estimates.timer import StepTimer
from ddp_bench.job.in_rank.activity import ACTIVITY
from ddp_bench.job.in_rank.cpu_samples import CpuSamples
from ddp_bench.job.in_rank.pauses import FETCH_ONLY_S, PauseFinder
from ddp_bench.job.in_rank.periods import Period, SettingsValues, Sums
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.inspection.batches import batch_bytes, count_samples

_SAMPLES_IN_A_PERIOD = 8  # the steps of a period whose CPU time is read
_STEPS_TO_JUDGE = 4  # before the first period, so that a slow first step can be told from the rest
_LONGEST_UNJUDGED = 256  # after so many batches a period may close, even without those steps
_MOST_BATCHES = 4096  # in a period, so that a very fast loop needs no more memory than another

# All that is done for a batch costs the loop about 40 µs. So in a loop that takes under
# `_QUICK_LOOP_S` for a batch, most batches get only their two timestamps.
_QUICK_LOOP_S = 0.002
_QUICK_RUN = 255  # the most such batches in a row
_BATCHES_TO_JUDGE = 16  # in the open period, before its loop counts as quick
SLOW_S = 0.01  # a step or a wait that is no part of a quick loop
_FULL_AFTER_SLOW_WAIT = 1000  # batches that are looked at closely, to find the cause of the next


class _Steps:
    """The finished steps of the open period, with one list for each fact about them.

    An object for each step would cost a quick loop far more, also in garbage collections.
    """

    def __init__(self) -> None:
        self.numbers: list[int] = []  # of their batches
        self.samples: list[int] = []
        self.was_ready: list[bool] = []  # the batch had been made when it was asked for
        self.interrupted: list[bool] = []  # by a save, or by another loader

    def add(self, number: int, samples: int, was_ready: bool, interrupted: bool) -> None:
        self.numbers.append(number)
        self.samples.append(samples)
        self.was_ready.append(was_ready)
        self.interrupted.append(interrupted)

    def add_quick(self, numbers: list[int], samples: list[int]) -> None:
        """Adds the steps of a quick run, of which nothing else is known."""
        self.numbers += numbers
        self.samples += samples
        self.was_ready += [False] * len(numbers)
        self.interrupted += [False] * len(numbers)


class BatchLog:
    """Holds the times of one loader's batches until they are cut into a `Period`.

    Call `start`, then `arrived` and `stepped` for each batch, and `take` between batches. After an
    arrival, `begin_quick_run` may spare the next batches those calls. Then call `end_quick_run`
    before anything else.
    """

    def __init__(self, costs: BatchCosts) -> None:
        self.batches = 0  # finished, over all epochs
        self.optimizes = False  # an optimizer has stepped on this loader's batches
        self.stepping = False
        self._full_until = 0  # the number of the first batch that may be in a quick run
        self._first_update: int | None = None  # the first batch that an optimizer stepped on
        self._costs = costs
        self._pauses = PauseFinder()
        self._cpu = CpuSamples()
        self._computed = 0  # the steps that did more than fetch the next batch
        self._batch_bytes = 0
        self.start(None, None)

    def start(self, batch_size: int | None, epoch_batches: int | None) -> None:
        """Begins an epoch, just before `iter(loader)`.

        A batch whose step has not ended is forgotten.
        """
        self._batch_size = batch_size
        self._epoch_batches = epoch_batches
        self.started_s: float | None = None
        self.stepping = False
        self._reads_ahead = 0  # the batches that were fetched before the epoch's first real step
        self._epoch_computed = False
        self._steps = _Steps()
        self._cpu.forget()
        self._optimized_before = False  # an optimizer stepped in the previous step
        self._left_early = False
        self._arrived_s = 0.0
        self._last_full = 0.0, self.batches  # the time and the count at the last `arrived`
        self._cut_s = 0.0  # where the open period began, on the timer
        self.timer = StepTimer()

    def arrived(self, batch: Any) -> None:
        """Notes that the loop has its next batch."""
        self._number, samples = self._costs.deliver()
        self._samples = samples or self._batch_size or count_samples(batch)
        self._size_is_known = bool(samples or self._batch_size)  # without a look at the batch
        if not self._batch_bytes:
            self._batch_bytes = batch_bytes(batch) or 1
        ACTIVITY.interruptions += 1  # to any other loader's step, this batch is an interruption
        self._interruptions = ACTIVITY.interruptions
        self._optimizer_steps = ACTIVITY.optimizer_steps()
        if self.optimizes:
            ACTIVITY.late = None
        if self.batches >= self._cpu.due:
            self._cpu.arrived(self.batches)
        self.stepping = True
        self._arrived_s = self.timer.arrived()  # last, since to the loop our work is a wait

    def begin_quick_run(self) -> None:
        """Begins a `QuickRun`, if the latest batches were quick and ordinary."""
        then_s, batches_then = self._last_full
        self._last_full = self._arrived_s, self.batches
        if self._arrived_s - then_s > _QUICK_LOOP_S * (self.batches - batches_then):
            return
        steps = len(self._steps.numbers)
        is_usual = steps >= _BATCHES_TO_JUDGE and not self._steps.interrupted[-1]
        may_skip = self._size_is_known and self._costs.allows_quick_runs
        until_cpu_sample = self._cpu.due - self.batches - 1
        length = min(_QUICK_RUN, until_cpu_sample, _MOST_BATCHES - steps - 1)
        if is_usual and may_skip and length > 0 and self.batches >= self._full_until:
            run = self._costs.quick_run
            run.times = [self.timer.origin + self._arrived_s]
            run.most_times = 2 * length
            run.is_on = True

    def end_quick_run(self) -> None:
        """Does for the batches of the `QuickRun` what `stepped` and `arrived` would have done."""
        run = self._costs.quick_run
        if not run.is_on:
            return
        times = run.times[1:]  # odd in number, if the last request has not brought a batch
        arrivals = len(times) // 2
        numbers, sizes = self._costs.end_quick_run(arrivals)
        usual_size = self._batch_size or self._samples
        numbers = [self._number, *numbers]
        samples = [self._samples, *[size or usual_size for size in sizes]]
        self.stepping = len(times) % 2 == 0
        finished = arrivals if self.stepping else arrivals + 1
        self._steps.add_quick(numbers[:finished], samples[:finished])
        self.batches += finished
        self._number = numbers[-1]
        self._samples = samples[-1]
        self.timer.add(times)
        self._arrived_s = run.times[2 * arrivals] - self.timer.origin
        if max(map(operator.sub, times[1::2], times[0::2]), default=0.0) > SLOW_S:
            self._full_until = self.batches + _FULL_AFTER_SLOW_WAIT

    def stepped(self) -> float:
        """Notes that the loop has asked for its next batch, and returns the open period's length.

        The length is given as 0 at a bad moment to close the period, and as infinity once it is
        full.
        """
        now_s = self.timer.stepped()
        self.stepping = False
        if self._cpu.in_step:
            self._cpu.stepped(self.batches)
        interrupted = ACTIVITY.interruptions != self._interruptions
        if not self.optimizes:
            optimized = ACTIVITY.optimizer_steps() != self._optimizer_steps
            # One gap in a validation loader's batches may hold any amount of training.
            self.optimizes = optimized and (self._optimized_before or not interrupted)
            self._optimized_before = optimized
            ACTIVITY.knows_training_loader |= self.optimizes
            self._first_update = self.batches if self.optimizes else None
        self._steps.add(self._number, self._samples, self._costs.was_ready, interrupted)
        self.batches += 1

        if now_s - self._arrived_s > FETCH_ONLY_S:
            self._computed += 1
            self._epoch_computed = True
            fetching = False
        else:
            if not self._epoch_computed:
                self._reads_ahead += 1
            fetching = self._pauses.fetch_batches > 1
        steps = len(self._steps.numbers)
        if (fetching or self._computed < _STEPS_TO_JUDGE) and steps < _LONGEST_UNJUDGED:
            return 0.0
        return now_s - self._cut_s if steps < _MOST_BATCHES else math.inf

    def open_sums(self) -> Sums:
        """The sums of the steps that are in no period yet."""
        ended_s, step_s = self.timer.finished_s()
        samples = sum(self._steps.samples)
        seconds = ended_s - self._cut_s
        return Sums(samples, seconds - step_s, seconds) if samples else Sums(0, 0.0, 0.0)

    def leave(self) -> None:
        """Ends the step of a loop that has left with a batch in hand, as Lightning does each epoch.

        Nobody sees that step end, so it is taken to be a usual one.
        """
        if self.stepping and self.batches:
            self.timer.stepped()
            self._steps.add(self._number, self._samples, self._costs.was_ready, False)
            self.batches += 1
            self.stepping = False
            self._left_early = True

    def take(
        self, values: SettingsValues, trains: bool, ends_epoch: bool, period_s: float
    ) -> Period | None:
        """Closes the open period; None if no step has ended in it. The next lasts `period_s`."""
        steps = self._steps
        if not steps.numbers:
            return None
        now_s = self.timer.elapsed_s()
        began = self.timer.origin + self._cut_s
        arrived_s, stepped_s = self.timer.take()
        numbers = np.array(steps.numbers)
        pauses_s = np.zeros(len(numbers))
        seen = len(numbers) - 1 if self._left_early else len(numbers)  # steps whose end was seen
        if seen:
            pauses_s[:seen] = self._pauses.find(
                (stepped_s - arrived_s)[:seen], np.array(steps.interrupted[:seen])
            )
        stepped_s[seen:] = arrived_s[seen:] + self._pauses.usual_s
        steps_s = stepped_s - arrived_s
        cut_s = now_s if ends_epoch else float(stepped_s[-1])
        step_s = float(steps_s.sum() - pauses_s.sum())
        if ends_epoch and self._last_step_unseen():
            step_s += self._pauses.usual_s
        wait_s = cut_s - self._cut_s - float(steps_s.sum())
        first_batch = self.batches - len(numbers)
        records = self._costs.take_records(numbers)
        next_batches = min(_MOST_BATCHES, period_s * len(numbers) / (wait_s + step_s))
        cpu = self._cpu.take(first_batch, pauses_s > 0, next_batches / _SAMPLES_IN_A_PERIOD)
        period = Period(
            values=values,
            began=began,
            ended=self.timer.origin + cut_s,
            first_batch=first_batch,
            samples=sum(steps.samples) - int(records["short_by"].sum()),
            wait_s=wait_s,
            step_s=step_s,
            started_s=self.started_s,
            ends_epoch=ends_epoch,
            step_cpu_s=float(cpu.step_s.sum()),
            receive_cpu_s=float(cpu.receive_s.sum()),
            fetch_batches=self._pauses.fetch_batches,
            epoch_batches=self._epoch_batches,
            batch_bytes=self._batch_bytes,
            trains=trains,
            arrived_s=arrived_s - self._cut_s,
            stepped_s=stepped_s - self._cut_s,
            pauses_s=pauses_s,
            queued_s=cpu.queued_s,
            was_ready=np.array(steps.was_ready),
            records=records,
            first_draw_s=0.0 if self.started_s is None else self._costs.first_draw_s,
            draws_s=self._costs.draws_s,
            first_update=self._first_update,
        )
        self._costs.draws_s = 0.0
        self._steps = _Steps()
        self._cut_s = cut_s
        self.started_s = None
        return period

    def _last_step_unseen(self) -> bool:
        """Whether the loader ended a step early, because a wrapper such as Accelerate reads
        ahead."""
        computes = self._pauses.usual_s > 2 * FETCH_ONLY_S
        return computes and self._reads_ahead >= self._pauses.fetch_batches
