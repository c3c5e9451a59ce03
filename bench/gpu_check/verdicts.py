"""Holds what the package said of a job against what a plain loop measured."""

import itertools
from dataclasses import dataclass
from statistics import mean

RATE_TOLERANCE = 0.08  # beyond the plain loop's slowest and fastest pass
UTILIZATION_POINTS = 0.06
STEP_TOLERANCE = 0.15
LEAST_SHARE_OF_BEST = 0.94
# Of the ceiling: below the first the step is not the limit, and above the second it is.
STEP_LIMITED = 0.85, 0.98


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None: this machine cannot show it, or drifted too much
    figures: str


def setting_key(settings):
    """Persistence is left out: it makes no difference within a long epoch."""
    return settings["num_workers"], settings.get("prefetch_factor"), bool(settings["pin_memory"])


def judge(measured):
    """The checks of one job, from what `measure.py` printed."""
    plain = {setting_key(entry["settings"]): entry["passes"] for entry in measured["plain"]}
    if run := measured["sweep"]:
        trials = [trial for trial in run["trials"] if trial["role"] == "candidate"]
        worked = [trial for trial in trials if trial["status"] == "ok"]
        lost = [trial["reason"] for trial in trials if trial["status"] not in ("ok", "skipped")]
        figures = "; ".join([f"{len(worked)} worked", *lost])
        yield Check("the sweep's trials", bool(worked) and not lost, figures)
        for trial in worked:
            passes, label = plain[setting_key(trial["settings"])], _label(trial["settings"])
            yield _utilization(f"utilization, {label}", trial, passes)
            yield _diagnosis(f"diagnosis, {label}", trial, passes, measured["ceiling"])
        if worked:
            yield _step_length(worked[0]["batch_size"], run["diagnoses"], measured["ceiling"])
            yield _pick("the sweep's pick", run["recommendations"][0]["settings"], plain)
    tuned = measured["autotune"]
    yield _pick("autotune's pick", tuned["settings"], plain)
    yield _rate("autotune's rate", tuned["rate"], plain[setting_key(tuned["settings"])])
    if retuned := measured.get("adaptive"):
        ours, best = (
            mean(each["rate"] for each in retuned[key]) for key in ("passes", "best_fixed")
        )
        figures = f"{_label(retuned['settings'])} gives {ours / best:.0%} of the best fixed setting"
        yield Check("adaptive's pick", ours / best >= LEAST_SHARE_OF_BEST, figures)
    for change, (ours, stock) in measured.get("speed_ups", {}).items():
        gain = ours["rate"] / stock["rate"]
        yield Check(change, gain >= LEAST_SHARE_OF_BEST, f"{gain:.2f}× the best stock loader")


def judge_turns(turns):
    """The sweep's rates, each against the plain loop's before and after it, from `turns.py`."""
    for place, first in enumerate(turns["plain"][0]):
        name = f"rate, {first['workers']} workers"
        plain = [turn[place]["rate"] for turn in turns["plain"]]
        by_turn = ({each["workers"]: each["rate"] for each in turn} for turn in turns["sweep"])
        if not all(said := [rates.get(first["workers"]) for rates in by_turn]):
            yield Check(name, False, "not measured")
            continue
        around = list(itertools.pairwise(plain))
        error = mean(rate / mean(pair) for rate, pair in zip(said, around, strict=True)) - 1
        drift = max(max(pair) / min(pair) for pair in around) - 1
        passed = abs(error) <= RATE_TOLERANCE or (None if abs(error) <= drift else False)
        yield Check(name, passed, f"{error:+.0%} off the plain loop, which drifted by {drift:.0%}")


def judge_watching(own, trial):
    """The checks of `ddp-bench run`, from the script's own account and the stored trial."""
    yield _rate("run's rate", trial["samples_per_s"], [own])
    said, nvml = trial["nvml_utilization"], own["nvml"]
    passed = None if nvml is None else said is not None and abs(said - nvml) <= UTILIZATION_POINTS
    figures = f"{_shown(said, '.0%')}; the script read {_shown(nvml, '.0%')}"
    yield Check("run's utilization", passed, figures)


def _rate(name, said, passes):
    rates = [each["rate"] for each in passes]
    low, high = min(rates) * (1 - RATE_TOLERANCE), max(rates) * (1 + RATE_TOLERANCE)
    figures = f"{_shown(said, ',.0f')} samples/s; a plain loop {min(rates):,.0f}–{max(rates):,.0f}"
    return Check(name, said is not None and low <= said <= high, figures)


def _utilization(name, trial, passes):
    """The device's time for a sample is fixed, so NVML's figure is scaled to the trial's rate."""
    said, rate = trial["gpu_utilization"], trial["samples_per_s"]
    scaled = [each["nvml"] * rate / each["rate"] for each in passes if each["nvml"] is not None]
    if not scaled:
        return Check(name, None, f"{_shown(said, '.0%')}; NVML has no figure here")
    nvml = min(1.0, mean(scaled))
    passed = said is not None and abs(said - nvml) <= UTILIZATION_POINTS
    return Check(name, passed, f"{_shown(said, '.0%')}; NVML at that rate {nvml:.0%}")


def _diagnosis(name, trial, passes, ceilings):
    rates, said = [each["rate"] for each in passes], trial["bottleneck"]
    if said == "step":
        passed = max(rates) >= STEP_LIMITED[0] * min(ceilings)
    else:
        passed = said is not None and min(rates) < STEP_LIMITED[1] * max(ceilings)
    share = mean(rates) / mean(ceilings)
    return Check(name, passed, f"{said}; a plain loop reaches {share:.0%} of its ceiling")


def _step_length(size, diagnoses, ceilings):
    ours = next((diagnosis["ceiling_samples_per_s"] for diagnosis in diagnoses), None)
    ours_ms = ours and 1e3 * size / ours
    fastest_ms, slowest_ms = (1e3 * size / rate for rate in (max(ceilings), min(ceilings)))
    low, high = fastest_ms * (1 - STEP_TOLERANCE), slowest_ms * (1 + STEP_TOLERANCE)
    figures = f"{_shown(ours_ms, '.1f')} ms; a plain step {fastest_ms:.1f}–{slowest_ms:.1f}"
    return Check("our step's length", bool(ours_ms) and low <= ours_ms <= high, figures)


def _pick(name, settings, plain):
    rates = {key: mean(each["rate"] for each in passes) for key, passes in plain.items()}
    share = rates.get(setting_key(settings), 0.0) / max(rates.values())
    ours, best = plain.get(setting_key(settings), ()), plain[max(rates, key=rates.get)]
    by_turn = [own["rate"] / other["rate"] for own, other in zip(ours, best, strict=False)]
    figures = f"{_label(settings)} gives {share:.0%} of the best in a plain loop"
    figures += f" ({', '.join(f'{each:.0%}' for each in by_turn)} by turn)"
    drifted = max(by_turn, default=0.0) >= LEAST_SHARE_OF_BEST  # as good, in one turn
    return Check(name, share >= LEAST_SHARE_OF_BEST or (None if drifted else False), figures)


def _label(settings):
    workers, prefetch, pinned = setting_key(settings)
    return f"{workers} workers, prefetch {prefetch}, {'pinned' if pinned else 'unpinned'}"


def _shown(figure, style):
    return "not measured" if figure is None else format(figure, style)
