"""The search, run on a case's real ranks: what `tune` and `autotune` share."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ddp_bench.engine.trials import TrialSet
from ddp_bench.executors.failures import OutOfTime
from ddp_bench.schema.profile import Resources
from ddp_bench.schema.run import Notice, Recommendation
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trial import Trial
from ddp_bench.search.evidence import Result
from ddp_bench.search.pick import recommendation, rule_workers
from ddp_bench.search.space import Space
from ddp_bench.search.tune import Outcome, tune

MEMORY_SHARE = 0.5  # of what is free, for a node's loaders
_WITHOUT_WORKERS_S, _WITH_WORKERS_S = 0.25, 0.7
_REFERENCE_S = 3.0  # the most to spend on reading a stream to its end without workers
_SPARE_CORES = 4  # for each rank: from here on, one can be left to the training


@dataclass(frozen=True)
class Tuned:
    recommendation: Recommendation | None  # None: nothing worked
    pick: Trial | None = None  # None: the recommendation was not measured
    notices: tuple[Notice, ...] = ()
    kept: bool = False


class _Lab:
    def __init__(self, study: TrialSet, leave_a_core: bool, tell: Callable[[str], None]) -> None:
        self._study, self._runner, self._tell = study, study.runner, tell
        self._reserved = leave_a_core and self._runner.resources.cores >= _SPARE_CORES
        self._one_worker = False  # more were seen to change the epoch

    @property
    def resources(self) -> Resources:
        return replace(self._runner.resources, cores=self._runner.resources.cores - self._reserved)

    def allows(self, settings: Settings) -> bool:
        if self._one_worker and settings.num_workers > 1:
            return False
        if self._runner.specs[0].needs_workers and not settings.num_workers:
            return False
        unsafe = self._runner.safety.objection(settings, probe=False)
        return self._study.alive(settings) and not (unsafe or self._runner.memory.lacks(settings))

    def measure(self, settings: Settings, stepped: bool = True) -> Result | None:
        study, runner = self._study, self._runner
        if study.fatal_error or not study.alive(settings):
            return None
        seconds = _WITH_WORKERS_S if settings.num_workers else _WITHOUT_WORKERS_S
        bursts = 2 if settings.num_workers else 1
        if runner.readings and runner.expected_s(settings, 0.1, bursts) > runner.time_left():
            raise TimeoutError
        self._tell(str(settings))
        try:
            seconds = max(0.05, min(seconds, runner.time_left() / 3))
            reading = study.observe(settings, seconds, stepped=stepped, bursts=bursts, fork=True)
            if reading and runner.safety.lacks_reference(settings):
                self._read_to_the_end()
        except OutOfTime:
            raise TimeoutError from None
        if reading is None or runner.safety.objection(settings, probe=False):
            self._one_worker |= bool(
                runner.safety.objection(Settings.of(settings.num_workers), False)
            )
            return None
        seen = reading.observation
        rate = seen.samples_per_s * seen.batches / seen.samples
        return Result(settings, rate, reading.profile, stepped, reading.first_read)

    def _read_to_the_end(self) -> None:
        runner, zero = self._runner, Settings()
        if self._study.alive(zero) and (profile := runner.profile()):
            seconds = profile.making_s * (runner.resources.epoch_batches or 0)
            if seconds < min(_REFERENCE_S, runner.time_left() / 2):
                self._study.observe(zero, 3 * seconds + 1, stepped=False)


def tune_case(
    study: TrialSet,
    fixed: Mapping[str, Any],
    pin: Callable[[], bool],
    leave_a_core: bool = False,
    has_settings: bool = True,
    tell: Callable[[str], None] = lambda doing: None,
) -> Tuned:
    """`held` are the tunable arguments that the user fixed. `pin` says whether pinning pays."""
    runner, given = study.runner, None
    study.baselines = {Settings()}
    try:
        study.open(step_seconds=0.1, spare_handles=True)
        if study.fatal_error:
            return Tuned(None)
        given = runner.specs[0].own_settings if has_settings else None
        given = given and with_fixed(given, fixed)
        study.baselines |= {given} if given else set()
        if runner.safety.handles:
            return untuned(study, _as_given(study, given, fixed), _holds(runner.safety.handles))
        lab = _Lab(study, leave_a_core, tell)
        space = Space(lab.resources.cores, fixed, "pin_memory" not in fixed and pin(), lab.allows)
        outcome = tune(lab, space, given, slow_start=runner.specs[0].start_method != "fork")
    except OutOfTime:
        outcome = Outcome(None, confirmed=False)
    if runner.readings:
        with suppress(OutOfTime):
            study.finish()
    if outcome.settings is None and not outcome.confirmed and not study.fatal_error:
        message = "The budget ran out before anything was measured, so the settings are as given."
        return untuned(
            study, _as_given(study, given, fixed), Notice(kind="budget", message=message)
        )
    if outcome.settings is None:
        return Tuned(None)
    if not outcome.confirmed:
        message = "The budget ran out, so the pick is predicted and not confirmed: raise it."
        return untuned(study, outcome.settings, Notice(kind="budget", message=message))
    pick, resources = study.trials[outcome.settings], runner.resources
    rule = rule_workers(resources.cores * resources.sharing, resources.sharing)
    found = recommendation(pick, list(study.trials.values()), rule)
    return Tuned(found, pick, tuple(_notices(study, outcome)), outcome.kept)


def with_fixed(settings: Settings, fixed: Mapping[str, Any]) -> Settings:
    values = {**settings, **fixed}
    needs_workers = fixed.get("prefetch_factor") or fixed.get("persistent_workers")
    return Settings.of(
        fixed.get("num_workers", max(values["num_workers"], int(bool(needs_workers)))),
        values["prefetch_factor"],
        values["persistent_workers"],
        values["pin_memory"],
    )


def _as_given(study: TrialSet, given: Settings | None, fixed: Mapping[str, Any]) -> Settings:
    needs_workers = any(pipeline.needs_workers for pipeline in study.runner.specs)
    return given or with_fixed(Settings.of(int(needs_workers)), fixed)


def untuned(study: TrialSet, settings: Settings, notice: Notice) -> Tuned:
    case = study.runner.case
    found = Recommendation(
        dataset=case.dataset,
        world_size=case.world_size,
        batch_size=study.batch_size,
        step=str(case.step),
        settings=settings,
        samples_per_s=None,
    )
    return Tuned(found, notices=(notice,))


def _holds(handles: tuple[str, ...]) -> Notice:
    return Notice(
        kind="not_probed",
        message=f"The stream holds something open ({handles[0]}) that a trial would use up, so it "
        "was not probed and its settings are kept. Open it in __iter__ to have it tuned.",
    )


def _notices(study: TrialSet, outcome: Outcome) -> list[Notice]:
    notices = []
    if outcome.kept:
        message = "The loader's own settings are already as good as any, so they are kept."
        notices.append(Notice(kind="kept", message=message))
    if objection := study.runner.safety.objection(Settings.of(1, persistent=True), probe=False):
        notices.append(Notice(kind="unsafe", message=objection))
    return notices
