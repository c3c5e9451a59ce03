"""The deciding rank's part: turns all ranks' measurements into the next plan."""

from dataclasses import replace

from ddp_bench.analysis.search.online import OnlineSearch
from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.online_round import advice, persistence_gain
from ddp_bench.analysis.search.space import Space, predicted_rates
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.in_rank.messages import Suggestion
from ddp_bench.job.in_rank.periods import profile_of_periods, resources_of
from ddp_bench.job.tuner.limits import RankLimits, cores_of, most_workers_worth_starting, space_of
from ddp_bench.job.tuner.rank_reports import Failure, Plan, RankNote, RankReports
from ddp_bench.job.tuner.window import Rate, RateWindow
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.safety.policy import SafetyPolicy

_TUNING_S, _SETTLED_S = 0.3, 1.0  # of training in one reading, at least
_UNSETTLED_WAIT = 0.2  # a setting with more waiting is not recommended while another is on trial
_HANDOVER_S = 2e-4  # from a receiving thread to the loop
_IF_SAME_DATA = "once the data is known to stay the same"
_IF_UNCHANGED = "if the script does not change the dataset between epochs"
_PROFILED = 3  # between rounds, one reading in so many has the batches' costs
_PATIENCE_S = 2.0  # of training, after which ranks that have sent no measurements are left out


class Decider:
    def __init__(self, reports: RankReports, max_memory: int | None) -> None:
        self._reports, self._max_memory = reports, max_memory
        self._search = OnlineSearch()
        self._ranks: list[RankLimits] = []
        self._first: JobReading | None = None
        self._readings, self._concluded_once = 0, False

    def after_failure(self, plan: Plan, failure: Failure) -> Plan:
        if failure.failed != plan.settings or failure.fallback == plan.settings:
            return plan  # it is already dealt with, or the worker was only replaced
        self._search.failed(failure.failed, failure.fallback)
        reason = f"taken back: {failure.problem}"
        return replace(
            _next(plan, True), settings=failure.fallback, reason=reason, recommended=None
        )

    def decide(
        self, plan: Plan, window: RateWindow, limits: RankLimits, control: LoaderControl
    ) -> Plan | None:
        """The plan to follow, which may be the same one. None while the window is too short."""
        search, settled = self._search, self._search.settled
        if not (rate := window.rate(_SETTLED_S if settled else _TUNING_S)):
            return None
        notes = [RankNote(plan.number, limits, window.periods, window.wait)]
        if not settled:  # otherwise this rank's rate is enough, since it is the whole job's
            others = self._reports.notes()
            if not all(others):
                return None
            current = [n for n in others if n and n.plan == plan.number and n.periods]
            if (
                len(current) < len(others)
                and window.seconds < _PATIENCE_S + 2 * rate.seconds / rate.batches
            ):
                return None
            self._ranks = [limits, *(note.limits for note in others if note)]
            notes += current
        reading = self._reading(window.settings, rate, notes, control)
        given, epoch_batches = control.given, window.periods[-1].epoch_batches
        most = most_workers_worth_starting(self._ranks, given, reading, epoch_batches)
        space = space_of(self._ranks, given, window.settings, self._max_memory, most)
        self._first = self._first or reading
        if change := search.observe(reading, space):
            plan = replace(_next(plan, True), settings=change.settings, reason=change.reason)
            # The job may end during the trial. Until then the best measured setting stands.
            proven = search.best and search.best.wait < _UNSETTLED_WAIT and search.best.settings
            plan = replace(plan, recommended=proven or None)
        if search.settled and not settled:
            return self._concluded(plan, space, given, epoch_batches, most)
        return _next(plan, True) if settled and not search.settled else plan

    def _reading(
        self, settings: Settings, rate: Rate, notes: list[RankNote], control: LoaderControl
    ) -> JobReading:
        by_rank = [note.periods for note in notes]
        resources = resources_of(by_rank, *cores_of(self._ranks))
        if not rate.whole_epochs:
            resources = replace(resources, epoch_batches=None)
        self._readings += 1
        skipped = self._search.settled and self._readings % _PROFILED
        profile = None if skipped else profile_of_periods(by_rank)
        if profile and profile.workers and not notes[0].limits.spec.fixed_settings:
            # Our threads receive a batch during the step, as far as the step leaves them the GIL.
            idle_s = max(0.0, resources.step_s - resources.step_cpu_s)
            receive_s = max(min(profile.receive_s, _HANDOVER_S), profile.receive_s - idle_s)
            busy_s = max(0.0, profile.receive_busy_s - idle_s)
            profile = replace(profile, receive_s=receive_s, receive_busy_s=busy_s)
        step_share = resources.step_s * rate.batches / rate.seconds
        wait = max(notes[0].wait, min(sum(note.wait for note in notes), 1 - step_share))
        return JobReading(
            settings, rate.batches, rate.seconds, rate.error, wait, profile, resources
        )

    def _concluded(
        self, plan: Plan, space: Space, given: Settings, epoch_batches: int | None, most: float
    ) -> Plan:
        best, first = self._search.best, self._first
        assert best and first
        notes, recommended, gain = list(plan.notes), best.settings, plan.gain
        if not self._concluded_once and first.settings == given != best.settings:
            gain = best.rate / first.rate
        elif not self._concluded_once and first.settings != given and best.profile:
            rate = predicted_rates(best.profile, best.resources, [given])[given]
            notes.append(
                f"{given} was not run. It is predicted to give {rate / best.rate:.0%} of the rate."
            )
        why_fixed = next(filter(None, (rank.why_workers_fixed for rank in self._ranks)), None)
        advised, specs = advice(best, space), [rank.spec for rank in self._ranks]
        if advised and advised[0].num_workers > most:  # starting them would cost more than it gains
            advised = None
        if why_fixed:
            notes.append(f"num_workers stays at {given.num_workers}. {why_fixed}")
        elif advised and (refusal := SafetyPolicy(specs, live=True).objection(advised[0])):
            notes.append(refusal)
        by_hand = []
        if advised:
            by_hand.append(Suggestion(*advised, _IF_SAME_DATA if why_fixed else ""))
            recommended = recommended if why_fixed else advised[0]
        persistent = best.settings.model_copy(update={"persistent_workers": True})
        refused = why_fixed or SafetyPolicy(specs).objection(persistent)
        if not refused and (persistent_gain := persistence_gain(best, epoch_batches)):
            by_hand.append(Suggestion(persistent, persistent_gain, _IF_UNCHANGED))
        notes, self._concluded_once = list(dict.fromkeys(notes)), True
        plan = replace(_next(plan, False), by_hand=tuple(by_hand))
        return replace(plan, notes=tuple(notes), recommended=recommended, gain=gain)


def _next(plan: Plan, measuring: bool) -> Plan:
    return replace(plan, number=plan.number + 1, measuring=measuring)
