"""Measures what-ifs: a changed copy of the case's pipeline, run at the picked settings."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from statistics import median
from typing import TYPE_CHECKING

from ddp_bench.analysis.diagnosis.cache_advice import cache_advice
from ddp_bench.analysis.diagnosis.predictions import (
    SEND_UINT8,
    WORTH_SAYING,
    with_uint8_note,
    with_what_ifs,
)
from ddp_bench.analysis.estimates.summary import rate_of
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.records.case import Case, PipelineName
from ddp_bench.base.records.pipelines import PipelineChange, source_code
from ddp_bench.base.records.run import Diagnosis, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import SpeedUp
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.names import is_image_dataset
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.findings import room_of
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

TRY_S = 15.0  # about what all the tries of one case take
_WINDOW_S, _OBSERVATIONS = 1.0, 2
_CHECK_S = 10.0
_SENTENCES: dict[PipelineName, str] = {
    "uint8": SEND_UINT8,
    "tensor": "Decode the images to tensors, and transform them as uint8 with torchvision's v2.",
    "resized": "Store the images with a short side of 256, which changes the pixels, and decode "
    "them to tensors.",
    "spdl": "Decode the images to tensors in SPDL's threads, in place of a DataLoader's workers.",
}
_REUSE = "Run the job under `run --tune`, which reuses the memory of its batches."
_USAGE = "# Use ImageFolder(root, transform, loader=load), and call to_device in the step."


def try_changes(
    diagnosis: Diagnosis,
    runner: TrialRunner,
    pick: Trial,
    open_case: Callable[[TrialSet], Evaluator | None],
    time_left: Callable[[], float],
) -> Diagnosis:
    """Adds the changes that we know for this pipeline and that prove to gain something. One that
    fails, or for which there is no time, is left out."""
    case, settings = runner.case, pick.settings
    headroom = (diagnosis.ceiling_samples_per_s or float("inf")) / (pick.samples_per_s or 1.0)
    if pick.bottleneck not in ("cpu", "handoff") or headroom < WORTH_SAYING:
        return diagnosis
    needs_s = _OBSERVATIONS * runner.expected_s(settings, _WINDOW_S)
    with suppress(JobFailure, UserError):
        diagnosis = _with_speed_ups(diagnosis, runner, pick, lambda: time_left() > needs_s)
        for change in _changes(runner) if time_left() > needs_s else ():
            variant = case.variant.model_copy(update={"pipeline": change.pipeline})
            trials = TrialSet(case.model_copy(update={"variant": variant}))
            if time_left() > needs_s and (evaluator := open_case(trials)):
                evaluator.pilot(warm_up=False)
                if all(evaluator.observe(settings, _WINDOW_S) for _ in range(_OBSERVATIONS)):
                    diagnosis = with_result(diagnosis, change, pick, trials.by_settings[settings])
    return diagnosis


def _with_speed_ups(
    diagnosis: Diagnosis, runner: TrialRunner, pick: Trial, has_time: Callable[[], bool]
) -> Diagnosis:
    """What `run --tune` would give at the same settings: alone, and with the decoded cache."""
    spec, settings, rate = runner.specs[0], pick.settings, pick.samples_per_s
    cache = cache_advice(diagnosis.breakdown, room_of(runner))
    tries: dict[SpeedUp, str] = {"cache": cache.change} if cache else {}
    if settings.num_workers:
        tries["reuse"] = _REUSE
    else:  # the cache acts only in workers
        settings = Settings.of(1, pin=settings.pin_memory)
    refused = spec.stream or spec.saves_state or runner.safety.objection(settings, probe=False)
    if refused or spec.fixed_settings or not rate:
        return diagnosis
    most_gain, stock_rate = (diagnosis.ceiling_samples_per_s or math.inf) / rate, 0.0
    for speed_up, sentence in tries.items():
        if not has_time():
            break
        # The machine's speed may have drifted since the pick was measured, by more than the gain.
        seen = [runner.try_speed_up(settings, _WINDOW_S, speed_up)]
        stock_rate = stock_rate or runner.observe(pick.settings, _WINDOW_S).samples_per_s
        # A gain is confirmed, but for the cache's, whose run reads its batches twice.
        if speed_up != "cache" and seen[0].samples_per_s > WORTH_SAYING * stock_rate:
            seen.append(runner.try_speed_up(settings, _WINDOW_S, speed_up))
        gain = min(rate_of(seen) / stock_rate, most_gain)
        held = cache.held if cache and speed_up == "cache" else 1.0
        what_ifs = [kept for kept in diagnosis.what_ifs if kept.change != sentence]
        if min(each.samples_per_s for each in seen) > WORTH_SAYING * stock_rate:
            found = WhatIf(
                change=sentence if pick.settings.num_workers else f"{sentence[:-1]}, and a worker.",
                gain=1 / (1 - held + held / gain),
                measured=held == 1,
                cause="decoding" if speed_up == "cache" else "memory",
            )
            what_ifs.append(found)
        diagnosis = with_what_ifs(diagnosis, what_ifs)
    return diagnosis


def with_result(
    diagnosis: Diagnosis, change: PipelineChange, before: Trial, after: Trial
) -> Diagnosis:
    """The measurement replaces any prediction for the same change, even if it shows no gain."""
    sentence = _SENTENCES[change.pipeline]
    sentence = with_uint8_note(sentence, after) if change.sends_uint8 else sentence
    what_ifs = [kept for kept in diagnosis.what_ifs if kept.change != sentence]
    usual = median(observation.samples_per_s for observation in before.observations)
    slowest = min(observation.samples_per_s for observation in after.observations)
    if before.samples_per_s and after.samples_per_s and slowest > WORTH_SAYING * usual:
        rate = min(after.samples_per_s, diagnosis.ceiling_samples_per_s or after.samples_per_s)
        freed_s = _cpu_s_per_sample(before) - _cpu_s_per_sample(after)
        what_ifs.append(
            WhatIf(
                change=sentence,
                code=change.code,
                gain=rate / before.samples_per_s,
                measured=True,
                cores_freed=freed_s * before.samples_per_s / before.world_size
                if change.pipeline != "spdl"  # whose trials also count the batches read ahead
                else None,
            )
        )
    return with_what_ifs(diagnosis, what_ifs)


def _cpu_s_per_sample(trial: Trial) -> float:
    """Of the ranks and their workers, the step included."""
    observations = trial.observations
    return sum(seen.cpu_s for seen in observations) / sum(seen.samples for seen in observations)


def _changes(runner: TrialRunner) -> list[PipelineChange]:
    case, spec = runner.case, runner.specs[0]
    if is_image_dataset(case.dataset):
        change = PipelineChange(pipeline="tensor", code=f"{source_code('tensor')}\n\n\n{_USAGE}")
        return [change] if case.variant.pipeline in (None, "pillow") else []
    if spec.stream or spec.asks_for_spawn or spec.fixed_settings:
        return []
    return runner.call(lambda rank: _recognized(rank, case), reads=True)[0]


def _recognized(rank: Rank, case: Case) -> list[PipelineChange]:
    """Runs on a rank, and reads the dataset only in a child."""
    if rank.rank or "torchvision" not in sys.modules:
        return []
    from ddp_bench.base.process.isolate import run_isolated
    from ddp_bench.trials.datasets.rewrite import working_changes

    dataset = rank.state(case).in_process.dataset
    with suppress(RuntimeError, ValueError):
        return run_isolated(lambda: working_changes(dataset), _CHECK_S)
    return []
