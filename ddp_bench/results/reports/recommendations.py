"""A recommendation and a diagnosis in words that every format shares. Nothing here is escaped."""

from dataclasses import dataclass
from typing import Any

from ddp_bench.base import units
from ddp_bench.base.records.history import LoaderHistory
from ddp_bench.base.records.run import Recommendation, Run, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports.cases import is_emulated

_SMALL_WAIT = 0.05  # a job that waits for less than this share of its time needs no workers


@dataclass(frozen=True)
class Advice:
    """How to apply a recommendation, and what it gains."""

    arguments: str  # to add to the user's own DataLoader call; empty if nothing changes
    change: str  # the same, with the job's own worker count where that changes
    flags: str  # how to do it from the command line, in sentences; or empty
    gains: tuple[str, ...]  # phrases, the rate first


def advice(run: Run, pick: Recommendation) -> Advice:
    """Puts a recommendation into words."""
    key = pick.dataset, pick.world_size, pick.loader
    trials = [t for t in run.trials if (t.dataset, t.world_size, t.loader) == key]
    trial = next((trial for trial in trials if trial.settings == pick.settings), None)
    history = next((history for history in run.loaders if history.loader == pick.loader), None)
    changed = _arguments(pick.settings, history.initial_settings if history else None)
    now = {"num_workers": f" (now {history.initial_settings.num_workers})"} if history else {}
    return Advice(
        arguments=", ".join(f"{name}={value}" for name, value in changed.items()),
        change=", ".join(f"{name}={value}{now.get(name, '')}" for name, value in changed.items()),
        flags=_flags(history, changed) if history else "",
        gains=_gains(pick, trial, trials),
    )


def what_if(change: WhatIf, emulated: bool) -> str:
    """A what-if as two sentences: the change, and what it gives."""
    basis = "measured" if change.measured else "predicted"
    if emulated:
        basis += ", emulated"
    bound = "up to " if change.upper_bound else ""
    figures = f"{bound}{units.ratio(change.gain)} the rate"
    if change.cores_freed and change.cores_freed >= 0.05:
        figures += f", or {units.significant(change.cores_freed, 2)} cores freed on each rank"
    return f"{change.change} That gives {figures} ({basis})."


def _flags(history: LoaderHistory, changed: dict[str, Any]) -> str:
    """How to make the change without editing the script, where that can be done."""
    if history.framework == "Trainer":
        given = {name: value for name, value in changed.items() if value is not None}
        return "For Trainer: " + " ".join(f"--dataloader_{k} {v}" for k, v in given.items())
    now = history.initial_settings.num_workers
    wanted = changed.get("num_workers", 0)
    if now < 2 and wanted > now:
        loader = history.label or history.loader
        return f"To try it with no edit: run --min-workers {wanted} --loader {loader}"
    return ""


def _arguments(settings: Settings, start: Settings | None) -> dict[str, Any]:
    """The arguments that differ from the job's own `start`, or without that, those that matter."""
    names = ["num_workers", "prefetch_factor", "persistent_workers", "pin_memory"]
    if start is not None:
        assumed = Settings.of(settings.num_workers, start.prefetch_factor)  # by the DataLoader
        start = start.model_copy(update={"prefetch_factor": assumed.prefetch_factor})
        return {name: settings[name] for name in names if settings[name] != start[name]}
    shown = ["num_workers"]
    if settings.num_workers:
        shown += ["prefetch_factor", "persistent_workers"]
    if settings.pin_memory:
        shown.append("pin_memory")
    return {name: settings[name] for name in shown}


def _gains(pick: Recommendation, trial: Trial | None, trials: list[Trial]) -> tuple[str, ...]:
    """Phrases for the pick's rate, and for its gain over each thing that it was compared with."""
    emulated = is_emulated(pick.step)
    parts = []
    if pick.samples_per_s is not None:
        parts.append(_rate_phrase(pick, trial))
    if pick.gain_over_start is not None:
        note = " (their rate is predicted)" if pick.start_predicted else ""
        gain = units.ratio(pick.gain_over_start) if pick.gain_over_start > 1.02 else "as fast as"
        parts.append(f"{gain} the job's first settings{note}")
    elif pick.settings == Settings() and pick.samples_per_s is not None:
        parts.append(_about_defaults(trial))
    elif pick.gain_over_default is not None:
        bound = "up to " if emulated and pick.settings.num_workers else ""
        mixed = not emulated and any(is_emulated(other.step) for other in trials)
        note = " (timed with an emulated step)" if mixed else ""
        parts.append(f"{bound}{units.ratio(pick.gain_over_default)} PyTorch's defaults{note}")
    if pick.gain_over_rule is not None:
        bound = "up to " if emulated and pick.rule_workers == 0 < pick.settings.num_workers else ""
        gain = bound + units.ratio(pick.gain_over_rule)
        same = 0.98 < pick.gain_over_rule < 1.02
        parts.append(f"{'as fast as' if same else gain} the rule min(cores // gpus, 4)")
    return tuple(parts) or ("not measured",)


def _rate_phrase(pick: Recommendation, trial: Trial | None) -> str:
    """For example "1,240 samples/s (emulated, 95% CI 1,200 to 1,280)"."""
    interval = pick.interval or (trial.interval if trial else None)
    marks = []
    if is_emulated(pick.step):
        marks.append("emulated")
    if pick.predicted:
        marks.append("predicted")
    if span := units.span(pick.samples_per_s, interval):
        marks.append(f"95% CI {span}")
    rate = f"{units.rate(pick.samples_per_s, interval)} samples/s"
    return f"{rate} ({', '.join(marks)})" if marks else rate


def _about_defaults(trial: Trial | None) -> str:
    """What to say where PyTorch's defaults were picked."""
    wait = trial.data_wait if trial and trial.step != "none" else None
    if trial and wait is not None and wait < _SMALL_WAIT and trial.bottleneck in (None, "step"):
        return "PyTorch's defaults are enough"
    waiting = f", though the step waits for data {units.share(wait)} of the time" if wait else ""
    return f"no other setting that was tried is faster{waiting}"
