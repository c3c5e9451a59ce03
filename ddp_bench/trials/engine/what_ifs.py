"""Measures what-ifs: a changed copy of the case's pipeline, run at the picked settings."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

from ddp_bench.analysis.diagnosis.cache_advice import cache_advice
from ddp_bench.analysis.diagnosis.predictions import (
    SEND_UINT8,
    WORTH_SAYING,
    with_uint8_note,
    with_what_ifs,
)
from ddp_bench.analysis.estimates.ratios import paired_ratio
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.records.case import Case, PipelineName
from ddp_bench.base.records.pipelines import PipelineChange, source_code
from ddp_bench.base.records.run import Diagnosis, WhatIf, WhatIfKind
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
_WINDOW_S = 0.4  # the steady part of each run
_LOOKS = (3, 5)  # the numbers of pairs after which a gain is judged
_RISK = 0.1  # the chance that an interval misses, over both looks; half of that is a false gain
_CHECK_S = 10.0  # the time allowed for checking that a rewrite of the user's dataset works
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
    """Tries the changes that we know for this pipeline, and adds those that gain something.

    One that fails, or for which there is no time, is left out.
    """
    case = runner.case
    settings = pick.settings
    headroom = (diagnosis.ceiling_samples_per_s or float("inf")) / (pick.samples_per_s or 1.0)
    if pick.bottleneck not in ("cpu", "handoff") or headroom < WORTH_SAYING:
        return diagnosis
    needs_s = 2 * _LOOKS[0] * runner.expected_s(settings, _WINDOW_S)
    with suppress(JobFailure, UserError):
        diagnosis = _with_speed_ups(diagnosis, runner, pick, lambda: time_left() > needs_s)
        if time_left() <= needs_s:
            return diagnosis
        for change in _changes(runner):
            variant = case.variant.model_copy(update={"pipeline": change.pipeline})
            trials = TrialSet(case.model_copy(update={"variant": variant}))
            if time_left() > needs_s and (evaluator := open_case(trials)):
                evaluator.pilot(warm_up=False)
                changed = partial(_latest_rate, evaluator, trials, settings)
                gain = certain_gain(partial(_rate, runner, settings), changed)
                diagnosis = with_result(diagnosis, change, pick, trials.by_settings[settings], gain)
    return diagnosis


def certain_gain(before: Callable[[], float], after: Callable[[], float]) -> float | None:
    """The ratio of two rates, if it is worth saying and noise cannot explain it.

    The two take turns, as in `compare`, since the machine's speed drifts by more than many a gain.
    """
    old = list[float]()
    new = list[float]()
    for pairs in range(1, _LOOKS[-1] + 1):
        turns = [(old, before), (new, after)]
        for rates, measure in turns if pairs % 2 else reversed(turns):
            rates.append(measure())
        ratio = paired_ratio(old, new)
        if pairs > 1 and ratio.value < WORTH_SAYING:
            return None
        interval = ratio.interval(_RISK / len(_LOOKS)) if pairs in _LOOKS else None
        if interval and interval[0] > 1:
            return ratio.value
    return None


def gain_of_trials(before: Trial, after: Trial) -> float | None:
    """Like `certain_gain`, for two trials of a sweep, whose runs were not made in turns."""
    if not (before.samples_per_s and after.samples_per_s and before.interval and after.interval):
        return None
    ratio = after.samples_per_s / before.samples_per_s
    noise = math.hypot(
        math.log(before.interval[1] / before.samples_per_s),
        math.log(after.interval[1] / after.samples_per_s),
    )
    return ratio if ratio >= WORTH_SAYING and math.log(ratio) > noise else None


def _rate(runner: TrialRunner, settings: Settings, speed_up: SpeedUp | None = None) -> float:
    if speed_up:
        return runner.try_speed_up(settings, _WINDOW_S, speed_up).samples_per_s
    return runner.observe(settings, _WINDOW_S).samples_per_s


def _latest_rate(evaluator: Evaluator, trials: TrialSet, settings: Settings) -> float:
    """Observes the setting in a way that stores it as a trial."""
    if not evaluator.observe(settings, _WINDOW_S):
        raise JobFailure("The changed pipeline did not run.")
    return trials.by_settings[settings].observations[-1].samples_per_s


def _with_speed_ups(
    diagnosis: Diagnosis, runner: TrialRunner, pick: Trial, has_time: Callable[[], bool]
) -> Diagnosis:
    """Measures what `run --tune` would give at the same settings: alone, and with the cache."""
    spec = runner.specs[0]
    settings = pick.settings
    rate = pick.samples_per_s
    is_left_alone = spec.stream or spec.saves_state or spec.fixed_settings
    if is_left_alone or not (rate and settings.num_workers):
        return diagnosis
    cache = cache_advice(diagnosis.breakdown, room_of(runner))
    # Each try has its kind, its sentence, and the share of the data that it speeds up.
    tries: dict[SpeedUp, tuple[WhatIfKind, str, float]] = {}
    if cache and cache.saved:
        tries["cache"] = "decoded_cache", cache.change, cache.held
    tries["reuse"] = "reuse_memory", _REUSE, 1.0
    most_gain = (diagnosis.ceiling_samples_per_s or math.inf) / rate
    for speed_up, (kind, sentence, held) in tries.items():
        if not has_time():
            break
        stock = partial(_rate, runner, settings)
        what_ifs = [kept for kept in diagnosis.what_ifs if kept.kind != kind]
        if gain := certain_gain(stock, partial(stock, speed_up)):
            found = WhatIf(
                change=sentence,
                gain=1 / (1 - held + held / min(gain, most_gain)),
                measured=held == 1,
                cause="decoding" if speed_up == "cache" else "memory",
                kind=kind,
            )
            what_ifs.append(found)
        diagnosis = with_what_ifs(diagnosis, what_ifs)
    return diagnosis


def with_result(
    diagnosis: Diagnosis, change: PipelineChange, before: Trial, after: Trial, gain: float | None
) -> Diagnosis:
    """Adds a changed pipeline's measured gain.

    It replaces any prediction, even if there is none.
    """
    kind = cast(WhatIfKind, change.pipeline)  # "pillow" is no change
    sentence = _SENTENCES[change.pipeline]
    sentence = with_uint8_note(sentence, after) if change.sends_uint8 else sentence
    what_ifs = [kept for kept in diagnosis.what_ifs if kept.measured or kept.kind != kind]
    if gain and (rate := before.samples_per_s):
        freed_s = _cpu_s_per_sample(before) - _cpu_s_per_sample(after)
        counts_cpu = change.pipeline != "spdl"  # whose trials also count the batches read ahead
        what_ifs.append(
            WhatIf(
                change=sentence,
                code=change.code,
                gain=min(gain, (diagnosis.ceiling_samples_per_s or math.inf) / rate),
                measured=True,
                cores_freed=freed_s * rate / before.world_size if counts_cpu else None,
                kind=kind,
            )
        )
    return with_what_ifs(diagnosis, what_ifs)


def _cpu_s_per_sample(trial: Trial) -> float:
    """The CPU time of the ranks and their workers for one sample, the step included."""
    observations = trial.observations
    return sum(seen.cpu_s for seen in observations) / sum(seen.samples for seen in observations)


def _changes(runner: TrialRunner) -> list[PipelineChange]:
    """The cheaper pipelines that can be tried for this dataset."""
    case = runner.case
    spec = runner.specs[0]
    if is_image_dataset(case.dataset):
        change = PipelineChange(pipeline="tensor", code=f"{source_code('tensor')}\n\n\n{_USAGE}")
        return [change] if case.variant.pipeline in (None, "pillow") else []
    if spec.stream or spec.asks_for_spawn or spec.fixed_settings:
        return []
    return runner.call(lambda rank: _recognized(rank, case), reads=True)[0]


def _recognized(rank: Rank, case: Case) -> list[PipelineChange]:
    """The rewrites that work for the user's dataset.

    It runs on a rank, and reads only in a child.
    """
    if rank.rank or "torchvision" not in sys.modules:
        return []
    from ddp_bench.base.process.isolate import run_isolated
    from ddp_bench.trials.datasets.rewrite import working_changes

    dataset = rank.state(case).in_process.dataset
    with suppress(RuntimeError, ValueError):
        return run_isolated(lambda: working_changes(dataset), _CHECK_S)
    return []
