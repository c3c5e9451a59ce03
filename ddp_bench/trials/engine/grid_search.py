"""One case of a sweep: its grid of settings, observed in turns within its share of the time."""

import time

from ddp_bench.analysis.search import grid, race
from ddp_bench.analysis.search.pick import choose, rule_workers
from ddp_bench.analysis.search.space import Space, best_guess
from ddp_bench.base import units
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.trials.engine import cases
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.run_writer import RunWriter
from ddp_bench.trials.ranks.failures import OutOfTime

# The length of one observation's steady window: the least under a budget, with none, and the most.
_LEAST_BUDGETED_WINDOW_S = 0.3
_LEAST_WINDOW_S = 1.0
_LONGEST_WINDOW_S = 3.0
_FIRST_ROUND = 0.5  # the share of the time for one observation of each setting
_CEILING_S = 1.0  # the time spent on timing a real step alone
_OUT_OF_TIME = "The budget ran out first: --resume runs it."


class GridSearch:
    """Measures one case's grid of settings, within its share of the time.

    `tuned` is the pick of the first variant, where this case is a later one. The case should take
    `share_s`, and those that follow it `after_s`.
    """

    def __init__(
        self, writer: RunWriter, case: Case, tuned: Trial | None, share_s: float, after_s: float
    ) -> None:
        self._writer = writer
        self._case = case
        self._tuned = tuned
        self._options = writer.options
        self._trials = writer.trial_set(case)
        self._ends = time.monotonic() + share_s
        self._after_s = after_s
        self._name = f"{case.dataset}, {units.count(case.world_size, 'GPU')} {case.variant}".strip()

    @property
    def fatal_error(self) -> bool:
        """Whether the case met an error that every setting would meet."""
        return self._trials.fatal_error is not None

    def run(self) -> bool:
        """Measures the case and concludes it. Returns whether every setting had its turn."""
        trials = self._trials
        evaluator = None
        field = list[Settings]()
        earlier = trials.by_settings.values()
        # Failures are finished from the start, so they alone do not show that a case was done.
        if all(trial.finished for trial in earlier) and any(t.status == "ok" for t in earlier):
            return True
        self._tell("starting")
        # A baseline is a setting that is run only to be compared with.
        trials.baselines = {Settings()} - {*self._grid(1, Settings())}
        try:
            if evaluator := self._writer.open_case(trials):
                evaluator.pilot()
                field = self._field(evaluator)
                self._race(evaluator, field)
        except OutOfTime:
            field = field or self._grid(1, Settings.of(1))
        missed = [each for each in field if trials.alive(each) and not trials.observations(each)]
        if not self.fatal_error:
            for settings in missed:
                trials.skip(settings, _OUT_OF_TIME)
        if evaluator:
            evaluator.finish()
            pick = choose(list(trials.by_settings.values()))
            self._writer.close_case(evaluator, pick, diagnosed=self._tuned is None)
        self._writer.store()
        return self.fatal_error or not missed

    def _grid(self, cores: float, centre: Settings) -> list[Settings]:
        return grid.grid(self._options, cores, centre, cases.use_cuda(self._options))

    def _field(self, evaluator: Evaluator) -> list[Settings]:
        """The settings to observe, cheapest first."""
        runner = evaluator.runner
        options = self._options
        trials = self._trials
        if (spec := runner.specs[0]).fixed_settings and spec.own_settings:
            trials.baselines = set()
            asked = self._grid(1, Settings()) if options.num_workers else []
            return list(dict.fromkeys([spec.own_settings, *asked]))
        if self._tuned and grid.is_default(options):
            trials.baselines = set()
            return [self._tuned.settings]
        cores = runner.resources.cores
        sharing = runner.resources.sharing
        centre = None if options.num_workers else self._predicted_best(evaluator)
        field = self._grid(cores, centre or Settings.of(max(1, round(cores))))
        rule = Settings.of(rule_workers(cores * sharing, sharing))
        baselines = [self._tuned.settings] if self._tuned else [Settings(), rule]
        trials.baselines = set(baselines) - set(field)
        field = list(dict.fromkeys([*field[:1], *baselines, *field]))
        if runner.measurements and not options.num_workers:
            seconds = _FIRST_ROUND * self._left_s()
            field = grid.affordable(field, seconds, lambda each: runner.expected_s(each, 1.0))
        return sorted({*field, *trials.by_settings}, key=lambda settings: settings.cost)

    def _predicted_best(self, evaluator: Evaluator) -> Settings | None:
        """Probes the loader without workers, and returns the setting that the model then
        prefers."""
        runner = evaluator.runner
        if not (runner.measurements and self._trials.alive(Settings())):
            return None
        if runner.measurements[0].observation.seconds < 0.2:  # one cold batch tells too little
            evaluator.observe(Settings(), 0.3, stepped=False)
        evaluator.time_step(_CEILING_S)
        if (profile := runner.profile()) is None:
            return None
        space = Space(runner.resources.cores, allows=lambda each: not runner.memory.lacks(each))
        return best_guess(space, profile.with_handoff(), runner.resources)

    def _race(self, evaluator: Evaluator, field: list[Settings]) -> None:
        """Observes the settings in turns, until the race is decided or the time is up."""
        runner = evaluator.runner
        trials = self._trials
        options = self._options
        least_s = _LEAST_BUDGETED_WINDOW_S if options.budget else _LEAST_WINDOW_S
        window_s = max(least_s, min(_LONGEST_WINDOW_S, self._left_s() / len(field) / 5))
        # A grid that the user chose gets two observations of each, and with no budget it gets
        # them however long that takes.
        everyone = 2 if options.num_workers else 1
        owed = 1 if options.budget else everyone

        def rates() -> dict[Settings, list[float]]:
            return {settings: trials.rates(settings) for settings in filter(trials.alive, field)}

        # The race starts over if the early observations turn out to have read cold data.
        again = True
        started = 0
        while again:
            again = False
            for settings, number in race.turns(rates, everyone):
                if trials.fatal_error or runner.time_left() <= 0:
                    return
                if (trial := trials.by_settings.get(settings)) and trial.finished:
                    continue
                needs_s = runner.expected_s(settings, window_s) if runner.measurements else 0.0
                if needs_s > runner.time_left() or (number > owed and needs_s > self._left_s()):
                    continue
                self._tell(str(settings), (owed * len(field) - started) * needs_s)
                started += 1
                evaluator.observe(settings, window_s)
                if again := evaluator.drop_first_reads():
                    break

    def _left_s(self) -> float:
        return self._ends - time.monotonic()

    def _tell(self, doing: str, due_s: float = 0.0) -> None:
        self._writer.tell(f"{self._name}: {doing}", max(due_s, self._left_s()) + self._after_s)
