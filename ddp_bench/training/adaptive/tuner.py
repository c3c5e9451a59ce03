"""Tunes one loader on one rank: measures it, follows the plan, and keeps the report."""

import math
import time
from dataclasses import replace

from ddp_bench.schema.settings import Settings
from ddp_bench.telemetry.usage import MemoryWatch
from ddp_bench.training.adaptive.board import Board, Failure, Plan, RankNote
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.decider import Decider
from ddp_bench.training.adaptive.limits import RankLimits, rank_limits, space_of
from ddp_bench.training.adaptive.report import SettingsChange, TuningReport, log_line
from ddp_bench.training.adaptive.window import RateWindow
from ddp_bench.training.monitor import LoaderMonitor
from ddp_bench.training.periods import Period

_TUNING_PERIOD_S, _SETTLED_PERIOD_S = 0.15, 1.0
_TUNING_POLL_S, _SETTLED_POLL_S = 0.05, 0.3
_SLOW_READ_S = 0.1  # a batch this slow is not worth making even once without workers
_FIRST_WORKERS = 8


class Tuner:
    """It is a listener of the loader's monitor. A fault in it ends the tuning, not the job."""

    def __init__(
        self,
        name: str,
        control: LoaderControl,
        monitor: LoaderMonitor,
        report: TuningReport,
        max_memory: int | None,
    ) -> None:
        self.name, self.report, self._monitor, self._max_memory = name, report, monitor, max_memory
        self.stock: str | None = None  # why the loader keeps torch's own iterator
        self._board = Board(f"{name} {control.given} {type(control.loader.dataset).__name__}")
        self._decider = Decider(self._board, max_memory)
        self._plan = Plan(control.given, "as the script asks")
        self._window = RateWindow(control.given, max(1, control.given.num_workers))
        self._limits: RankLimits | None = None
        self._failed: Settings | None = None  # the plan's setting, if it failed on this rank
        self._memory, self._closed_period = MemoryWatch(), False
        self._began = self._poll_at = time.monotonic()
        self._epoch_began = self._batch_bytes = 0
        self.attach(control)
        monitor.period_s = _TUNING_PERIOD_S

    def attach(self, control: LoaderControl) -> None:
        """Takes on a loader, which may be the same one built again."""
        self.control, self._limits = control, None
        control.before_batch, control.on_failure = self._before_batch, self._on_failure

    def prepare_epoch(self) -> None:
        """Just before an iterator is made. A loader with no workers gets some at once if reading
        here would be slow, or would open something that later workers would inherit."""
        control, facts = self.control, self.control.check and self.control.check.facts
        self._set(self._plan.settings)
        if facts and control.check and control.stateless and not self._monitor.log.batches:
            slow_s = max(control.check.batch_s, *facts.read_s[:1], 0.0)
            if not control.settings.num_workers and (
                facts.opens or slow_s > _SLOW_READ_S or not (facts.reread_s or facts.error)
            ):
                self._start_with_workers(control.check.batch_s, control.check.batch_bytes)
        self._announce(control.settings)

    def __call__(self, period: Period) -> None:
        self._batch_bytes = period.batch_bytes
        if period.started_s is not None:
            self._epoch_began = period.first_batch
        self._window.add(period, self._epoch_began)
        self._closed_period = True

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            log_line(self.name, text)
            self._monitor.recommend(self.report.recommended, " ".join(self.report.notes))

    def _start_with_workers(self, batch_s: float, batch_bytes: int) -> None:
        control, alone = self.control, True
        limits = [rank_limits(control, None, batch_bytes)]
        space = space_of(limits, alone, control.given, control.given, self._max_memory)
        wanted = min(_FIRST_WORKERS, max(2, space.cores), math.ceil(batch_s / 0.02) or 2)
        if options := space.at(range(1, int(wanted) + 1), [2]):
            reason = "the dataset is slow to read, or opens files as it is read"
            self._follow(replace(self._plan, settings=options[-1], reason=reason))

    def _before_batch(self) -> None:
        if self._closed_period or time.monotonic() > self._poll_at:
            self._monitor.safely(self._poll)

    def _poll(self) -> None:
        control, board, batches = self.control, self._board, self._monitor.log.batches
        poll_s = _TUNING_POLL_S if self._plan.measuring else _SETTLED_POLL_S
        self._poll_at = time.monotonic() + poll_s
        checked = bool(self.stock) or control.poll_check()
        if not board.decides and (plan := board.plan()) and plan.number > self._plan.number:
            self._follow(plan)
        elif board.decides and (failure := board.new_failure()):
            self._follow(self._decider.after_failure(self._plan, failure))
        elif checked:
            self._set(self._plan.settings)
        self._announce(control.running)
        if control.starting:
            self._window.valid_from = batches + control.running.num_workers
        if batches == 3:  # the monitor's first period is longer, and slow batches cannot wait
            self._monitor.close_period()
        if self._closed_period:
            self._closed_period = False
            self._measure(checked)

    def _measure(self, checked: bool) -> None:
        control, plan, window = self.control, self._plan, self._window
        grown = control.running.queued_batches > control.given.queued_batches
        if grown and (alarm := self._memory.alarm()):
            control.fail(f"memory is running out ({alarm})")
            return
        if checked and not self._limits:
            self._limits = rank_limits(control, self.stock, self._batch_bytes)
        if not self._board.decides:
            if plan.measuring:
                wait = window.wait if window.periods else 0.0
                self._board.post_note(
                    RankNote(plan.number, self._limits, window.periods[-12:], wait)
                )
        elif self._limits and window.settings == plan.settings:
            decided = self._decider.decide(plan, window, self._limits, control)
            if decided:
                self._window = RateWindow(window.settings, window.valid_from)
                self._follow(decided)

    def _follow(self, plan: Plan) -> None:
        if plan is self._plan:
            return
        if plan.measuring and not self._plan.measuring:  # free memory and the sampler may differ
            self._limits, self._window = None, RateWindow(self._window.settings, 0)
        self._plan = plan
        if self._board.decides:
            self._board.post_plan(plan)
        self._monitor.period_s = _TUNING_PERIOD_S if plan.measuring else _SETTLED_PERIOD_S
        self._failed = None
        self._set(plan.settings)
        self.report.gain = plan.gain
        self._recommend()
        for text in plan.notes:
            self.note(text)

    def _set(self, settings: Settings) -> None:
        """Each rank makes sure for itself that a plan leaves its data as it is."""
        control, given = self.control, self.control.given
        if settings in (control.settings, self._failed):
            return
        same_workers = settings.num_workers == given.num_workers
        deeper = settings.queued_batches > (given.queued_batches or 2)
        safe = (same_workers or control.stateless) and not (
            deeper and control.sampler_side_effect()
        )
        if safe and (settings.num_workers or same_workers):
            control.settings = settings

    def _on_failure(self, failed: Settings, problem: str) -> None:
        self._monitor.safely(self._take_back, Failure(failed, self.control.settings, problem))

    def _take_back(self, failure: Failure) -> None:
        if failure.failed == failure.fallback:
            log_line(
                self.name, f"{failure.problem}; it was replaced, and its batches are made again."
            )
        elif self._board.decides:
            self._follow(self._decider.after_failure(self._plan, failure))
        else:
            self._failed = failure.failed
            self._plan = replace(self._plan, reason=f"taken back: {failure.problem}")
            self._board.post_failure(failure)

    def _announce(self, running: Settings) -> None:
        control, report, batches = self.control, self.report, self._monitor.log.batches
        kept = control.keeps_workers and running.num_workers > 0
        shown = running.model_copy(update={"persistent_workers": True}) if kept else running
        if shown == report.settings:
            return
        reason = self._plan.reason
        if running != self._window.settings:
            made_before = self._window.settings.queued_batches
            self._window = RateWindow(running, batches + made_before + running.num_workers)
        elif kept:
            reason = "workers are kept between epochs for as long as the dataset is unchanged"
        else:
            reason = "the script changed the dataset, so each epoch has new workers again"
        report.settings = shown
        report.changes.append(
            SettingsChange(time.monotonic() - self._began, batches, shown, reason)
        )
        self._monitor.settings_changed(shown, reason)
        log_line(self.name, f"now {shown} ({reason})")
        self._recommend()

    def _recommend(self) -> None:
        plan, report = self._plan, self.report
        settings = plan.recommended or plan.settings
        if self.control.keeps_workers and settings.num_workers:
            settings = settings.model_copy(update={"persistent_workers": True})
        report.recommended = settings
        self._monitor.recommend(settings, " ".join(report.notes) or None)
