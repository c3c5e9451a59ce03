"""What `sweep --pipeline` keeps of each image pipeline, once its settings have been picked."""

from __future__ import annotations

import itertools
import time
from statistics import fmean
from typing import TYPE_CHECKING

from ddp_bench.analysis.diagnosis.predictions import cores_per_gpu
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case, PipelineName
from ddp_bench.base.records.pipelines import PipelineResult
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.names import IMAGENET_IMAGES, image_root
from ddp_bench.trials.engine.evaluator import Evaluator

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank


def result_of(pipeline: PipelineName, evaluator: Evaluator, pick: Trial) -> PipelineResult:
    """Sums up one pipeline at its picked settings."""
    runner = evaluator.runner
    case = evaluator.runner.case
    image_s = _cpu_s_per_image(evaluator, pick)
    cores = cores_per_gpu(image_s * case.batch_size, runner.resources) if image_s else None
    return PipelineResult(
        dataset=case.dataset,
        world_size=case.world_size,
        step=pick.step,
        pipeline=pipeline,
        settings=pick.settings,
        samples_per_s=pick.samples_per_s or 0.0,
        interval=pick.interval,
        cpu_seconds_per_image=image_s,
        peak_memory_bytes=pick.peak_memory_bytes,
        predicted_cores_per_gpu=cores,
        predicted_disk_bytes=_resized_bytes(case.dataset) if pipeline == "resized" else None,
    )


def _cpu_s_per_image(evaluator: Evaluator, pick: Trial) -> float | None:
    runner = evaluator.runner
    case = evaluator.runner.case
    settings = pick.settings
    if case.variant.pipeline == "spdl" and settings.num_workers:
        with suppress(JobFailure):
            return fmean(runner.call(lambda rank: _threads_cpu_s(rank, case, settings)))
        return None
    if (profile := evaluator.trials.profile(settings)) is None:
        return None
    return profile.all_cpu_s / (runner.specs[0].batch_size or case.batch_size)


def _threads_cpu_s(rank: Rank, case: Case, settings: Settings) -> float:
    """Measures SPDL's CPU time for an image, on a rank.

    A trial cannot tell that from the step's, nor leave out the batches that SPDL read ahead. So a
    short epoch is run to its end with no step.
    """
    from ddp_bench.loader.inspection import loaders

    loader = loaders.with_settings(rank.loader(case), settings)
    batches = list(itertools.islice(loaders.index_sampler(loader), 3 * settings.num_workers))
    began = time.process_time()
    for _ in loaders.with_index_sampler(loader, batches):
        rank.tick()
    return (time.process_time() - began) / sum(map(len, batches))


def _resized_bytes(dataset: str) -> int:
    """Estimates the disk space for smaller copies of the whole dataset."""
    from ddp_bench.trials.datasets.resized_sample import ensure_resized  # which imports Pillow

    sample = ensure_resized(image_root(dataset))
    images = IMAGENET_IMAGES if dataset == "imagenet-style" else sample.dataset_images
    return sample.dataset_bytes * images // sample.dataset_images
