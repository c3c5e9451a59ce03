"""The tuning that `autotune` does when the cache has no answer."""

import json
import time
from contextlib import ExitStack, closing

import torch

from ddp_bench.base import _compat, units
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.base.records.run import Notice, Run
from ddp_bench.loader.inspection import loaders
from ddp_bench.trials.engine import findings
from ddp_bench.trials.engine.answers import Answer, tuning_run
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.request import TuningRequest
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.engine.tuning import (
    NO_TIME,
    UNPINNED,
    Tuned,
    Tuner,
    TuningOptions,
    assuming_host_work,
    untuned,
)
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.ranks.failures import OutOfTime
from ddp_bench.trials.ranks.in_job import InJob
from ddp_bench.trials.steps.restore import preserved, preserved_random_state

_BREAKDOWN_S = 0.2  # the time spent on sampling where a batch's time goes
_NO_STEP = (
    "It was told nothing of the step, so it tuned for the most samples/s. Given step_time or "
    "step, it may do with fewer workers."
)
_ZERO_EMULATED = (
    "Zero workers was timed in a child process, with an emulated step as long as yours, so that "
    "this process never read the dataset."
)


def measure_and_pick(
    request: TuningRequest, group: ControlGroup, deadline: float
) -> tuple[Answer, bool]:
    """Tunes the loader on all of the group's ranks together.

    Returns the answer, and whether it is sound enough to be kept in the cache.
    """
    step = StepSpec(kind="user", name="step") if request.step else StepSpec()
    if request.step_s:
        step = StepSpec(kind="emulated", seconds=request.step_s, cpu_seconds=request.step_cpu_s)
    steps = group.gather(assuming_host_work(step, _has_gpu()))
    case = Case(
        dataset=group.gather(type(request.loader.dataset).__name__)[0],
        world_size=group.size,
        batch_size=1,
        step=max(steps, key=lambda step: step.seconds or 0.0),  # ranks time their own differently
        fetch_batches=request.fetch_batches,
    )
    with ExitStack() as stack:
        stack.enter_context(preserved_random_state())
        if request.step:
            stack.callback(_compat.release_pinned_cache)
            stack.enter_context(preserved(request.restore))
        job = InJob(group, request.loader, case, request.step, deadline)
        return stack.enter_context(closing(job)).lead(lambda: _lead(job, case, request))


def _lead(job: InJob, case: Case, request: TuningRequest) -> tuple[Answer, bool]:
    """Rank 0's part: it runs the search, while the other ranks carry out its trials."""
    began = time.monotonic()
    trials = TrialSet(case)
    options = TuningOptions(
        request.fixed,
        pin=_has_gpu(),
        has_settings=request.has_settings,
        leave_a_core=case.step.kind == "none",
        in_job=True,
    )
    as_given = loaders.settings_of(request.loader)
    try:
        evaluator = Evaluator.open(trials, lambda: _connect(job, case, request))
        tuned = Tuner(evaluator, options).run() if evaluator else Tuned(None)
    except OutOfTime:
        evaluator = None
        tuned = untuned(trials, as_given, "budget", NO_TIME)
    if tuned.recommendation is None:
        tuned = untuned(trials, as_given, "not_tuned", _why_untuned(trials))
    assert tuned.recommendation

    notices = [*tuned.notices]
    diagnoses = []
    if evaluator and tuned.pick:
        notices += findings.notices(evaluator, tuned.pick)
        diagnoses.append(findings.diagnosis(evaluator, tuned.pick, _BREAKDOWN_S))
    notices += _caveats(case, request, trials, tuned)
    run = tuning_run(
        trials=tuple(trials.by_settings.values()),
        recommendations=(tuned.recommendation,),
        diagnoses=tuple(diagnoses),
        warnings=tuple(notices),
        seconds=time.monotonic() - began,
    )
    entry = {
        "settings": dict(tuned.recommendation.settings.model_dump()),
        "summary": _summary(tuned, run),
        "run": json.dumps(run.model_dump()),
    }
    troubled = any(trial.status in ("failed", "timeout") for trial in run.trials)
    disturbed = any(notice.kind == "other_load" for notice in notices)
    return entry, tuned.pick is not None and not (troubled or disturbed)


def _connect(job: InJob, case: Case, request: TuningRequest) -> TrialRunner:
    """Makes the trial runner. Its trials run in a fork of each rank where they can.

    A real step runs in the rank itself, and so does a loader that must not be forked.
    """
    in_rank = request.step or loaders.asks_for_spawn(request.loader)
    return TrialRunner(
        job.in_rank if in_rank else job.forked,
        case,
        deadline=job.deadline,
        max_memory=request.max_memory,
        reader=None if loaders.asks_for_spawn(request.loader) else job.reader,
    )


def _has_gpu() -> bool:
    return torch.cuda.device_count() > 0  # which, unlike is_available(), does not start CUDA


def _why_untuned(trials: TrialSet) -> str:
    """Explains why no setting was picked, or raises if the pipeline itself failed.

    Training would raise too. But a trial that hung or did not fit is no reason to end the job.
    """
    tried = [trial for trial in trials.by_settings.values() if trial.reason]
    cause = trials.fatal_error or JobFailure(tried[0].reason or "", tried[0].detail)
    if tried[0].status == "failed":
        raise JobFailure(
            f"autotune found no setting that works: {cause.reason}\n{cause.detail or ''}"
        )
    return f"No trial finished, so the settings are as given. {cause.reason}"


def _caveats(case: Case, request: TuningRequest, trials: TrialSet, tuned: Tuned) -> list[Notice]:
    """Warns of the ways in which the trials differed from the real job."""
    pinned = tuned.recommendation and tuned.recommendation.settings.pin_memory
    steps = {trial.step for trial in trials.by_settings.values()}
    caveats = []
    if case.step.kind == "none":
        caveats.append(Notice(kind="no_step", message=_NO_STEP))
    if pinned and not (request.step or "pin_memory" in request.fixed):
        caveats.append(Notice(kind="pin_memory", message=UNPINNED.message))
    if steps - {str(case.step)}:
        caveats.append(Notice(kind="emulated_baseline", message=_ZERO_EMULATED))
    return caveats


def _summary(tuned: Tuned, run: Run) -> str:
    """The line that rank 0 logs."""
    (pick,) = run.recommendations
    if pick.samples_per_s is None:
        return f"{pick.settings}. {tuned.notices[0].message.rstrip('.')}"
    kinds = {notice.kind for notice in run.warnings}
    emulated = " (emulated step)" if pick.step.startswith("emulated") else ""
    parts = [f"{units.rate(pick.samples_per_s)} samples/s{emulated}"]
    if pick.gain_over_default and pick.settings.num_workers:
        baseline = " (timed with an emulated step)" if "emulated_baseline" in kinds else ""
        parts.append(f"{units.ratio(pick.gain_over_default)} PyTorch's defaults{baseline}")
    if tuned.kept:
        parts.append("the loader's own settings are as good as any, and are kept")
    if "persistent_workers" in kinds:
        parts[-1] += " (persistent workers will not see later changes to the dataset)"
    per_rank = " on each rank" if pick.world_size > 1 else ""
    return f"{pick.settings}{per_rank}: {', '.join(parts)}"
