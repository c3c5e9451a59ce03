"""A diagnosis in plain sentences. It is advice: nothing here changes the user's pipeline."""

from ddp_bench.analysis.diagnosis import findings, predictions
from ddp_bench.analysis.diagnosis.cache_advice import Room
from ddp_bench.analysis.diagnosis.causes import Cause, causes_of, is_wrapper_time
from ddp_bench.analysis.diagnosis.predictions import WORTH_SAYING, with_what_ifs
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown, CauseKind, Diagnosis, Finding, WhatIf
from ddp_bench.base.records.trial import Bottleneck, Trial

_CLEAR_GAIN = 1.2  # the gain from which a cause outside the dataset is worth naming
# The causes that arise while a worker makes a batch.
_IN_THE_MAKING: set[CauseKind] = {"cpu", "decoding", "io", "stalls", "gc", "collate"}
# For each bottleneck, the causes that can explain it.
_CAUSES_BY_BOTTLENECK: dict[Bottleneck, set[CauseKind]] = {
    "cpu": _IN_THE_MAKING,
    "io": _IN_THE_MAKING,
    "stalls": _IN_THE_MAKING,
    "handoff": {"handoff", "wrapper", "snapshot"},
    "sampler": {"sampler"},
    "epoch_start": {"start", "stop"},
    "straggler": {"straggler"},
}


def diagnose(
    trial: Trial,
    profile: Profile | None,
    resources: Resources,
    ceiling: float | None,
    breakdown: Breakdown,
    room: Room | None = None,
    spec: LoaderSpec | None = None,
) -> Diagnosis:
    """Says why a trial is as fast as it is, and what would make it faster.

    `ceiling` is the step's samples/s with no loader running, where that was measured. All the
    what-ifs here are predicted: `engine.what_ifs` adds the measured ones.
    """
    at_ceiling = bool(ceiling and ceiling < WORTH_SAYING * (trial.samples_per_s or 0.0))
    limit = "step" if at_ceiling else trial.bottleneck
    context = (
        *findings.loss(trial, ceiling),
        *findings.slowed_step(trial, resources),
        *findings.idle_device(trial, resources),
    )
    diagnosis = Diagnosis(
        dataset=trial.dataset,
        world_size=trial.world_size,
        loader=trial.loader,
        bottleneck=trial.bottleneck,
        ceiling_samples_per_s=ceiling,
        breakdown=breakdown,
    ).with_findings([*findings.limit(trial, limit, profile), *context])
    if not (profile and limit and trial.samples_per_s):
        return diagnosis
    predictor = predictions.Predictor(trial, profile, resources, ceiling)
    cores = predictions.cores_per_gpu(profile.all_cpu_s, resources)
    updates: dict[str, object] = {
        "predicted_cores_per_gpu": cores,
        "predicted_samples_per_s_by_cores": predictor.rates_by_cores,
    }
    if limit == "step":
        return diagnosis.model_copy(update=updates)

    causes = causes_of(trial, profile, resources, breakdown, room, spec)
    found = [(cause, predictor.without(cause)) for cause in causes]
    main = _main_cause(found, limit)
    if limit == "handoff" and is_wrapper_time(trial, profile, breakdown):
        # The time that looked like handoff is spent in a DataLoader subclass's own code.
        waits = any(stage.waits for stage in breakdown.elsewhere if stage.part == "wrapper")
        updates["bottleneck"] = "io" if waits else "cpu"
        limit = None
    said = (
        *([Finding("cause", main.finding)] if main else ()),
        *findings.limit(trial, limit, profile),
        *findings.unexplained(trial, predictor.explained),
        *context,
        *findings.costliest_stages(breakdown),
        *findings.missing_cores(cores if limit == "cpu" else None, resources),
    )
    updates["cause"] = main.kind if main else None
    updates["where"] = main.where if main else None
    what_ifs = [
        what_if
        for cause, what_if in found
        if cause is main or cause.kind in _IN_THE_MAKING or what_if.gain >= _CLEAR_GAIN
    ]
    what_ifs += predictor.what_ifs(breakdown)
    if limit == "io" and spec and spec.fetches_one_by_one and not profile.throttled:
        what_ifs.append(predictor.fetched_in_threads())
    return with_what_ifs(diagnosis.with_findings(said).model_copy(update=updates), what_ifs)


def _main_cause(found: list[tuple[Cause, WhatIf]], limit: Bottleneck) -> Cause | None:
    """Picks the cause to name first: unused workers if that matters, and otherwise the cause of the
    bottleneck whose removal gains most. None if no removal gains enough.
    """
    for cause, what_if in found:
        if cause.kind in ("idle_workers", "affinity") and what_if.gain >= _CLEAR_GAIN:
            return cause
    fitting = [pair for pair in found if pair[0].kind in _CAUSES_BY_BOTTLENECK[limit]]
    best = max(fitting, key=lambda pair: pair[1].gain, default=None)
    return best[0] if best and best[1].gain >= WORTH_SAYING else None
