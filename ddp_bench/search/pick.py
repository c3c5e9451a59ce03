"""Chooses the setting to recommend."""

from collections.abc import Sequence

from ddp_bench.schema.run import Recommendation
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trial import Trial

TOLERANCE = 0.02
SPARE = 1.2  # the loader's capacity over the step's need, where the step is the limit
_BASELINE_LEAD = 1.05  # that a setting the user did not list needs, to be recommended


def rule_workers(cores: float, ranks: int) -> int:
    return min(int(cores) // ranks, 4)


def choose(trials: Sequence[Trial]) -> Trial | None:
    """The cheapest within 2% of the best."""
    worked = [one for one in trials if one.status == "ok" and one.samples_per_s]
    listed = max((_rate(one) for one in worked if one.role == "candidate"), default=0.0)
    worked = [t for t in worked if t.role == "candidate" or _rate(t) > _BASELINE_LEAD * listed]
    best = max(map(_rate, worked), default=0.0)
    good = [one for one in worked if _rate(one) >= (1 - TOLERANCE) * best]
    if any(one.bottleneck == "step" for one in good):
        good = [one for one in good if (one.loader_load or 0.0) * SPARE <= 1] or good
    return min(good, key=lambda one: one.settings.cost, default=None)


def recommendation(pick: Trial, trials: Sequence[Trial], rule: int) -> Recommendation:
    def gain(settings: Settings) -> float | None:
        found = (one for one in trials if one.settings == settings and one.status == "ok")
        rate = _rate(next(found, pick.model_copy(update={"samples_per_s": None})))
        return _rate(pick) / rate if rate and pick.samples_per_s else None

    return Recommendation(
        dataset=pick.dataset,
        world_size=pick.world_size,
        batch_size=pick.batch_size,
        step=pick.step,
        settings=pick.settings,
        samples_per_s=pick.samples_per_s,
        gain_over_default=gain(Settings()),
        gain_over_rule=gain(Settings.of(rule)),
        rule_workers=rule,
    )


def _rate(trial: Trial) -> float:
    return trial.samples_per_s or 0.0
