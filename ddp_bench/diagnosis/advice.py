"""A diagnosis in plain sentences. It is advice: nothing here changes the user's pipeline."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ddp_bench import units
from ddp_bench.diagnosis.bottleneck import gains
from ddp_bench.model.simulate import predict
from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.run import Breakdown, Diagnosis
from ddp_bench.schema.trial import Bottleneck, Trial
from ddp_bench.search.space import Space

_WORTH_SAYING = 1.1  # a predicted gain
_MOST_WORKERS = 256
_SLOW_SAMPLE = 5  # times the median


def diagnose(
    trial: Trial,
    profile: Profile | None,
    resources: Resources,
    ceiling: float | None,
    breakdown: Breakdown,
) -> Diagnosis:
    findings = [*_ceiling(trial, ceiling)]
    remedies: list[str] = []
    cores, by_cores = None, {}
    if profile and trial.bottleneck:
        findings.insert(0, _cause(trial, trial.bottleneck, profile))
        by_cores = _by_cores(trial, profile, resources)
        if resources.step_s:
            cores = profile.all_cpu_s / resources.step_s + 1  # one launches the step's kernels
    if profile and trial.bottleneck not in (None, "step"):
        found = gains(profile, resources, trial.settings).items()
        kinds = [k for k, gain in found if k == trial.bottleneck or gain > _WORTH_SAYING][:2]
        remedies = [text for kind in kinds for text in _remedies(kind, trial, breakdown)][:4]
        findings += _where(breakdown)
    if cores and trial.bottleneck == "cpu":
        findings.append(
            f"Predicted: this step needs about {units.count(math.ceil(cores), 'core')} per GPU, "
            f"one of them for the training itself; you have {resources.cores:.3g}."
        )
    return Diagnosis(
        dataset=trial.dataset,
        world_size=trial.world_size,
        bottleneck=trial.bottleneck,
        ceiling_samples_per_s=ceiling,
        breakdown=breakdown,
        predicted_cores_per_gpu=cores,
        predicted_samples_per_s_by_cores=by_cores,
        findings=tuple(findings),
        remedies=tuple(remedies),
    )


def _cause(trial: Trial, kind: Bottleneck, profile: Profile) -> str:
    time = units.duration
    longest_s = float(max(profile.cpu_s.max(), profile.wait_s.max()))
    receive_s = profile.receive_s + profile.receive_busy_s * (trial.loader_load or 0.0)
    behind_s = float((profile.slower_cpu_s + profile.slower_wait_s).max())
    return {
        "step": "The loader keeps up: the step is the limit.",
        "cpu": f"The CPU is the limit: a batch takes {time(profile.mean_cpu_s)} of it.",
        "io": f"Storage is the limit: a batch waits {time(profile.typical_wait_s)} for its data.",
        "stalls": (
            f"Rare slow samples are the limit: the slowest batch took {time(longest_s)}, and a "
            f"usual one takes {time(profile.without_stalls().making_s)}."
        ),
        "handoff": (
            f"Passing batches to the training process is the limit: each takes "
            f"{time(profile.send_s)} to send and {time(receive_s)} to receive."
        ),
        "epoch_start": (
            f"Starting each epoch is the limit: its first batch takes {time(trial.epoch_start_s)}."
        ),
        "straggler": (
            f"Rank {trial.straggler_rank} is the limit: its batches take {time(behind_s)} longer "
            "than the quickest rank's, and all wait for it."
        ),
    }[kind]


def _ceiling(trial: Trial, ceiling: float | None) -> Iterator[str]:
    if ceiling and trial.samples_per_s:
        emulated = "emulated " if trial.step.startswith("emulated") else ""
        gain = ceiling / trial.samples_per_s
        most = f"at most {units.ratio(gain)} this rate" if gain > 1.02 else "no more than this one"
        yield (
            f"Fed one batch again and again, the {emulated}step does {units.rate(ceiling)} "
            f"samples/s, so any loader gives {most}."
        )


def _where(breakdown: Breakdown) -> Iterator[str]:
    if stages := [stage for stage in breakdown.stages[:4] if stage.share >= 0.03]:
        parts = ", ".join(f"{stage.name} {units.share(stage.share)}" for stage in stages)
        yield f"A sample's time goes to: {parts}."
    usual = breakdown.median_sample_s
    least_s = max(_SLOW_SAMPLE * (usual or 0.0), 0.002)  # less could be the scheduler
    if usual and (slow := [s for s in breakdown.slowest if s.seconds > least_s][:3]):
        names = ", ".join(f"{one.sample} ({units.duration(one.seconds)})" for one in slow)
        yield f"The slowest samples were {names}; the median took {units.duration(usual)}."


def _remedies(kind: Bottleneck, trial: Trial, breakdown: Breakdown) -> Iterator[str]:
    settings = trial.settings
    if kind == "cpu":
        costliest = breakdown.stages[0].name if breakdown.stages else "the work on each sample"
        if "decod" in costliest.lower():
            yield "Store the images nearer the size that you train at, or decode them on the GPU."
        else:
            yield f"Make {costliest} cheaper: do it once ahead of time, or on the GPU."
        yield "Give the job more cores for each GPU."
    elif kind == "io":
        yield "Copy the data to a local disk, or pack small files into shards read in order."
        yield "Read a batch's samples at the same time, in the dataset's __getitems__."
    elif kind == "stalls":
        yield "Mend or drop the slowest samples, or give slow reads a timeout and a retry."
        yield "Raise prefetch_factor, if memory allows, so that the queue outlasts a stall."
    elif kind == "handoff":
        yield "Send less: keep images as uint8, and convert and normalize them on the GPU."
        yield "Collate into a few large tensors, not many small ones or Python objects."
    elif kind == "epoch_start":
        if settings.num_workers and not settings.persistent_workers:
            yield "Use persistent_workers=True, where the dataset allows it."
        yield "Make epochs longer: have the sampler go over the data several times in each."
    elif kind == "straggler":
        yield f"Check rank {trial.straggler_rank}'s storage, its cores and its share of the data."
        yield "If samples differ in cost, deal them out evenly: see ddp_bench.samplers."


def _by_cores(trial: Trial, profile: Profile, resources: Resources) -> dict[int, float]:
    """The best rate with each number of cores, scaled by how the prediction met this trial."""
    scale = (trial.samples_per_s or 0.0) / predict(profile, resources, [trial.settings])[0]
    here = max(1, round(resources.cores * resources.sharing))
    a_core, rates = max(1.0, profile.making_s / max(profile.all_cpu_s, 1e-6)), {}  # workers
    for cores in (here * factor for factor in (1, 2, 4, 8)):
        there = replace(resources, cores=cores / resources.sharing)
        counts = {
            min(_MOST_WORKERS, math.ceil(there.cores * a_core * more)) for more in (1, 1.5, 2)
        }
        tried = [trial.settings, *Space(there.cores).at(sorted(counts), depths=[4])]
        rates[cores] = float(scale * np.max(predict(profile, there, tried)))
    return rates
