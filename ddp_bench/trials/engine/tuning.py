"""Drives the search on a case's real ranks. `tune` and `autotune` share this."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ddp_bench.analysis.search.evidence import Result
from ddp_bench.analysis.search.pick import recommendation, rule_workers
from ddp_bench.analysis.search.space import Space
from ddp_bench.analysis.search.tune import Outcome, Proposal, Search
from ddp_bench.base import units
from ddp_bench.base.records.case import StepSpec
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.run import Notice, Recommendation
from ddp_bench.base.records.settings import Settings, with_fixed
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.trial_runner import Measurement
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.ranks.failures import OutOfTime

NO_TIME = "The budget ran out before anything was measured, so the settings are as given."
UNPINNED = Notice(
    kind="pin_memory",
    message="pin_memory is on because there is a GPU. Only trials with a real step can measure it.",
)
_log = logging.getLogger(__name__)
# The length of a trial's steady part.
_WITHOUT_WORKERS_S = 0.12
_DRAINING_S = 0.25  # a run with no step only has to show what batches cost
_WITH_WORKERS_S = 0.3  # workers' batches come in bursts
_CONTENDED_S = 0.5  # where the step needs a core too, close rivals are told apart by their rates
_CEILING_S = 0.3  # for timing the step with no loader running
_REFERENCE_S = 3.0  # the most to spend on reading a stream to its end without workers
_SPARE_CORES = 4  # a rank with so many cores leaves one to a step that we know nothing of
_GROWTH_S = 8.0  # the longest that a growing worker is followed


@dataclass(frozen=True)
class TuningOptions:
    """What the caller has already decided about a tuning, such as the settings to hold fixed."""

    fixed: Mapping[str, Any] = field(default_factory=dict)  # the arguments that the user gave
    pin: bool = False
    has_settings: bool = True  # the loader's own settings are the user's choice
    leave_a_core: bool = False  # for a step that we were told nothing of
    in_job: bool = False  # the dataset can be read without workers only in a fork


@dataclass(frozen=True)
class Tuned:
    """The result of tuning one case: the recommended settings and the trial that measured them."""

    recommendation: Recommendation | None  # None: nothing worked
    pick: Trial | None = None  # None: the recommendation was not measured
    notices: tuple[Notice, ...] = ()
    kept: bool = False


def assuming_host_work(step: StepSpec, has_gpu: bool) -> StepSpec:
    """Takes a GPU's step to keep a core busy launching kernels, unless the user says otherwise."""
    unknown = step.seconds and step.cpu_seconds is None
    return step.model_copy(update={"cpu_seconds": step.seconds}) if has_gpu and unknown else step


def untuned(trials: TrialSet, settings: Settings, kind: str, message: str) -> Tuned:
    """An answer that was not measured, with the reason."""
    found = Recommendation(
        dataset=trials.case.dataset,
        world_size=trials.case.world_size,
        batch_size=trials.batch_size,
        step=str(trials.case.step),
        settings=settings,
        samples_per_s=None,
    )
    return Tuned(found, notices=(Notice(kind=kind, message=message),))


