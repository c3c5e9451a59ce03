"""Tunes one loader on one rank: it measures the loader, and follows the deciding rank's plan.

The tuner runs on the thread that reads the loader, between two batches. It goes through these
states:

    watching    The script's own workers make their first batches, and report what they see of the
                dataset and of their memory (`LoaderControl.dataset_was_watched`). Nothing changes.
    MEASURING   Every rank measures its steps under the present plan, and posts a reading. From
                those, the deciding rank makes the next plan: a setting to try, or the best so far.
    SETTLED     The best setting runs. Only the deciding rank measures, and less often. If the job's
                rate changes, it goes back to MEASURING.

The last two are the plan's `TunerPhase`, which only the deciding rank sets (`decider`). Plans and
readings travel through the `team`. Each rank checks for itself that a plan fits, and then gives it
to its iterators through the `LoaderControl`.

A rank that cannot run a plan goes back to smaller settings at once, and posts the failure, so that
the deciding rank takes the plan back for all. If the deciding rank dies, the others keep their last
plan. An error in the tuner ends the tuning, and not the job.
"""

import logging
import time
from dataclasses import replace
from functools import cached_property

from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.usage import MemoryWatch
from ddp_bench.job.in_rank.monitor import LoaderMonitor
from ddp_bench.job.in_rank.periods import Period
from ddp_bench.job.tuner.decider import Decider
from ddp_bench.job.tuner.limits import RankLimits, rank_limits, space_of
from ddp_bench.job.tuner.report import ChangeLog, fixed_workers_note
from ddp_bench.job.tuner.team import Failure, Plan, RankReading, Team, TunerPhase
from ddp_bench.job.tuner.window import RateWindow
from ddp_bench.loader.resizable.control import LoaderControl

_log = logging.getLogger(__name__)

_FIRST_LOOK_S = 0.2  # the tuner does nothing before this, so that a short-lived loader is cheap
# By phase: the length of the monitor's periods, and the time between two looks at the plan.
_PERIOD_S = {TunerPhase.MEASURING: 0.15, TunerPhase.SETTLED: 1.5}
_POLL_S = {TunerPhase.MEASURING: 0.05, TunerPhase.SETTLED: 0.5}
_MEMORY_POLL_S = 2.0
_PERIODS_SENT = 12  # the latest periods that go into a reading


