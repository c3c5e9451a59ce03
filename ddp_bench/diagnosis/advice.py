"""A diagnosis in plain sentences. It is advice: nothing here changes the user's pipeline."""

from collections.abc import Iterator

from ddp_bench.diagnosis import findings, predictions
from ddp_bench.diagnosis.bottleneck import gains
from ddp_bench.diagnosis.function_names import DECODING
from ddp_bench.diagnosis.predictions import WORTH_SAYING
from ddp_bench.diagnosis.stopwatch import OTHER
from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.run import Breakdown, Diagnosis
from ddp_bench.schema.trial import Bottleneck, Trial

_SECOND_CAUSE = 1.1  # the predicted gain from which a cost other than the bottleneck gets advice


def diagnose(
    trial: Trial,
    profile: Profile | None,
    resources: Resources,
    ceiling: float | None,
    breakdown: Breakdown,
) -> Diagnosis:
    """`ceiling` is the step's samples/s with no loader running, where that was measured. All the
    what-ifs here are predicted: `engine.what_ifs` adds the measured ones."""
    at_ceiling = bool(ceiling and ceiling < WORTH_SAYING * (trial.samples_per_s or 0.0))
    limit = "step" if at_ceiling else trial.bottleneck
    said = [
        *findings.cause(trial, limit, profile),
        *findings.loss(trial, ceiling),
        *findings.slowed_step(trial, resources),
        *findings.idle_device(trial, resources),
    ]
    diagnosis = Diagnosis(
        dataset=trial.dataset,
        world_size=trial.world_size,
        loader=trial.loader,
        bottleneck=trial.bottleneck,
        ceiling_samples_per_s=ceiling,
        breakdown=breakdown,
        findings=tuple(said),
    )
    if not (profile and limit and trial.samples_per_s):
        return diagnosis
    predictor = predictions.Predictor(trial, profile, resources, ceiling)
    cores = predictions.cores_per_gpu(profile.all_cpu_s, resources)
    more: dict[str, object] = {
        "predicted_cores_per_gpu": cores,
        "predicted_samples_per_s_by_cores": predictor.rates_by_cores,
    }
    if limit != "step":
        said += findings.costliest_stages(breakdown)
        said += findings.missing_cores(cores if limit == "cpu" else None, resources)
        others = gains(profile, resources, trial.settings).items()
        kinds = dict.fromkeys([limit, *(kind for kind, gain in others if gain > _SECOND_CAUSE)])
        remedies = (text for kind in list(kinds)[:2] for text in _remedies(kind, trial, breakdown))
        more |= {
            "findings": tuple(said),
            "remedies": tuple(remedies),
            "what_ifs": predictions.best_first(predictor.what_ifs(breakdown)),
        }
    return diagnosis.model_copy(update=more)


def _remedies(kind: Bottleneck, trial: Trial, breakdown: Breakdown) -> Iterator[str]:
    settings, stages = trial.settings, [stage.name for stage in breakdown.stages]
    if kind == "cpu" and stages[:1] == [DECODING] and trial.variant.pipeline != "resized":
        yield (
            "Store the images nearer the size that you train at. For an image folder, "
            "sweep --pipeline pillow,resized measures the gain."
        )
    elif kind == "cpu":
        costliest = next((name for name in stages if name != OTHER), "the work on each sample")
        yield f"Make {costliest} cheaper, or do it once ahead of time."
    elif kind == "io":
        yield "Copy the data to a local disk, or pack small files into shards read in order."
        yield "Read a batch's samples at the same time, in the dataset's __getitems__."
    elif kind == "stalls":
        yield "Mend or drop the slowest samples, or give slow reads a timeout and a retry."
        yield "Raise prefetch_factor, if memory allows, so that the queue outlasts a stall."
    elif kind == "handoff" and not settings.num_workers:
        yield "Use larger batches."
    elif kind == "handoff":
        yield "Send fewer bytes: keep the data in its smallest dtype, and convert it on the device."
        yield "Collate into a few large tensors, not many small ones or Python objects."
    elif kind == "epoch_start":
        if settings.num_workers and not settings.persistent_workers:
            yield "Use persistent_workers=True, if the dataset does not change between epochs."
        yield "Make epochs longer: have the sampler go over the data several times in each."
    elif kind == "straggler" and trial.straggler_rank is not None:
        yield f"Check rank {trial.straggler_rank}'s storage, its cores and its share of the data."
        yield "If samples differ in cost, spread them over the ranks: see ddp_bench.samplers."
