"""Tunes one loader on one rank: measures it, and follows the deciding rank's plan."""

import time
from dataclasses import replace
from functools import cached_property

from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.usage import MemoryWatch
from ddp_bench.job.in_rank.monitor import LoaderMonitor
from ddp_bench.job.in_rank.periods import Period
from ddp_bench.job.tuner.decider import Decider
from ddp_bench.job.tuner.limits import RankLimits, budget_of, rank_limits, space_of
from ddp_bench.job.tuner.rank_reports import Failure, Plan, RankNote, RankReports
from ddp_bench.job.tuner.report import ChangeLog
from ddp_bench.job.tuner.window import RateWindow
from ddp_bench.loader.resizable.control import LoaderControl

_FIRST_LOOK_S = 0.2  # so that a short-lived loader costs next to nothing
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
        change_log: ChangeLog,
        dataset: str,
        max_memory: int | None,
    ) -> None:
        self.control, self._monitor = control, monitor
        self.why_stock: str | None = None  # why the loader keeps torch's own iterator
        self._change_log, self._max_memory = change_log, max_memory
        given = control.given
        self._reports = RankReports(f"{change_log.name} {given} {dataset}")
        self._decider = Decider(self._reports, max_memory)
        self._plan = Plan(given, "as the script asks")
        self._window = RateWindow(given, max(1, given.num_workers))
        self._limits: RankLimits | None = None
        self._failed: Settings | None = None  # the plan's setting, if it failed on this rank
        self._checked: object = None  # the check that `_limits` rests on
        self._closed_period = self._has_period = False
        self._poll_at, self._memory_at = time.monotonic() + _FIRST_LOOK_S, 0.0
        self._first_look_at = self._poll_at
        self._epoch_began = self._batch_bytes = 0
        control.before_batch, control.on_failure = self._before_batch, self._on_failure
        control.reuses_memory = max_memory is None
        monitor.period_s = _TUNING_PERIOD_S

    def __call__(self, period: Period) -> None:
        self._batch_bytes = period.batch_bytes
        if period.started_s is not None:
            self._epoch_began = period.first_batch
        self._window.add(period, self._epoch_began)
        self._closed_period = self._has_period = True
        if self.why_stock:  # torch's iterator does not call us, and only advice is wanted
            self._before_batch()

    def _before_batch(self) -> None:
        now = time.monotonic()
        if now > self._poll_at or (self._closed_period and now > self._first_look_at):
            self._monitor.safely(self._poll)

    def _poll(self) -> None:
        control, reports, batches = self.control, self._reports, self._monitor.log.batches
        poll_s = _TUNING_POLL_S if self._plan.measuring else _SETTLED_POLL_S
        self._poll_at = time.monotonic() + poll_s
        if not batches:  # it may be inside another loader, which is timed in its place
            return
        self._change_log.running(control.running, self._plan.reason)
        if reason := self.why_stock or control.objection:
            self._change_log.note(f"num_workers stays at {control.given.num_workers}. {reason}")
        if control.running != self._window.settings:
            made_before = self._window.settings.queued_batches + control.running.num_workers
            self._window = RateWindow(control.running, batches + made_before)
        if control.starting:
            self._window.valid_from = batches + control.running.num_workers
        if self._checked != (checked := (id(control.check), control.objection)):
            self._checked, self._limits = checked, None
        if not reports.decides and (plan := reports.plan()) and plan.number > self._plan.number:
            self._follow(plan)
        elif reports.decides and (failure := reports.new_failure()):
            self._follow(self._decider.after_failure(self._plan, failure))
        else:
            self._apply(self._plan.settings)
        if batches >= 3 and not self._has_period:  # slow batches cannot wait for the monitor's
            self._monitor.close_period()
        if self._closed_period:
            self._closed_period = False
            self._watch_memory()
            self._measure(batches)

    def _own_limits(self) -> RankLimits:
        if not self._limits:
            on_node = self._reports.ranks_on_node()
            self._limits = rank_limits(self.control, self.why_stock, self._batch_bytes, on_node)
        return self._limits

    @cached_property
    def _memory(self) -> MemoryWatch:
        return MemoryWatch()

    def _watch_memory(self) -> None:
        control, now, memory = self.control, time.monotonic(), self._memory
        if self._max_memory is not None and (running := control.running).num_workers:
            # Each worker keeps about one buffer more than its queue holds.
            deeper = running.model_copy(
                update={"prefetch_factor": (running.prefetch_factor or 0) + 2}
            )
            control.reuses_memory = not budget_of(
                [self._own_limits()], control.given, self._max_memory
            ).lacks(deeper)
        if control.running.queued_batches > control.given.queued_batches and now > self._memory_at:
            self._memory_at = now + _MEMORY_POLL_S
            if memory.alarm():
                control.fail("memory or /dev/shm is nearly full")

    def _measure(self, batches: int) -> None:
        plan, window = self._plan, self._window
        valid = window.settings == plan.settings and not self.control.starting
        periods = window.periods[-_PERIODS_SENT:] if valid else []
        if not self._reports.decides:
            if plan.measuring:
                wait = window.wait if periods else 0.0
                self._reports.post_note(RankNote(plan.number, self._own_limits(), periods, wait))
        elif periods:
            decided = self._decider.decide(plan, window, self._own_limits(), self.control)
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
        if self._reports.decides:
            self._reports.post_plan(plan)
        self._monitor.period_s = _TUNING_PERIOD_S if plan.measuring else _SETTLED_PERIOD_S
        self._change_log.report.gain = plan.gain
        self._change_log.recommend(plan.recommended or plan.settings, plan.by_hand)
        for text in plan.notes:
            self._change_log.note(text)
        self._apply(plan.settings)

    def _apply(self, settings: Settings) -> None:
        """Each rank makes sure for itself that a plan leaves its data as it is, and fits."""
        control, given = self.control, self.control.given
        if settings == self._failed:
            return
        if (settings.num_workers, settings.prefetch_factor) != (
            given.num_workers,
            given.prefetch_factor,
        ):
            if not (control.check or control.objection or self.why_stock):
                control.check_wanted, self._poll_at = True, 0.0
                return
            if settings != control.settings and (problem := self._problem_with(settings)):
                self._take_back(Failure(settings, control.settings, problem))
                return
        if settings != control.settings:
            control.settings = settings

    def _problem_with(self, settings: Settings) -> str | None:
        limits, control = self._own_limits(), self.control
        space = space_of([limits], control.given, control.settings, self._max_memory)
        return limits.why_workers_fixed or (None if space.allows(settings) else "it does not fit")

    def _on_failure(self, failed: Settings, problem: str) -> None:
        self._monitor.safely(self._take_back, Failure(failed, self.control.settings, problem))

    def _take_back(self, failure: Failure) -> None:
        self._failed, self._limits, self._poll_at = failure.failed, None, 0.0
        self._plan = replace(self._plan, reason=f"taken back: {failure.problem}")
        if self._reports.decides:
            self._follow(self._decider.after_failure(self._plan, failure))
        else:
            self._reports.post_failure(failure)
