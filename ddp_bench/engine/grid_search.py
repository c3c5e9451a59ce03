"""One case of a sweep: its grid, observed in turns within its share of the time."""

import time

from ddp_bench import units
from ddp_bench.engine import cases
from ddp_bench.engine.run_writer import RunWriter
from ddp_bench.engine.trials import TrialSet
from ddp_bench.executors.failures import OutOfTime
from ddp_bench.schema.case import Case
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trial import Trial
from ddp_bench.search import grid, race
from ddp_bench.search.pick import choose, rule_workers
from ddp_bench.search.space import Space, best_guess

_WINDOW_S = 0.3, 1.0, 3.0  # the least under a budget, the least with none, the most
_OUT_OF_TIME = "The budget ran out first: --resume runs it."


class GridSearch:
    """`tuned` is the pick of the first variant, where this case is a later one."""

    def __init__(
        self, record: RunWriter, case: Case, tuned: Trial | None, share_s: float, after_s: float
    ) -> None:
        self._record, self._case, self._tuned = record, case, tuned
        self._options = record.options
        self._ends, self._after_s = time.monotonic() + share_s, after_s
        self._name = f"{case.dataset}, {units.count(case.world_size, 'GPU')} {case.variant}".strip()
        self.fatal_error = False

    def run(self) -> bool:
        """Whether every setting had its turn."""
        earlier = self._record.trials_of(self._case)
        if earlier and all(trial.finished for trial in earlier) and self._was_closed():
            return True
        self._tell("starting")
        study, field = self._record.study(self._case), list[Settings]()
        try:
            if study.runner.time_left() <= 0:
                raise OutOfTime()
            study.baselines = {Settings()} - {*self._grid(1, Settings())}
            study.open(step_seconds=0.3)
            if not study.fatal_error:
                self._race(study, field := self._field(study))
        except OutOfTime:
            field = field or self._grid(1, Settings.of(1))
        self.fatal_error = study.fatal_error is not None
        missed = [one for one in field if study.alive(one) and not study.observations(one)]
        for settings in () if self.fatal_error else missed:
            study.skip(settings, _OUT_OF_TIME)
        if study.runner.readings:
            study.finish()
        pick = choose(list(study.trials.values()))
        self._record.close_case(study, pick, diagnosed=self._tuned is None)
        return self.fatal_error or not missed

    def _was_closed(self) -> bool:
        """Failures are finished from the start, so they alone do not show that a case was done."""
        return any(trial.status == "ok" for trial in self._record.trials_of(self._case))

    def _grid(self, cores: float, centre: Settings) -> list[Settings]:
        return grid.grid(self._options, cores, centre, cases.use_cuda(self._options))

    def _field(self, study: TrialSet) -> list[Settings]:
        runner, options = study.runner, self._options
        if self._tuned and grid.is_default(options):
            study.baselines = set()
            return [self._tuned.settings]
        cores, centre = runner.resources.cores, None
        if not options.num_workers and study.alive(Settings()):
            if runner.readings[0].observation.seconds < 0.2:  # one cold batch tells too little
                study.observe(Settings(), 0.3, stepped=False)
            space = Space(cores, allows=lambda settings: not runner.memory.lacks(settings))
            centre = (profile := runner.profile()) and best_guess(
                space, profile.with_handoff(), runner.resources
            )
        field = self._grid(cores, centre or Settings.of(max(1, round(cores))))
        rule = Settings.of(rule_workers(cores * runner.resources.sharing, runner.resources.sharing))
        baselines = [self._tuned.settings] if self._tuned else [Settings(), rule]
        study.baselines = set(baselines) - set(field)
        field = list(dict.fromkeys([*field[:1], *baselines, *field]))
        if runner.readings and not options.num_workers:
            field = grid.affordable(
                field, self._left_s() / 2.2, lambda s: runner.expected_s(s, 1.0)
            )
        return sorted({*field, *study.trials}, key=lambda one: one.cost)

    def _race(self, study: TrialSet, field: list[Settings]) -> None:
        def rates() -> dict[Settings, list[float]]:
            alive = filter(study.alive, field)
            return {one: [seen.samples_per_s for seen in study.observations(one)] for one in alive}

        runner, budgeted = study.runner, self._options.budget is not None
        least_s = _WINDOW_S[0 if budgeted else 1]
        window_s = max(least_s, min(_WINDOW_S[2], self._left_s() / len(field) / 3.5))
        # A grid that the user chose gets two observations of each, however long that takes.
        owed = 2 if self._options.num_workers and not budgeted else 1
        again = True
        while again:
            again = False
            for settings, number in race.turns(rates):
                if study.fatal_error:
                    return
                if (trial := study.trials.get(settings)) and trial.finished:
                    continue
                needs_s = runner.expected_s(settings, window_s) if runner.readings else 0.0
                if needs_s > runner.time_left() or (number > owed and needs_s > self._left_s()):
                    continue
                due = sum(max(0, owed - len(seen)) for seen in rates().values())
                self._tell(str(settings), due * needs_s)
                study.observe(settings, window_s)
                if again := study.forget_first_reads():
                    break

    def _left_s(self) -> float:
        return self._ends - time.monotonic()

    def _tell(self, doing: str, due_s: float = 0.0) -> None:
        self._record.tell(f"{self._name}: {doing}", max(due_s, self._left_s()) + self._after_s)
