"""The sentences of a diagnosis. Each function yields none where it has nothing to say."""

import math
from collections.abc import Iterator

from ddp_bench.base import units
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown
from ddp_bench.base.records.trial import Bottleneck, Trial

CORE_WAIT_WORTH_SAYING = 0.05  # of the step's time
_SLOW_SAMPLE = 5  # times the median
_SLOWED_STEP = 1.1  # times its length with no loader running
_IDLE_DEVICE = 0.85  # busy for less than this share of a replayed step
_OTHER_CORES = 1.0  # used by other programs
_EXPLAINED = 0.7
_BUSY_HOST = 0.7  # of a step


def limit(trial: Trial, kind: Bottleneck | None, profile: Profile | None) -> Iterator[str]:
    """What a batch costs, where that is the limit. Each `Cause` has a sentence of its own."""
    time = units.duration
    if kind == "step":
        yield "The loader keeps up: the step is the limit."
    elif profile and kind == "cpu":
        yield f"Making a batch takes {time(profile.mean_cpu_s)} of CPU time."
    elif profile and kind == "io":
        yield f"Making a batch takes {time(profile.typical_wait_s)} of waiting, as for storage."
    elif profile and kind == "stalls":
        longest_s = float(max(profile.cpu_s.max(), profile.wait_s.max()))
        yield (
            f"A few batches are far slower than the rest: the slowest took {time(longest_s)}, and "
            f"a usual one takes {time(profile.without_stalls().making_s)}."
        )
    elif profile and kind == "handoff" and not trial.settings.num_workers:
        yield f"The DataLoader adds {time(profile.receive_s)} to each batch: use larger ones."


def unexplained(trial: Trial, explained: float | None) -> Iterator[str]:
    """`explained` is the share of the time that the step and the measured costs account for."""
    if explained is not None and explained < _EXPLAINED and trial.bottleneck != "step":
        yield f"{units.share(1 - explained)} of the time is unexplained by the costs measured."


def loss(trial: Trial, ceiling: float | None) -> Iterator[str]:
    """All that is lost against the ceiling, whether it shows as waiting or as a slower step."""
    if not (ceiling and trial.samples_per_s):
        return
    emulated = "emulated " if trial.step.startswith("emulated") else ""
    alone = f"With no loader running, the {emulated}step does {units.rate(ceiling)} samples/s"
    share = trial.samples_per_s / ceiling
    if share > 0.98:
        yield f"{alone}, so no loader would give more than this one."
    else:
        yield (
            f"{alone}. This loader gives {units.share(share)} of that, so a perfect one would "
            f"give {units.ratio(1 / share)} its rate."
        )


def slowed_step(trial: Trial, resources: Resources) -> Iterator[str]:
    alone_s, loaded_s = resources.step_s, trial.step_s
    if trial.settings.num_workers and alone_s and loaded_s and loaded_s > _SLOWED_STEP * alone_s:
        who = "The workers and the pin thread" if trial.settings.pin_memory else "The workers"
        if any((seen.other_cores or 0.0) > _OTHER_CORES for seen in trial.observations):
            who += ", or other programs on the machine,"
        yield (
            f"{who} slow the step: it takes {units.duration(loaded_s)} beside them and "
            f"{units.duration(alone_s)} alone, {units.ratio(loaded_s / alone_s)} as long. That "
            "loss does not show as waiting for data."
        )


def idle_device(trial: Trial, resources: Resources) -> Iterator[str]:
    device_s, step_s = resources.device_s, resources.step_s
    if device_s is None or trial.step.startswith("emulated") or device_s >= _IDLE_DEVICE * step_s:
        return
    idle = (
        f"Even with no loader running, the GPU works for only {units.share(device_s / step_s)} of "
        f"a step ({units.duration(device_s)} of {units.duration(step_s)})"
    )
    if trial.world_size > 1 and resources.step_cpu_s < _BUSY_HOST * step_s:
        yield (
            f"{idle}, and the host is not busy either, so it probably waits for other ranks. "
            "A larger batch or gradient accumulation mends that; the loader cannot."
        )
    else:
        yield (
            f"{idle}, because the host cannot launch its work fast enough. A larger batch or "
            "torch.compile mends that; the loader cannot."
        )


def costliest_stages(breakdown: Breakdown) -> Iterator[str]:
    if stages := [stage for stage in breakdown.stages[:4] if stage.share >= 0.03]:
        parts = ", ".join(f"{units.share(stage.share)} {stage.label}" for stage in stages)
        rough = " These shares are rough, since CPU time could not be sampled safely here."
        yield f"A batch's time goes to: {parts}." + rough * breakdown.approximate
    usual_s = breakdown.median_sample_s
    least_s = max(_SLOW_SAMPLE * (usual_s or 0.0), 0.002)  # less could be the scheduler
    if usual_s and (slowest := [slow for slow in breakdown.slowest if slow.seconds > least_s][:3]):
        names = ", ".join(f"{slow.sample} ({units.duration(slow.seconds)})" for slow in slowest)
        yield f"The slowest samples were {names}; the median took {units.duration(usual_s)}."


def missing_cores(needed: float | None, resources: Resources) -> Iterator[str]:
    if needed and needed > resources.cores:
        yield (
            f"Predicted: this step needs about {units.count(math.ceil(needed), 'core')} per GPU, "
            f"one of them for the training itself; you have {resources.cores:.3g}."
        )
