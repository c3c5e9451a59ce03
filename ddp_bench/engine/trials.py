"""One case's trials: running them, surviving their failures, and what they add up to."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ddp_bench.diagnosis.advice import diagnose
from ddp_bench.diagnosis.bottleneck import with_bottleneck
from ddp_bench.engine import tasks, warnings
from ddp_bench.engine.trial_runner import Reading, TrialRunner
from ddp_bench.errors import JobFailure
from ddp_bench.executors.failures import OutOfTime
from ddp_bench.measure.summary import summarize
from ddp_bench.model.cold_reads import first_reads_slower
from ddp_bench.schema.profile import Profile, pooled
from ddp_bench.schema.run import Breakdown, Diagnosis, Notice
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trial import Observation, Trial
from ddp_bench.stats import Scatter

_BREAKDOWN_S = 0.6
_IN_A_ROW = 3  # failures, with nothing working, that show the fault is in no setting


class TrialSet:
    """`save` is told of every change to a trial, and `running` of the trial about to be run."""

    def __init__(
        self,
        runner: TrialRunner,
        earlier: Sequence[Trial] = (),
        save: Callable[[Trial], None] = lambda trial: None,
        running: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        self.runner, self._save, self._running = runner, save, running
        self.trials = {trial.settings: trial for trial in earlier}
        self.baselines: set[Settings] = set()
        self.fatal_error: JobFailure | None = None  # an error that every setting would meet
        self._earlier = {trial.settings: trial.observations for trial in earlier}
        self._readings: dict[Settings, list[Reading]] = {}
        self._failures: list[tuple[Settings, JobFailure]] = []
        self.batch_size: int | None = runner.case.batch_size

    def open(self, step_seconds: float, spare_handles: bool = False) -> None:
        """Builds the loaders, reads a first batch, and times the step. With `spare_handles`, a
        stream that reading would use up is left unread."""
        zero = Settings()
        try:
            self.batch_size = self.runner.prepare().batch_size
        except OutOfTime:
            raise
        except JobFailure as failure:
            self._fail(zero, failure)
            self.fatal_error = failure
            return
        if spare_handles and self.runner.safety.handles:
            return
        if self.alive(zero) and self._attempt(zero, lambda: self.runner.pilot(zero)):
            self._attempt(zero, lambda: self.runner.time_step(step_seconds))

    def alive(self, settings: Settings) -> bool:
        trial = self.trials.get(settings)
        return trial is None or trial.status == "ok" or not trial.finished

    def observations(self, settings: Settings) -> list[Observation]:
        later = (one.observation for one in self._readings.get(settings, ()))
        return [*self._earlier.get(settings, ()), *later]

    def observe(self, settings: Settings, seconds: float, **how: Any) -> Reading | None:
        """Runs the setting once more. None if that failed, which its trial then says."""
        runner = self.runner

        def run() -> Reading:
            self._refuse_unsafe(settings)
            if not runner.readings:
                runner.pilot(settings)
            reading = runner.run(settings, seconds, **how)
            self._refuse_unsafe(settings)
            return reading

        reading: Reading | None = self._attempt(settings, run)
        if reading and how.get("stepped", True):
            self._readings.setdefault(settings, []).append(reading)
            self._put(self._summary(settings))
        return reading

    def skip(self, settings: Settings, reason: str) -> None:
        """Leaves it for `--resume`."""
        if self.alive(settings) and not self.observations(settings):
            self._put(self._blank(settings, status="skipped", reason=reason))

    def forget_first_reads(self) -> bool:
        """Once all has been read, drops the observations that were slowed by reading it first."""
        profiles = [(one.first_read, one.profile) for one in self.runner.readings if one.profile]
        first = [profile for first_read, profile in profiles if first_read]
        again = [profile for first_read, profile in profiles if not first_read]
        tainted = any(one.first_read for own in self._readings.values() for one in own)
        if not (tainted and first_reads_slower(first[1:] or first, again)):
            return False
        for settings, own in self._readings.items():
            own[:] = [one for one in own if not one.first_read]
            self.skip(settings, "It was only observed while the data was first being read.")
        return True

    def finish(self, finished: bool = True) -> None:
        seen = {key: self.observations(key) for key in self.trials if self.alive(key)}
        rates = {key: [one.samples_per_s for one in own] for key, own in seen.items() if own}
        for settings in rates:
            if objection := self.runner.safety.objection(settings, probe=False):
                self._fail(settings, JobFailure(objection, status="unsafe"))
            elif not self.trials[settings].finished:
                others = Scatter.pooled(own for key, own in rates.items() if key != settings)
                self._put(self._summary(settings, others).model_copy(update={"finished": finished}))

    def diagnosis(self, pick: Trial) -> Diagnosis:
        found: list[Breakdown | None] = []
        if pick.bottleneck in ("cpu", "io", "stalls", "straggler") and self.runner.time_left() > 2:
            with suppress(JobFailure):
                rank = pick.straggler_rank or 0
                found = self.runner.call(tasks.break_down, _BREAKDOWN_S, rank, reads=True)
        breakdown = next(filter(None, found), Breakdown())
        runner = self.runner
        return diagnose(
            pick, self._profile(pick.settings), runner.resources, runner.ceiling, breakdown
        )

    def notices(self, pick: Trial) -> Iterator[Notice]:
        runner, place = self.runner, self.runner.specs[0].place
        yield from warnings.other_load([one.observation for one in runner.readings], place)
        yield from warnings.wide_interval(pick)
        allowed = min(
            (one.worker_cores for one in runner.readings if one.worker_cores), default=None
        )
        yield from warnings.bound_workers(allowed, place)
        yield from warnings.thread_pools(runner.profile())
        for message in runner.safety.unchecked(pick.settings):
            yield Notice(kind="unchecked", message=message)
        if runner.case.page_cache == "warm" and runner.time_left() > 1:
            with suppress(JobFailure):
                size = runner.call(tasks.file_bytes)[0]
                yield from warnings.page_cache(runner.case.dataset, size, place)

    def _refuse_unsafe(self, settings: Settings) -> None:
        if objection := self.runner.safety.objection(settings):
            raise JobFailure(objection, status="unsafe")

    def _attempt(self, settings: Settings, action: Callable[[], Any]) -> Any:
        self._running(self._blank(settings))
        try:
            return action()
        except OutOfTime:
            raise
        except JobFailure as failure:
            self._fail(settings, failure)
            return None

    def _fail(self, settings: Settings, failure: JobFailure) -> None:
        outcome = {"status": failure.status, "reason": failure.reason, "detail": failure.detail}
        self._put(self._blank(settings, finished=True, **outcome))
        if failure.status not in ("failed", "timeout"):
            return
        self._failures.append((settings, failure))
        alike = {bool(s.num_workers) for s, f in self._failures if _gist(f) == _gist(failure)}
        worked = any(trial.status == "ok" for trial in self.trials.values())
        without_workers = any(not one.num_workers for one, _ in self._failures)
        endless = without_workers and len(self._failures) >= _IN_A_ROW
        if not worked and (len(alike) == 2 or endless):
            self.fatal_error = self._failures[0][1]

    def _blank(self, settings: Settings, **more: Any) -> Trial:
        case = self.runner.case
        return Trial(
            dataset=case.dataset,
            world_size=case.world_size,
            batch_size=case.batch_size if case.variant.parallel == "dp" else self.batch_size,
            step=str(case.step),
            variant=case.variant,
            role="baseline" if settings in self.baselines else "candidate",
            settings=settings,
            page_cache=case.page_cache,
            **more,
        )

    def _summary(self, settings: Settings, others: Scatter | None = None) -> Trial:
        if not (readings := self._readings.get(settings)):  # all from before a resume
            return summarize(self.trials[settings], self.observations(settings), others)
        blank = self._blank(settings, timeline=readings[-1].timeline)
        trial = summarize(blank, self.observations(settings), others)
        return with_bottleneck(trial, self._profile(settings), self.runner.resources)

    def _profile(self, settings: Settings) -> Profile | None:
        own = [one.profile for one in self._readings.get(settings, ()) if one.profile]
        return pooled(own) if own else self.runner.profile()

    def _put(self, trial: Trial) -> None:
        self.trials[trial.settings] = trial
        self._save(trial)


def _gist(failure: JobFailure) -> str:
    return re.sub(r"\d+", "", failure.reason)
