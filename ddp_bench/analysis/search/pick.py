"""Chooses the setting to recommend. Every command uses `cheapest` and its one tolerance."""

import math
from collections.abc import Mapping, Sequence

from ddp_bench.base.records.run import Recommendation
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial

TOLERANCE = 0.02  # a rate this far below the best counts as just as good
SPARE = 1.2  # the loader's capacity over the step's need, where the step is the limit
_BASELINE_LEAD = 1.05  # a setting that the user did not list must be so much faster to be picked
_NOISY = 1.5  # an interval's upper end over the rate, from which the rate says little
_UNREPEATED = 1.2  # the same ratio, assumed for a rate that has no interval


def rule_workers(cores: float, ranks: int) -> int:
    """The usual rule of thumb, which we compare with."""
    return min(int(cores) // ranks, 4)


def near_best(rates: Mapping[Settings, float]) -> list[Settings]:
    """The settings that are as good as the best. Persistent workers miss later changes to the
    dataset, so they are left out where the same setting does as well without them."""
    worthwhile = {
        settings: rate
        for settings, rate in rates.items()
        if not settings.persistent_workers
        or rates.get(_restarting(settings), 0.0) < (1 - TOLERANCE) * rate
    }
    if not worthwhile:
        return []
    least = min((1 - TOLERANCE) * max(rates.values()), max(worthwhile.values()))
    return [settings for settings, rate in worthwhile.items() if rate >= least]


def cheapest(rates: Mapping[Settings, float]) -> Settings | None:
    """Of the settings that are as good as the best: the fewest workers, then the least memory."""
    return min(near_best(rates), key=lambda settings: settings.cost, default=None)


def choose(trials: Sequence[Trial]) -> Trial | None:
    """Picks the trial to recommend among those of one dataset and number of ranks."""
    worked = {t.settings: t for t in trials if t.status == "ok" and t.samples_per_s}
    rates = {settings: _credible_rate(trial) for settings, trial in worked.items()}
    listed = max((rates[s] for s, trial in worked.items() if trial.role == "candidate"), default=0)
    rates = {
        settings: rates[settings]
        for settings, trial in worked.items()
        if trial.role == "candidate" or rates[settings] > _BASELINE_LEAD * listed
    }
    for settings in [settings for settings in rates if settings.persistent_workers]:
        if (twin := _restarting(settings)) in rates and _starts_quickly(worked[twin]):
            del rates[settings]  # whatever it gained over its twin was noise
    good = [worked[settings] for settings in near_best(rates)]
    # Where the step is the limit, prefer a loader that has time to spare.
    if any(trial.bottleneck == "step" for trial in good):
        good = [trial for trial in good if (trial.loader_load or 0.0) * SPARE <= 1] or good
    return min(good, key=lambda trial: trial.settings.cost, default=None)


def recommendation(pick: Trial, trials: Sequence[Trial], rule: int) -> Recommendation:
    """Makes the recommendation for a pick, with its gains over PyTorch's default and the `rule`."""
    worked = {t.settings: t for t in trials if t.status == "ok" and t.samples_per_s}
    return Recommendation(
        dataset=pick.dataset,
        world_size=pick.world_size,
        batch_size=pick.batch_size,
        step=pick.step,
        settings=pick.settings,
        samples_per_s=pick.samples_per_s,
        interval=pick.interval,
        gain_over_default=_gain(pick, worked.get(Settings())),
        gain_over_rule=_gain(pick, worked.get(Settings.of(rule))),
        rule_workers=rule,
    )


def _gain(pick: Trial, other: Trial | None) -> float | None:
    """The ratio of their rates. None where noise could account for it."""
    if not (other and other.samples_per_s and pick.samples_per_s):
        return None
    ratio = pick.samples_per_s / other.samples_per_s
    noise = math.hypot(*(math.log(_spread(trial) or _UNREPEATED) for trial in (pick, other)))
    known = noise < math.log(_NOISY) and abs(math.log(ratio)) > noise
    return ratio if known or pick.settings == other.settings else None


def _spread(trial: Trial) -> float | None:
    """The upper end of the trial's interval over its rate, or None without an interval."""
    return (
        trial.interval[1] / trial.samples_per_s if trial.interval and trial.samples_per_s else None
    )


def _credible_rate(trial: Trial) -> float:
    """A very noisy trial counts at the low end of its interval, so that luck cannot win."""
    spread = _spread(trial) or 1.0
    return (trial.samples_per_s or 0.0) / (spread if spread > _NOISY else 1.0)


def _restarting(settings: Settings) -> Settings:
    """The same settings without persistent workers."""
    return settings.model_copy(update={"persistent_workers": False})


def _starts_quickly(trial: Trial) -> bool:
    """Whether starting, and stopping likewise, is too small a part of an epoch to matter."""
    epochs_s = sum(observation.epoch_s for observation in trial.observations)
    return 2 * sum(observation.start_s for observation in trial.observations) < TOLERANCE * epochs_s