class LiveTuner:
    """The tuner of one loader. It is a listener of that loader's monitor."""

    def __init__(
        self,
        control: LoaderControl,
        monitor: LoaderMonitor,
        change_log: ChangeLog,
        spec: LoaderSpec,
        team: Team,
        max_memory: int | None,
    ) -> None:
        self.control = control
        self._monitor = monitor
        self._change_log = change_log
        self._spec = spec
        self._team = team
        self._max_memory = max_memory
        given = control.script_settings
        self._decider = Decider(team, max_memory)
        self._plan = Plan(given, "as the script asks")
        self._received: Plan | None = None  # the plan as it last came from rank 0
        self._failure: Failure | None = None  # of the present plan, on this rank
        self._window = RateWindow(given, given.num_workers)
        self._limits: RankLimits | None = None  # None until they are next needed
        self._has_had_period = False
        self._has_new_period = False
        # These four are values of time.monotonic().
        self._first_look_at = time.monotonic() + _FIRST_LOOK_S
        self._poll_at = self._first_look_at
        self._memory_poll_at = 0.0
        self._all_follow_at = 0.0  # by when the other ranks will have the latest plan too
        self._epoch_began = 0  # the number of the epoch's first batch
        self._batch_bytes = 0
        control.before_batch = self._before_batch
        control.on_failure = self._on_failure
        monitor.period_s = _PERIOD_S[TunerPhase.MEASURING]
        team.post_plan(self._plan)

    def __call__(self, period: Period) -> None:
        """Takes a finished period from the monitor."""
        self._batch_bytes = period.batch_bytes
        if period.started_s is not None:
            self._epoch_began = period.first_batch
        self._window.add(period, self._epoch_began)
        self._has_had_period = self._has_new_period = True

    def _before_batch(self) -> None:
        now = time.monotonic()
        if now > self._poll_at or (self._has_new_period and now > self._first_look_at):
            self._monitor.safely(self._poll)

    def _poll(self) -> None:
        """The tuner's turn between two batches: it takes the news, and measures."""
        control = self.control
        batches = self._monitor.log.batches
        self._poll_at = time.monotonic() + _POLL_S[self._plan.phase]
        # A loader that is read inside another one is not timed, and so has no batches.
        if not (batches and control.dataset_was_watched):
            return
        self._team.set_phase(self._plan.phase)
        self._change_log.running(control.running, self._plan.reason)
        if reason := control.why_workers_fixed:
            self._change_log.note(fixed_workers_note(control.script_settings, reason))
        self._leave_out_unsteady_batches(batches)
        if batches >= 3 and not self._has_had_period:  # slow batches cannot wait for the monitor
            self._monitor.close_period()
        if not self._has_had_period:
            return
        self._take_news()
        if self._has_new_period:
            self._has_new_period = False
            self._watch_memory()
            self._measure(batches)

    def _leave_out_unsteady_batches(self, batches: int) -> None:
        """Keeps out of the window the batches that earlier settings or starting workers made."""
        running = self.control.running
        if running != self._window.settings:
            made_before = self._window.settings.queued_batches + running.num_workers
            self._window = RateWindow(running, batches + made_before)
        if self.control.workers_are_starting or time.monotonic() < self._all_follow_at:
            self._window.valid_from = max(self._window.valid_from, batches + running.num_workers)

    def _take_news(self) -> None:
        """Follows a new plan from rank 0 or, on the deciding rank, another rank's failure."""
        if self._team.decides:
            for reading in self._team.readings():
                if reading.failure and reading.plan_number == self._plan.number:
                    self._follow(self._decider.after_failure(self._plan, reading.failure))
        elif (plan := self._team.plan()) and plan != self._received:
            self._received = plan
            self._follow(plan)

    def _own_limits(self) -> RankLimits:
        """This rank's limits, which are read again when its workers have shown something new."""
        control = self.control
        old = self._limits
        seen = control.why_workers_fixed, control.worker_peak_bytes
        if old is None or (old.why_workers_fixed, old.worker_bytes) != seen:
            old = self._limits = rank_limits(self._spec, control, self._batch_bytes)
        return old

    @cached_property
    def _memory(self) -> MemoryWatch:
        return MemoryWatch()

    def _watch_memory(self) -> None:
        """Takes the settings back if they are larger than the script's and memory runs short."""
        control = self.control
        now = time.monotonic()
        memory = self._memory
        if not control.running.fits_within(control.script_settings) and now > self._memory_poll_at:
            self._memory_poll_at = now + _MEMORY_POLL_S
            if memory.alarm():
                control.fail("memory or /dev/shm is nearly full")

    def _measure(self, batches: int) -> None:
        """Posts this rank's reading or, on the deciding rank, makes the next plan from them all."""
        plan = self._plan
        window = self._window
        is_valid = window.settings == plan.settings and not self.control.workers_are_starting
        periods = window.periods[-_PERIODS_SENT:] if is_valid else []
        if not self._team.decides:
            if plan.phase is TunerPhase.MEASURING:
                self._post_reading(periods)
        elif periods:
            given = self.control.script_settings
            if decided := self._decider.decide(plan, window, self._own_limits(), given):
                # The batch that waited for this decision is left out.
                self._window = RateWindow(window.settings, batches + 1)
                self._follow(decided)

    def _post_reading(self, periods: list[Period]) -> None:
        wait = self._window.wait if periods else 0.0
        limits = self._own_limits()
        self._team.post_reading(
            RankReading(self._plan.number, limits, periods, wait, self._failure)
        )

    def _follow(self, plan: Plan) -> None:
        """Makes a plan the present one: passes it on, reports it, and applies its settings."""
        if plan is self._plan:
            return
        _log.debug("%s: %s", self._change_log.name, plan)
        if plan.phase is TunerPhase.MEASURING and self._plan.phase is TunerPhase.SETTLED:
            self._limits = None  # the free memory and the sampler may have changed since
            self._window = RateWindow(self._window.settings, self._monitor.log.batches + 1)
        is_slow_to_spread = self._team.delay_s > _POLL_S[TunerPhase.MEASURING]
        if plan.settings != self._plan.settings and is_slow_to_spread:
            self._all_follow_at = time.monotonic() + self._team.delay_s
        self._plan = plan
        self._failure = None
        self._poll_at = 0.0
        if self._team.decides:
            self._team.post_plan(plan)
        elif plan.phase is TunerPhase.SETTLED:
            self._team.post_reading(None)
        self._monitor.period_s = _PERIOD_S[plan.phase]
        self._change_log.report.gain = plan.gain
        self._change_log.recommend(plan.recommended or plan.settings, plan.suggestions)
        for text in plan.notes:
            self._change_log.note(text)
        self._apply(plan.settings)

    def _apply(self, settings: Settings) -> None:
        """Gives the settings to the iterators, if they keep this rank's data and fit its memory."""
        control = self.control
        given = self.control.script_settings
        if settings == control.settings:
            return
        space = space_of([self._own_limits()], given, control.settings, self._max_memory)
        if settings == given or (control.may_resize and space.allows(settings)):
            control.settings = settings
        else:
            problem = control.why_workers_fixed or "it does not fit"
            self._take_back(Failure(settings, control.settings, problem))

    def _on_failure(self, failed: Settings, problem: str) -> None:
        self._monitor.safely(self._take_back, Failure(failed, self.control.settings, problem))

    def _take_back(self, failure: Failure) -> None:
        """Reports that this rank cannot run the plan, so that it is taken back for all ranks."""
        self._failure = failure
        self._limits = None
        self._poll_at = 0.0
        self._plan = replace(self._plan, reason=f"taken back: {failure.problem}")
        if self._team.decides:
            self._follow(self._decider.after_failure(self._plan, failure))
        else:
            self._post_reading([])
