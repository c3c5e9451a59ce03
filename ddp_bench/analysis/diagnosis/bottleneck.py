"""What holds a setting back: of the measured costs, the one whose removal would gain most."""

from dataclasses import replace

import numpy as np

from ddp_bench.analysis.simulation.simulate import batch_seconds
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Bottleneck, Trial

_NEAR_CEILING = 0.92  # from this share of the step's own rate, the step is the limit
_LITTLE_WAIT = 0.9  # or from this share of time spent in the step, if it is not slowed
_SLOWED = 1.05  # a step that takes so many times its length alone is slowed by the loader


def gains(profile: Profile, resources: Resources, settings: Settings) -> dict[Bottleneck, float]:
    """Predicts the speed-up from removing each cost in turn, and returns the largest first."""
    no_stalls = profile.without_stalls()
    no_lag = np.zeros_like(profile.slower_cpu_s)
    # Waiting for a busy worker to hand a batch over ends if either its CPU work or the handoff
    # goes.
    prompt = replace(profile, receive_busy_s=0.0)
    without: dict[Bottleneck, tuple[Profile, Resources]] = {
        "cpu": (replace(prompt, cpu_s=profile.cpu_s - no_stalls.cpu_s, side_cpu_s=0.0), resources),
        "io": (replace(profile.without_storage(), slower_wait_s=profile.slower_wait_s), resources),
        "stalls": (no_stalls, resources),
        "handoff": (
            replace(prompt, send_s=0.0, receive_s=0.0, receive_cpu_s=0.0, pin_s=0.0),
            resources,
        ),
        "sampler": (replace(profile, draw_s=0.0, sampler_s=0.0), resources),
        "epoch_start": (profile, replace(resources, epoch_batches=None)),
        "straggler": (replace(profile, slower_cpu_s=no_lag, slower_wait_s=no_lag), resources),
    }
    now = batch_seconds(profile, resources, [settings])[0]
    found = {}
    for kind, (changed_profile, changed_resources) in without.items():
        changed_s = batch_seconds(changed_profile, changed_resources, [settings])[0]
        found[kind] = float(now / max(1e-9, changed_s))
    # Two costs can each be enough to starve the step, or both be cured by the same margin. Then
    # the more particular one is the better advice.
    for kind in ("cpu", "io", "epoch_start"):
        found[kind] *= 0.999
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def with_bottleneck(trial: Trial, profile: Profile | None, resources: Resources) -> Trial:
    """Adds the share of the ceiling, and what holds the trial back.

    Time inside the step is no proof that the step is the limit, since workers can slow it down.
    """
    steps = sum(seen.batches * seen.epoch_samples / seen.samples for seen in trial.observations)
    share = min(1.0, resources.step_s * steps / sum(seen.epoch_s for seen in trial.observations))
    found: dict[str, object] = {"ceiling_share": share or None}
    # A watched job has no measured ceiling, only its step and the step's wait for a core.
    step_s = (trial.step_s or 0.0) if trial.loader else 0.0
    unslowed = 0 < step_s <= _SLOWED * resources.step_s
    rarely_waits = unslowed and share * step_s / resources.step_s >= _LITTLE_WAIT
    if share >= _NEAR_CEILING or rarely_waits:
        found["bottleneck"] = "step"
    elif profile:
        found["bottleneck"] = kind = next(iter(gains(profile, resources, trial.settings)))
        slowest = int(np.argmax(profile.slower_cpu_s + profile.slower_wait_s))
        found["straggler_rank"] = slowest if kind == "straggler" else None
    return trial.model_copy(update=found)
