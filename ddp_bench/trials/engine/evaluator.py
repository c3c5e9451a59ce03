"""Measures one case's settings. What is unsafe or fails becomes a trial with a reason."""

from collections.abc import Callable
from typing import Any, TypeVar

from ddp_bench.analysis.simulation.cold_reads import first_reads_slower
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.settings import Settings
from ddp_bench.trials.engine.trial_runner import Measurement, TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.ranks.failures import OutOfTime

T = TypeVar("T")


class Evaluator:
    """Runs the settings that a search asks for, and records each as a trial.

    Its methods raise `OutOfTime` once the deadline has passed, and no other `JobFailure`.
    """

    def __init__(self, runner: TrialRunner, trials: TrialSet) -> None:
        self.runner = runner
        self.trials = trials
        trials.batch_size = runner.specs[0].batch_size

    @classmethod
    def open(cls, trials: TrialSet, connect: Callable[[], TrialRunner]) -> "Evaluator | None":
        """Connects to the ranks.

        None if they could not build their loaders, which `trials` records.
        """
        trials.start(Settings())
        try:
            return cls(connect(), trials)
        except OutOfTime:
            raise
        except JobFailure as failure:
            trials.fail(Settings(), failure)
            trials.fatal_error = failure
            return None

    def objection(self, settings: Settings, probe: bool = True) -> str | None:
        """Why the setting must not be used. Without `probe`, it goes by what is already known."""
        return self.runner.safety.objection(settings, probe)

    def pilot(self, warm_up: bool = True) -> None:
        """Reads a first batch, to learn its size and cost before any worker is started.

        With `warm_up` it reads some more, so that zero workers are timed in a warm process.
        """
        spec = self.runner.specs[0]
        settings = spec.own_settings if spec.fixed_settings and spec.own_settings else Settings()
        if self.trials.alive(settings):
            self._attempt(settings, lambda: self.runner.pilot(settings))
        if warm_up and self.runner.measurements and not settings.num_workers:
            self._attempt(settings, self.runner.warm_up_in_process)

    def time_step(self, seconds: float) -> None:
        """Finds a real step's ceiling now. If the step fails, the first trial will say so."""
        try:
            self.runner.time_step(seconds)
        except OutOfTime:
            raise
        except JobFailure:
            pass

    def observe(self, settings: Settings, seconds: float, **how: Any) -> Measurement | None:
        """Runs the setting once more, as `TrialRunner.run` does. None if that failed."""
        runner = self.runner
        stepped = how.get("stepped", True)

        def run() -> Measurement:
            self._refuse_unsafe(settings)
            if stepped and not runner.measurements:
                runner.pilot(settings)
            measurement = runner.run(settings, seconds, **how)
            self._refuse_unsafe(settings)
            return measurement

        if (measurement := self._attempt(settings, run)) and stepped:
            self.trials.add(measurement, runner.resources)
        return measurement

    def drop_first_reads(self) -> bool:
        """Once a small dataset has been read through, drops the observations that were slowed by
        reading it first. Returns whether there were any."""
        kept = self.trials.measurements
        if not any(seen.first_read for own in kept.values() for seen in own):
            return False
        profiles = [(seen.first_read, seen.profile) for seen in self.runner.measurements]
        first = [profile for first_read, profile in profiles if profile and first_read]
        again = [profile for first_read, profile in profiles if profile and not first_read]
        if not first_reads_slower(first[1:] or first, again):
            return False
        for settings, own in kept.items():
            own[:] = [seen for seen in own if not seen.first_read]
            self.trials.skip(settings, "It was only observed while the data was first being read.")
        return True

    def finish(self) -> None:
        """Ends the trials. One that a later run has shown to be unsafe is marked as such."""
        for settings, trial in list(self.trials.by_settings.items()):
            if trial.status == "ok" and (objection := self.objection(settings, probe=False)):
                self.trials.fail(settings, JobFailure(objection, status="unsafe"))
        self.trials.finish()

    def _refuse_unsafe(self, settings: Settings) -> None:
        if objection := self.objection(settings):
            raise JobFailure(objection, status="unsafe")

    def _attempt(self, settings: Settings, action: Callable[[], T]) -> T | None:
        """Runs the action. A failure is recorded as the setting's trial, and gives None."""
        self.trials.start(settings)
        try:
            return action()
        except OutOfTime:
            raise
        except JobFailure as failure:
            self.trials.fail(settings, failure)
            return None
