"""Tunes one loader on one rank: measures it, and follows the deciding rank's plan."""

import time
from dataclasses import replace

from ddp_bench.schema.settings import Settings
from ddp_bench.telemetry.usage import MemoryWatch
from ddp_bench.training.adaptive.announcer import Announcer
from ddp_bench.training.adaptive.board import Board, Failure, Plan, RankNote
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.decider import Decider
from ddp_bench.training.adaptive.limits import RankLimits, first_workers, rank_limits
from ddp_bench.training.adaptive.report import log_line
from ddp_bench.training.adaptive.window import RateWindow
from ddp_bench.training.monitor import LoaderMonitor
from ddp_bench.training.periods import Period

_TUNING_PERIOD_S, _SETTLED_PERIOD_S = 0.15, 1.5
_TUNING_POLL_S, _SETTLED_POLL_S = 0.05, 0.5
_MEMORY_POLL_S = 2.0
_PERIODS_SENT = 12


class LiveTuner:
    """It is a listener of the loader's monitor. A fault in it ends the tuning, not the job."""

    def __init__(
        self,
        control: LoaderControl,
        monitor: LoaderMonitor,
        announcer: Announcer,
        max_memory: int | None,
    ) -> None:
        self.announcer, self._monitor, self._max_memory = announcer, monitor, max_memory
        self.stock: str | None = None  # why the loader keeps torch's own iterator
        given, dataset = control.given, type(control.loader.dataset).__name__
        self._board = Board(f"{announcer.name} {given} {dataset}")
        self._decider = Decider(self._board, max_memory)
        self._plan = Plan(given, "as the script asks")
        self._window = RateWindow(given, max(1, given.num_workers))
        self._limits: RankLimits | None = None
        self._failed: Settings | None = None  # the plan's setting, if it failed on this rank
        self._memory, self._closed_period = MemoryWatch(), False
        self._poll_at = self._memory_at = 0.0
        self._epoch_began = self._batch_bytes = 0
        self.attach(control)
        monitor.period_s = _TUNING_PERIOD_S

    def attach(self, control: LoaderControl) -> None:
        """Takes on a loader, which may be the same one built again."""
        self.control = control
        control.before_batch, control.on_failure = self._before_batch, self._on_failure

    def prepare_epoch(self) -> None:
        """Call it just before an iterator is made."""
        control, plan = self.control, self._plan
        self._set(plan.settings)
        untouched = not (self._monitor.log.batches or control.settings.num_workers)
        if untouched and (settings := first_workers(control, self._max_memory)):
            reason = "the dataset is slow to read, or opens files as it is read"
            number = plan.number + self._board.decides
            self._follow(replace(plan, settings=settings, reason=reason, number=number))

    def __call__(self, period: Period) -> None:
        self._batch_bytes = period.batch_bytes
        if period.started_s is not None:
            self._epoch_began = period.first_batch
        self._window.add(period, self._epoch_began)
        self._closed_period = True

    def _before_batch(self) -> None:
        if self._closed_period or time.monotonic() > self._poll_at:
            self._monitor.safely(self._poll)

    def _poll(self) -> None:
        control, board, batches = self.control, self._board, self._monitor.log.batches
        poll_s = _TUNING_POLL_S if self._plan.measuring else _SETTLED_POLL_S
        self._poll_at = time.monotonic() + poll_s
        self.announcer.running(control.running, control.keeps_workers, self._plan.reason)
        if control.running != self._window.settings:
            made_before = self._window.settings.queued_batches + control.running.num_workers
            self._window = RateWindow(control.running, batches + made_before)
        if control.starting:
            self._window.valid_from = batches + control.running.num_workers
        checked = bool(self.stock) or control.poll_check()
        if not board.decides and (plan := board.plan()) and plan.number > self._plan.number:
            self._follow(plan)
        elif board.decides and (failure := board.new_failure()):
            self._follow(self._decider.after_failure(self._plan, failure))
        elif checked:
            self._set(self._plan.settings)
        if batches == 3:  # the monitor's first period is longer, and slow batches cannot wait
            self._monitor.close_period()
        if self._closed_period:
            self._closed_period = False
            self._watch_memory()
            if checked and not self._limits:
                self._limits = rank_limits(control, self.stock, self._batch_bytes)
            self._measure(batches)

    def _watch_memory(self) -> None:
        control, now = self.control, time.monotonic()
        if control.running.queued_batches > control.given.queued_batches and now > self._memory_at:
            self._memory_at = now + _MEMORY_POLL_S
            if self._memory.alarm():
                control.fail("memory or /dev/shm is nearly full")

    def _measure(self, batches: int) -> None:
        plan, window = self._plan, self._window
        periods = window.periods[-_PERIODS_SENT:] if window.settings == plan.settings else []
        if not self._board.decides:
            if plan.measuring:
                wait = window.wait if periods else 0.0
                self._board.post_note(RankNote(plan.number, self._limits, periods, wait))
        elif self._limits and periods:
            decided = self._decider.decide(plan, window, self._limits, self.control)
            if decided:  # the batch that waited for this decision is left out
                self._window = RateWindow(window.settings, batches + 1)
                self._follow(decided)

    def _follow(self, plan: Plan) -> None:
        if plan is self._plan:
            return
        if plan.measuring and not self._plan.measuring:  # free memory and the sampler may differ
            valid_from = self._monitor.log.batches + 1
            self._limits, self._window = None, RateWindow(self._window.settings, valid_from)
        self._plan, self._failed, self._poll_at = plan, None, 0.0
        if self._board.decides:
            self._board.post_plan(plan)
        self._monitor.period_s = _TUNING_PERIOD_S if plan.measuring else _SETTLED_PERIOD_S
        self._set(plan.settings)
        self.announcer.report.gain = plan.gain
        self.announcer.recommend(plan.recommended or plan.settings)
        for text in plan.notes:
            self.announcer.note(text)

    def _set(self, settings: Settings) -> None:
        """Each rank makes sure for itself that a plan leaves its data as it is."""
        control = self.control
        same_workers = settings.num_workers == control.given.num_workers
        safe = same_workers or (control.stateless and settings.num_workers and not self.stock)
        if safe and settings not in (control.settings, self._failed):
            control.settings = settings

    def _on_failure(self, failed: Settings, problem: str) -> None:
        self._monitor.safely(self._take_back, Failure(failed, self.control.settings, problem))

    def _take_back(self, failure: Failure) -> None:
        if failure.failed == failure.fallback:
            text = f"{failure.problem}. It was replaced, and its batches are made again."
            log_line(self.announcer.name, text)
            return
        self._failed, self._limits, self._poll_at = failure.failed, None, 0.0
        self._plan = replace(self._plan, reason=f"taken back: {failure.problem}")
        if self._board.decides:
            self._follow(self._decider.after_failure(self._plan, failure))
        else:
            self._board.post_failure(failure)
