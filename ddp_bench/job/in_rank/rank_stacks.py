"""Under `run`: samples a rank's stack while it is inside a loader, and those of its workers."""

import os
import threading
import uuid
from types import FrameType

from ddp_bench.base.process.heartbeat import enable_stack_dumps
from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.base.records.stacks import LoaderStacks, StackTimes
from ddp_bench.job.in_rank.periods import Period
from ddp_bench.job.in_rank.progress import ASKED, GAVE_UP, progress_cells
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.hooks.stack_sampler import StackSampler
from ddp_bench.loader.hooks.stuck import report_stuck
from ddp_bench.loader.hooks.worker_stacks import WorkerSampling

# The sampler's thread takes the GIL from the steps. So after its first period a rank is sampled
# only if it spends so much of its time in the loader, and not just in waiting for workers.
_LEAST_SHARE = 0.05  # the rank's stacks are sampled only if it waits this share of the time
_LEAST_WAIT_S = 3e-4  # and at least this long for a batch


class _Process:
    """The one sampler of this process, and the loader that its main thread is in."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.sampler: StackSampler | None = None
        self.costs: BatchCosts | None = None
        self.progress = progress_cells()

    def start(self) -> StackSampler:
        enable_stack_dumps()
        self.sampler = StackSampler(on_stuck=self._on_stuck, unsampled_since=self._waiting_since)
        return self.sampler

    def _waiting_since(self) -> float:
        return 0.0 if self.progress[GAVE_UP] else self.progress[ASKED]

    def _on_stuck(self, since: float, frame: FrameType) -> None:
        report_stuck(None, self.costs and self.costs.awaited, since, frame)


_PROCESS = _Process()


class RankStacks:
    """Collects stack samples for one loader, from its rank and its workers.

    A loader that a background thread reads is sampled only in its workers.
    """

    def __init__(self, costs: BatchCosts) -> None:
        self._costs = costs
        self._times = StackTimes()
        self._wanted = True
        self._main = threading.main_thread().ident
        self._workers: WorkerSampling | None = None
        self._is_first = True
        self.has_own_code = False  # the loader's class has an `__iter__` of its own

    def expect_workers(self) -> None:
        """Makes the file that the loader's workers write their samples to, once."""
        if not self._workers:
            self._workers = WorkerSampling(exchange_folder() / f"{uuid.uuid4().hex}.samples")
            self._workers.path.touch()
            self._costs.worker_setups.append(self._workers)

    def enter(
        self, now: float, progress: "memoryview[float]", sampled: bool
    ) -> StackSampler | None:
        """Begins a wait for a batch, and samples it if `sampled`. Pass the result to `leave`."""
        if threading.get_ident() != self._main:
            return None
        sampler = _PROCESS.sampler or _PROCESS.start()
        sampler.since = now
        _PROCESS.costs = self._costs
        _PROCESS.progress = progress
        if sampled and self._wanted:
            sampler.times = self._times
            sampler.is_first = self._is_first
            if not self._is_first:  # the first batch's time counts as the loader's start
                self._times.batches += 1
            self._is_first = False
            sampler.start()
        return sampler

    def leave(self, sampler: StackSampler) -> None:
        sampler.since = 0.0
        if sampler.running:
            sampler.stop()

    def take(self, period: Period) -> LoaderStacks:
        """Returns what was sampled since the last call, and decides whether to go on sampling."""
        least_s = max(_LEAST_SHARE * period.seconds, _LEAST_WAIT_S * period.batches)
        only_waits = period.values.num_workers and not self.has_own_code
        self._wanted = (period.draws_s if only_waits else period.wait_s) > least_s
        own = self._times
        self._times = StackTimes()
        workers, pids = self._workers.take() if self._workers else (StackTimes(), frozenset())
        return LoaderStacks(workers, own, frozenset(pids))