class Tuner:
    """Tunes one case. `tell` is called with each setting before it is measured."""

    def __init__(
        self,
        evaluator: Evaluator,
        options: TuningOptions,
        tell: Callable[[str], None] = lambda doing: None,
    ) -> None:
        self._evaluator = evaluator
        self._options = options
        self._tell = tell
        self._runner = evaluator.runner
        self._trials = evaluator.trials
        spec = self._runner.specs[0]
        self._spec = spec
        own = spec.own_settings if options.has_settings else None
        self._given = own and with_fixed(own, options.fixed)
        self._trials.baselines = {Settings(), self._given or Settings()}
        self._most_workers: int | None = None  # that a stream can use, or that are known to fit
        self._still_growing: Notice | None = None

    @property
    def as_given(self) -> Settings:
        """The answer to fall back on."""
        options = self._options
        unchosen = Settings.of(1 if self._spec.needs_workers else 0, pin=options.pin)
        return self._given or with_fixed(unchosen, options.fixed)

    def run(self) -> Tuned:
        """Searches for the best settings, and returns them with their trial and warnings."""
        if refusal := self._refusal():
            return refusal
        self._measure_growth()
        outcome = self._search()
        trials = self._trials
        _log.debug("The search ended with %s", outcome)
        self._evaluator.finish()
        if outcome.settings is None:
            failed = any(trial.status != "ok" for trial in trials.by_settings.values())
            out_of_time = self._runner.time_left() < 1 or not failed
            if trials.fatal_error or not out_of_time:
                return Tuned(None)
            return untuned(trials, self.as_given, "budget", NO_TIME)
        if not outcome.confirmed:
            message = "The budget ran out, so the pick is predicted and not confirmed: raise it."
            return untuned(trials, outcome.settings, "budget", message)
        pick = trials.by_settings[outcome.settings]
        resources = self._runner.resources
        rule = rule_workers(resources.cores * resources.sharing, resources.sharing)
        found = recommendation(pick, list(trials.by_settings.values()), rule)
        return Tuned(found, pick, tuple(self._notices(outcome)), outcome.kept)

    def _refusal(self) -> Tuned | None:
        """The answer for a dataset that trials would harm, or could not read."""
        runner = self._runner
        settings = self.as_given
        if handles := runner.safety.handles:
            message = (
                f"The dataset holds something open ({handles[0]}) that a trial would use up, so "
                "its settings are kept. Open it on first use in each process to have it tuned."
            )
            return untuned(self._trials, settings, "not_probed", message)
        problem = next(filter(None, (spec.facts.fork_problem for spec in runner.specs)), None)
        if problem and self._options.in_job:
            if self._spec.start_method == "fork" and not self._spec.needs_workers:
                settings = with_fixed(Settings.of(0, pin=settings.pin_memory), self._options.fixed)
            return untuned(self._trials, settings, "cannot_fork", problem)
        return None

    def _measure_growth(self) -> None:
        """Where reading leaves memory behind, finds how large a worker gets.

        If it does not stop growing, no number of workers is known to fit, and none is added.
        """
        runner = self._runner
        case = self._runner.case
        if not any(spec.facts.grows for spec in runner.specs):
            return
        self._tell("measuring a worker's memory")
        seconds = min(_GROWTH_S, runner.time_left() / 3)
        found = runner.call(lambda rank: rank.worker_growth(case, seconds), reads=True)
        added = max(growth.added_bytes for growth in found)
        runner.memory.learn_growth(added)
        if not all(growth.has_ended for growth in found):
            self._most_workers = max(1, self.as_given.num_workers)
            self._still_growing = Notice(
                kind="memory_growth",
                message=f"A worker's memory was still growing after {units.size(added)}, so more "
                "workers were not shown to fit. Give the dataset's cache or buffer a limit, or "
                "raise the budget.",
            )

    def _search(self) -> Outcome:
        """Measures what the search proposes, until it knows the answer or the time is up."""
        search = self._new_search()
        with suppress(OutOfTime):
            if self._reads_without_workers:
                self._evaluator.pilot(warm_up=False)  # where batches are slow, workers win anyway
            while not self._trials.fatal_error and (proposal := search.ask(self._resources)):
                if measurement := self._measure(proposal):
                    search.tell(_result(measurement))
                else:
                    search.tell_failure(proposal.settings)
                if self._evaluator.drop_first_reads():  # the dataset is small, and is now cached
                    search = self._new_search()
                    for seen in self._runner.measurements:
                        if not seen.first_read:
                            search.tell(_result(seen))
        return search.outcome(self._resources)

    @property
    def _reads_without_workers(self) -> bool:
        return not (self._options.in_job and self._spec.asks_for_spawn)

    def _new_search(self) -> Search:
        fixed = dict(self._given or ()) if self._spec.fixed_settings else self._options.fixed
        space = Space(self._resources.cores, fixed, self._options.pin, self._allows)
        search = Search(space, self._given, slow_start=self._spec.start_method != "fork")
        if not self._reads_without_workers:
            search.tell_failure(Settings.of(0, pin=space.pinned))
        return search

    @property
    def _resources(self) -> Resources:
        """The resources that the search plans with, less any core that is left to the step."""
        resources = self._runner.resources
        reserved = self._options.leave_a_core and resources.cores >= _SPARE_CORES
        return replace(resources, cores=resources.cores - 1) if reserved else resources

    def _allows(self, settings: Settings) -> bool:
        """Whether a setting may be tried: it is safe, fits, and has not failed."""
        if not settings.num_workers and self._spec.needs_workers:
            return False
        if self._most_workers and settings.num_workers > self._most_workers:
            return settings == self._given and self._trials.alive(settings)
        unsafe = self._evaluator.objection(settings, probe=False)
        return self._trials.alive(settings) and not (unsafe or self._runner.memory.lacks(settings))

    def _measure(self, proposal: Proposal) -> Measurement | None:
        """Runs one proposal. None if it failed, or turned out to be unsafe."""
        runner = self._runner
        evaluator = self._evaluator
        settings = proposal.settings
        if not self._trials.alive(settings):
            return None
        if proposal.stepped and runner.measurements:
            evaluator.time_step(_CEILING_S)
        if runner.measurements and runner.expected_s(settings, 0.1, 1) > runner.time_left():
            raise OutOfTime()
        self._tell(str(settings))
        seconds = max(0.05, min(self._steady_s(proposal), runner.time_left() / 3))
        seen = evaluator.observe(settings, seconds, stepped=proposal.stepped, bursts=1, fork=True)
        if seen and runner.safety.lacks_reference(settings):
            self._read_to_the_end()
        if seen is None or evaluator.objection(settings, probe=False):
            if self._splits_badly(settings):
                self._most_workers = 1  # other counts would change the epoch too
            return None
        if seen.active_workers and seen.active_workers < settings.num_workers:
            self._most_workers = seen.active_workers  # the stream has no more shards
        return seen

    def _steady_s(self, proposal: Proposal) -> float:
        """How long the steady part of the proposal's run should be."""
        if not proposal.settings.num_workers:
            return _WITHOUT_WORKERS_S
        if not proposal.stepped:
            return _DRAINING_S
        return _CONTENDED_S if self._runner.resources.step_cpu_s else _WITH_WORKERS_S

    def _splits_badly(self, settings: Settings) -> bool:
        """Whether a stream was refused for its several workers, and not for anything else."""
        trial = self._trials.by_settings.get(settings)
        if not (self._spec.stream and trial and settings.num_workers > 1):
            return False
        objection = self._evaluator.objection(Settings.of(settings.num_workers), probe=False)
        return trial.status in ("ok", "unsafe") and objection is not None

    def _read_to_the_end(self) -> None:
        """Counts a short stream's samples without workers, to check the workers' count against."""
        runner = self._runner
        profile = self._runner.profile()
        if self._reads_without_workers and self._trials.alive(Settings()) and profile:
            seconds = profile.making_s * (runner.resources.epoch_batches or 0)
            if seconds < min(_REFERENCE_S, runner.time_left() / 2):
                self._evaluator.observe(Settings(), 3 * seconds + 1, stepped=False)

    def _notices(self, outcome: Outcome) -> list[Notice]:
        notices = [self._still_growing] if self._still_growing else []
        if outcome.kept:
            message = "The loader's own settings are already as good as any, so they are kept."
            notices.append(Notice(kind="kept", message=message))
        if objection := self._evaluator.objection(Settings.of(1, persistent=True), probe=False):
            notices.append(Notice(kind="unsafe", message=objection))
        return notices


def _result(measurement: Measurement) -> Result:
    """A measurement as the search takes it, with its rate in batches a second."""
    seen = measurement.observation
    window = measurement.window
    rate = seen.samples_per_s * seen.batches / seen.samples
    return Result(window.settings, rate, measurement.profile, window.stepped)
