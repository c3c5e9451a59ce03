"""The deciding rank's part of tuning: it turns all ranks' readings into the next plan."""

from dataclasses import replace

import torch

from ddp_bench.analysis.search.online import OnlineSearch
from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.online_round import advice, persistence_gain
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.in_rank.messages import Suggestion
from ddp_bench.job.in_rank.periods import profile_of_periods, resources_of
from ddp_bench.job.tuner.limits import (
    RankLimits,
    budget_of,
    cores_of,
    most_workers_worth_starting,
    space_of,
)
from ddp_bench.job.tuner.report import fixed_workers_note
from ddp_bench.job.tuner.team import Failure, Plan, RankReading, Team, TunerPhase
from ddp_bench.job.tuner.window import Rate, RateWindow
from ddp_bench.loader.safety.policy import SafetyPolicy

# The least training time in one reading, by the tuner's phase.
_LEAST_READING_S = {TunerPhase.MEASURING: 0.3, TunerPhase.SETTLED: 1.0}
_UNSETTLED_WAIT = 0.2  # a setting with more waiting is not recommended while another is on trial
_HANDOVER_S = 2e-4  # the time to pass a batch from a receiving thread to the loop
_PROFILED = 3  # between rounds, one reading in so many has the batches' costs
_PATIENCE_S = 2.0  # after this much training, ranks that have sent no reading are left out
_IF_SAME_DATA = "once the data is known to stay the same"
_IF_UNCHANGED = "if the script does not change the dataset between epochs"
_IF_SAMPLER_ALLOWS = "if its sampler may be read further ahead"
_TRY_PINNING = (
    "pin_memory stays off, because pinning rebuilds a batch's containers. Setting pin_memory=True "
    "in the script usually makes the copy to the GPU faster."
)


