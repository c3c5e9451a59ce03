"""The findings of a diagnosis that are not about one cause: what a batch costs, how much is lost,
and how the step fares. Each function yields nothing where it has nothing to say."""

import math
from collections.abc import Iterator

from ddp_bench.base import units
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown, Finding
from ddp_bench.base.records.trial import Bottleneck, Trial

CORE_WAIT_WORTH_SAYING = 0.05  # the share of the step's time in which it waits for a CPU core
_SLOW_SAMPLE = 5  # a sample is named if it takes so many times the median
_LEAST_SLOW_SAMPLE_S = 0.002  # a shorter delay could be the scheduler's
_SLOWED_STEP = 1.1  # the step's length beside the loader, over its length alone
_IDLE_DEVICE = 0.85  # a GPU that is busy for less than this share of a step is called idle
_BUSY_HOST = 0.7  # a host that works for this share of a step is what the GPU waits for
_OTHER_CORES = 1.0  # other programs are suspects once they use so many cores
_EXPLAINED = 0.7  # the measured costs should account for this share of the time
_LEAST_STAGE_SHARE = 0.03  # smaller stages are within the sampling error


def limit(trial: Trial, kind: Bottleneck | None, profile: Profile | None) -> Iterator[Finding]:
    """Says what a batch costs, where that cost is the bottleneck."""
    time = units.duration
    if kind == "step":
        text = "The loader keeps up: the step is the limit."
    elif profile and kind == "cpu":
        text = f"Making a batch takes {time(profile.mean_cpu_s + profile.side_cpu_s)} of CPU time."
    elif profile and kind == "io":
        text = f"Making a batch takes {time(profile.typical_wait_s)} of waiting, as for storage."
    elif profile and kind == "stalls":
        longest_s = float(max(profile.cpu_s.max(), profile.wait_s.max()))
        text = (
            f"A few batches are far slower than the rest: the slowest took {time(longest_s)}, and "
            f"a usual one takes {time(profile.without_stalls().making_s)}."
        )
    elif profile and kind == "handoff" and not trial.settings.num_workers:
        text = f"The DataLoader adds {time(profile.receive_s)} to each batch: use larger batches."
    else:
        return
    yield Finding("limit", text)


def unexplained(trial: Trial, explained: float | None) -> Iterator[Finding]:
    """Admits it where much of the time has no known cause. `explained` is the share of the time
    that the step and the measured costs account for."""
    if explained is not None and explained < _EXPLAINED and trial.bottleneck != "step":
        share = units.share(1 - explained)
        yield Finding("unexplained", f"{share} of the time is unexplained by the costs measured.")


def loss(trial: Trial, ceiling: float | None) -> Iterator[Finding]:
    """Compares the rate with the ceiling, which is the step's rate with no loader running. The
    loss counts whether it shows as waiting or as a slower step."""
    if not (ceiling and trial.samples_per_s):
        return
    emulated = "emulated " if trial.step.startswith("emulated") else ""
    alone = f"With no loader running, the {emulated}step does {units.rate(ceiling)} samples/s"
    share = trial.samples_per_s / ceiling
    if share > 0.98:
        yield Finding("loss", f"{alone}, so no loader would give more than this one.")
    else:
        yield Finding(
            "loss",
            f"{alone}. This loader gives {units.share(share)} of that, so a perfect one would "
            f"give {units.ratio(1 / share)} its rate.",
        )


def slowed_step(trial: Trial, resources: Resources) -> Iterator[Finding]:
    """Says so where the step takes longer beside the workers than it does alone."""
    alone_s = resources.step_s
    loaded_s = trial.step_s
    if trial.settings.num_workers and alone_s and loaded_s and loaded_s > _SLOWED_STEP * alone_s:
        who = "The workers and the pin thread" if trial.settings.pin_memory else "The workers"
        if any((seen.other_cores or 0.0) > _OTHER_CORES for seen in trial.observations):
            who += ", or other programs on the machine,"
        yield Finding(
            "slowed_step",
            f"{who} slow the step: it takes {units.duration(loaded_s)} beside them and "
            f"{units.duration(alone_s)} alone, {units.ratio(loaded_s / alone_s)} as long. That "
            "loss does not show as waiting for data.",
        )


def idle_device(trial: Trial, resources: Resources) -> Iterator[Finding]:
    """Says so where the GPU idles even with no loader running, which no loader can fix."""
    device_s = resources.device_s
    step_s = resources.step_s
    if device_s is None or trial.step.startswith("emulated") or device_s >= _IDLE_DEVICE * step_s:
        return
    text = (
        f"Even with no loader running, the GPU works for only {units.share(device_s / step_s)} of "
        f"a step ({units.duration(device_s)} of {units.duration(step_s)})"
    )
    if trial.world_size > 1 and resources.step_cpu_s < _BUSY_HOST * step_s:
        text += (
            ", and the host is not busy either, so it probably waits for other ranks. "
            "A larger batch or gradient accumulation fixes that; the loader cannot."
        )
    else:
        text += (
            ", because the host cannot launch its work fast enough. A larger batch or "
            "torch.compile fixes that; the loader cannot."
        )
    yield Finding("idle_device", text)


def costliest_stages(breakdown: Breakdown) -> Iterator[Finding]:
    """Lists the stages that take most of a batch's time, and any samples that stand out."""
    stages = [stage for stage in breakdown.stages[:4] if stage.share >= _LEAST_STAGE_SHARE]
    if stages:
        parts = ", ".join(f"{units.share(stage.share)} {stage.label}" for stage in stages)
        text = f"A batch's time goes to: {parts}."
        if breakdown.approximate:
            text += " These shares are rough, since CPU time could not be sampled safely here."
        yield Finding("stages", text)
    if not (usual_s := breakdown.median_sample_s):
        return
    least_s = max(_SLOW_SAMPLE * usual_s, _LEAST_SLOW_SAMPLE_S)
    slowest = [slow for slow in breakdown.slowest if slow.seconds > least_s][:3]
    if slowest:
        names = ", ".join(f"{slow.sample} ({units.duration(slow.seconds)})" for slow in slowest)
        yield Finding(
            "slow_samples",
            f"The slowest samples were {names}; the median took {units.duration(usual_s)}.",
        )


def missing_cores(needed: float | None, resources: Resources) -> Iterator[Finding]:
    """Says so where a rank has fewer cores than the `needed` ones that would keep its step fed."""
    if needed and needed > resources.cores:
        yield Finding(
            "missing_cores",
            f"Predicted: this step needs about {units.count(math.ceil(needed), 'core')} per GPU, "
            f"one of them for the training itself; you have {resources.cores:.3g}.",
        )
