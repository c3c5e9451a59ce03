"""The trials of one case: each setting's measurements, or why it has none."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from ddp_bench.analysis.diagnosis.bottleneck import with_bottleneck
from ddp_bench.analysis.estimates.summary import summarize
from ddp_bench.analysis.stats import Scatter
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.profile import Profile, Resources, pooled
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.trials.engine.trial_runner import Measurement

_log = logging.getLogger(__name__)
_IN_A_ROW = 3  # so many failures, with nothing working, show that the fault is in no setting


class TrialSet:
    """Holds one case's trials, and updates each as its measurements come in.

    `earlier` are those of a resumed run. `save` is called with every change to a trial, and
    `on_start` with a trial that is about to run.
    """

    def __init__(
        self,
        case: Case,
        earlier: Sequence[Trial] = (),
        save: Callable[[Trial], None] = lambda trial: None,
        on_start: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        self.case = case
        self._save = save
        self._on_start = on_start
        self.batch_size: int | None = case.batch_size  # the loader's own, once that is known
        self.by_settings = {trial.settings: trial for trial in earlier}
        self.measurements: dict[Settings, list[Measurement]] = {}
        self.baselines: set[Settings] = set()
        self.fatal_error: JobFailure | None = None  # one that every setting would meet
        self._earlier = {trial.settings: trial.observations for trial in earlier}
        self._failures: list[tuple[Settings, JobFailure]] = []

    def alive(self, settings: Settings) -> bool:
        """Whether the setting has not been ruled out."""
        trial = self.by_settings.get(settings)
        return trial is None or trial.status == "ok" or not trial.finished

    def observations(self, settings: Settings) -> list[Observation]:
        later = (seen.observation for seen in self.measurements.get(settings, ()))
        return [*self._earlier.get(settings, ()), *later]

    def rates(self, settings: Settings) -> list[float]:
        return [observation.samples_per_s for observation in self.observations(settings)]

    def profile(self, settings: Settings) -> Profile | None:
        own = [seen.profile for seen in self.measurements.get(settings, ()) if seen.profile]
        return pooled(own) if own else None

    def start(self, settings: Settings) -> None:
        _log.debug("%s: running %s", self.case.dataset, settings)
        self._on_start(self._blank(settings))

    def add(self, measurement: Measurement, resources: Resources) -> None:
        """Adds a measurement, and works the setting's trial out again."""
        settings = measurement.window.settings
        self.measurements.setdefault(settings, []).append(measurement)
        blank = self._blank(settings, step=str(measurement.step), timeline=measurement.timeline)
        trial = summarize(blank, self.observations(settings))
        self._put(with_bottleneck(trial, self.profile(settings), resources))

    def skip(self, settings: Settings, reason: str) -> None:
        """Marks a setting that has no observation as skipped, so that `--resume` runs it."""
        if self.alive(settings) and not self.observations(settings):
            self._put(self._blank(settings, status="skipped", reason=reason))

    def fail(self, settings: Settings, failure: JobFailure) -> None:
        """Rules a setting out, and notes a fatal error if every setting would fail likewise."""
        outcome = {"status": failure.status, "reason": failure.reason, "detail": failure.detail}
        self._put(self._blank(settings, finished=True, **outcome))
        if failure.status not in ("failed", "timeout"):
            return
        self._failures.append((settings, failure))
        # The dataset itself is at fault if one error comes both with workers and without them.
        had_workers = {
            bool(failed.num_workers)
            for failed, earlier in self._failures
            if _gist(earlier) == _gist(failure)
        }
        worked = any(trial.status == "ok" for trial in self.by_settings.values())
        without_workers = any(not failed.num_workers for failed, _ in self._failures)
        endless = without_workers and len(self._failures) >= _IN_A_ROW
        if not worked and (had_workers == {False, True} or endless):
            self.fatal_error = self._failures[0][1]

    def finish(self) -> None:
        """Gives each trial its final interval, which draws on the scatter of all the others."""
        rates = {s: own for s in filter(self.alive, self.by_settings) if (own := self.rates(s))}
        everyone = Scatter.pooled(rates.values())
        for settings, own in rates.items():
            if not (trial := self.by_settings[settings]).finished:
                trial = summarize(trial, self.observations(settings), everyone.without(own))
                self._put(trial.model_copy(update={"finished": True}))

    def _blank(self, settings: Settings, **fields: Any) -> Trial:
        """A trial of this case with no figures yet."""
        case = self.case
        return Trial(
            dataset=case.dataset,
            world_size=case.world_size,
            batch_size=case.batch_size if case.variant.parallel == "dp" else self.batch_size,
            variant=case.variant,
            role="baseline" if settings in self.baselines else "candidate",
            settings=settings,
            page_cache=case.page_cache,
            **{"step": str(case.step), **fields},
        )

    def _put(self, trial: Trial) -> None:
        outcome = trial.reason or f"{trial.samples_per_s} samples/s, limited by {trial.bottleneck}"
        _log.debug("%s: %s is %s: %s", trial.dataset, trial.settings, trial.status, outcome)
        self.by_settings[trial.settings] = trial
        self._save(trial)


def _gist(failure: JobFailure) -> str:
    """The reason without its numbers, such as the rank's."""
    return re.sub(r"\d+", "", failure.reason)