class Decider:
    """Shows the search each reading of the whole job, and makes a plan of what that answers."""

    def __init__(self, team: Team, max_memory: int | None) -> None:
        self._team = team
        self._max_memory = max_memory
        self._search = OnlineSearch()
        self._ranks: list[RankLimits] = []
        self._first: JobReading | None = None  # None again once the first round is over
        self._readings = 0

    def after_failure(self, plan: Plan, failure: Failure) -> Plan:
        """The plan to follow after some rank's workers have failed."""
        if failure.failed != plan.settings or failure.fallback == plan.settings:
            return plan  # it is already dealt with, or the worker was only replaced
        self._search.failed(failure.failed, failure.fallback)
        return replace(
            _next(plan, TunerPhase.MEASURING),
            settings=failure.fallback,
            reason=f"taken back: {failure.problem}",
            recommended=None,
        )

    def decide(
        self, plan: Plan, window: RateWindow, limits: RankLimits, given: Settings
    ) -> Plan | None:
        """The plan to follow, which may be the same one. None while more must be measured."""
        search = self._search
        was_settled = self._search.settled
        if not (rate := window.rate(_LEAST_READING_S[plan.phase])):
            return None
        by_rank = [RankReading(plan.number, limits, window.periods, window.wait)]
        if not was_settled:  # otherwise this rank's rate is enough, since it is the whole job's
            others = self._team.readings()
            current = [each for each in others if each.plan_number == plan.number and each.periods]
            if len(current) < self._expected_readings() and self._may_wait(window, rate):
                return None
            self._ranks = [limits, *(each.limits for each in others)]
            by_rank += current
        reading = self._job_reading(window.settings, rate, by_rank)
        epoch_batches = window.periods[-1].epoch_batches
        most = most_workers_worth_starting(self._ranks, given, reading, epoch_batches)
        space = space_of(self._ranks, given, window.settings, self._max_memory, most)
        if self._readings == 1:
            self._first = reading
        if change := search.observe(reading, space):
            # The job may end during the trial. Until then the best measured setting stands.
            is_proven = search.best and search.best.wait < _UNSETTLED_WAIT
            plan = replace(
                _next(plan, TunerPhase.MEASURING),
                settings=change.settings,
                reason=change.reason,
                recommended=search.best.settings if search.best and is_proven else None,
            )
        if search.settled and not was_settled:
            return self._concluded(plan, space, given, epoch_batches, most)
        if was_settled and not search.settled:  # a new round begins
            return _next(plan, TunerPhase.MEASURING)
        return plan

    def _expected_readings(self) -> int:
        """How many other ranks' readings to wait for: at first all, and later those heard from."""
        return len(self._ranks) - 1 if self._ranks else self._team.expected_readings

    def _may_wait(self, window: RateWindow, rate: Rate) -> bool:
        """Whether it is still worth waiting for the readings that are missing."""
        step_s = rate.seconds / rate.batches
        return window.seconds < _PATIENCE_S + 2 * step_s + 3 * self._team.delay_s

    def _job_reading(self, settings: Settings, rate: Rate, ranks: list[RankReading]) -> JobReading:
        """Combines the ranks' readings into one of the whole job."""
        periods = [rank.periods for rank in ranks]
        resources = resources_of(periods, *cores_of(self._ranks))
        if not rate.whole_epochs:
            resources = replace(resources, epoch_batches=None)
        self._readings += 1
        skipped = self._search.settled and self._readings % _PROFILED
        profile = None if skipped else profile_of_periods(periods)
        if profile and profile.workers:
            # Our threads receive a batch during the step, as far as the step leaves them the GIL.
            idle_s = max(0.0, resources.step_s - resources.step_cpu_s)
            receive_s = max(min(profile.receive_s, _HANDOVER_S), profile.receive_s - idle_s)
            busy_s = max(0.0, profile.receive_busy_s - idle_s)
            profile = replace(profile, receive_s=receive_s, receive_busy_s=busy_s)
        # Each rank's wait holds up all, but together they cannot exceed the time outside the step.
        step_share = resources.step_s * rate.batches / rate.seconds
        wait = max(ranks[0].wait, min(sum(rank.wait for rank in ranks), 1 - step_share))
        return JobReading(
            settings, rate.batches, rate.seconds, rate.error, wait, profile, resources
        )

    def _concluded(
        self, plan: Plan, space: Space, given: Settings, epoch_batches: int | None, most: float
    ) -> Plan:
        """The plan that ends a round. It also suggests what the job itself could not be given."""
        best = self._search.best
        first = self._first
        self._first = None
        assert best
        gain = plan.gain
        if first and first.settings == given != best.settings:
            gain = best.rate / first.rate
        why_fixed = next(filter(None, (rank.why_workers_fixed for rank in self._ranks)), None)
        notes = [*plan.notes, *([fixed_workers_note(given, why_fixed)] if why_fixed else ())]
        if torch.cuda.is_initialized() and not given.pin_memory:
            notes.append(_TRY_PINNING)
        recommended, suggestions = self._suggest(best, space, given, epoch_batches, most, why_fixed)
        return replace(
            _next(plan, TunerPhase.SETTLED),
            notes=tuple(dict.fromkeys(notes)),
            recommended=recommended,
            gain=gain,
            suggestions=tuple(suggestions),
        )

    def _suggest(
        self,
        best: JobReading,
        space: Space,
        given: Settings,
        epoch_batches: int | None,
        most_workers: float,
        why_fixed: str | None,
    ) -> tuple[Settings, list[Suggestion]]:
        """The settings to write into the script, and faster ones that only its author can try."""
        budget = budget_of(self._ranks, self._max_memory)

        def fits(settings: Settings) -> bool:
            return settings.num_workers <= most_workers and not budget.lacks(settings)

        suggestions = []
        recommended = best.settings
        if advised := advice(best, space, fits):
            settings, gain = advised
            may_draw_ahead = all(rank.may_draw_ahead for rank in self._ranks)
            if why_fixed:
                condition = _IF_SAME_DATA
            elif not (may_draw_ahead or settings.fits_within(given)):
                condition = _IF_SAMPLER_ALLOWS
            else:
                condition = ""
                recommended = settings
            suggestions.append(Suggestion(settings, gain, condition))
        persistent = best.settings.model_copy(update={"persistent_workers": True})
        policy = SafetyPolicy([rank.spec for rank in self._ranks])
        may_persist = not (why_fixed or policy.objection(persistent))
        if may_persist and (persistent_gain := persistence_gain(best, epoch_batches)):
            suggestions.append(Suggestion(persistent, persistent_gain, _IF_UNCHANGED))
        return recommended, suggestions


def _next(plan: Plan, phase: TunerPhase) -> Plan:
    return replace(plan, number=plan.number + 1, phase=phase)
