"""The tuning that `autotune` does when the cache has no answer."""

import json
import time
from contextlib import ExitStack, closing
from datetime import datetime, timezone
from typing import Any

import torch

from ddp_bench import units
from ddp_bench.engine import tasks
from ddp_bench.engine.request import TuningRequest
from ddp_bench.engine.trial_runner import TrialRunner
from ddp_bench.engine.trials import TrialSet
from ddp_bench.engine.tuning import MEMORY_SHARE, Tuned, tune_case
from ddp_bench.errors import JobFailure
from ddp_bench.executors.control_group import ControlGroup
from ddp_bench.executors.forked_rank import RealStep
from ddp_bench.executors.in_job import InJobExecutor
from ddp_bench.reports.text import render_run
from ddp_bench.schema.case import Case, StepSpec
from ddp_bench.schema.run import Notice, Run
from ddp_bench.telemetry.limits import memory_available
from ddp_bench.telemetry.machine import this_machine, this_software
from ddp_bench.workloads.pinning import pinning_pays, release_pinned_cache
from ddp_bench.workloads.restore import preserved, preserved_random_state

_NO_STEP = (
    "It was told nothing of the step, so it tuned for the most samples/s. Given step_time or "
    "step, it may do with fewer workers."
)
_PINNING = "pin_memory was chosen by timing real copies to the GPU; the trials ran unpinned."


class Report(Run):
    @classmethod
    def from_text(cls, text: str) -> "Report":
        return cls.model_validate(json.loads(text))

    def __str__(self) -> str:
        return render_run(self)


def tune_live(
    request: TuningRequest, peers: ControlGroup, deadline: float
) -> tuple[dict[str, Any], bool]:
    """The entry for the cache, and whether it is settled enough to be kept there."""
    spec = StepSpec(kind="user", name="step") if request.step else StepSpec()
    if request.step_s:  # ranks that timed their own steps differ a little: go by the slowest
        spec = StepSpec(kind="emulated", seconds=request.step_s)
    spec = max(peers.gather(spec), key=lambda one: one.seconds or 0.0)
    name = peers.gather(type(request.loader.dataset).__name__)[0]
    case = Case(dataset=name, world_size=peers.size, batch_size=1, step=spec)
    step = RealStep(request.step) if request.step else None
    with ExitStack() as stack:
        stack.callback(release_pinned_cache)
        if step:
            stack.enter_context(preserved_random_state())
            stack.enter_context(preserved(request.restore))
        job = stack.enter_context(
            closing(InJobExecutor(peers, request.loader, case, step, deadline))
        )
        return job.lead(lambda: _lead(job, case, request))


def _lead(job: InJobExecutor, case: Case, request: TuningRequest) -> tuple[dict[str, Any], bool]:
    began, limit = time.monotonic(), request.max_memory
    limit = int(MEMORY_SHARE * memory_available()) if limit is None else limit
    runner = TrialRunner(
        job.delegating, case, deadline=job.deadline, max_memory=limit, reader=job.reading
    )
    study = TrialSet(runner)
    tuned = tune_case(
        study,
        request.fixed,
        pin=lambda: _pinning_pays(runner),
        leave_a_core=case.step.kind == "none",
        has_settings=request.has_settings,
    )
    if tuned.recommendation is None:
        failed = [one for one in study.trials.values() if one.reason]
        cause = study.fatal_error or JobFailure(failed[0].reason or "", failed[0].detail)
        raise JobFailure(
            f"autotune found no setting that works: {cause.reason}\n{cause.detail or ''}"
        )
    notices = [*tuned.notices, *(study.notices(tuned.pick) if tuned.pick else ())]
    if case.step.kind == "none":
        notices.append(Notice(kind="no_step", message=_NO_STEP))
    if tuned.recommendation.settings.pin_memory and "pin_memory" not in request.fixed:
        notices.append(Notice(kind="pin_memory", message=_PINNING))
    run = Run(
        command="tune",
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        complete=True,
        machine=this_machine(),
        software=this_software(),
        trials=tuple(one for one in study.trials.values()),
        recommendations=(tuned.recommendation,),
        diagnoses=(study.diagnosis(tuned.pick),) if tuned.pick else (),
        warnings=tuple(notices),
        seconds=time.monotonic() - began,
    )
    entry = {
        "settings": dict(tuned.recommendation.settings.model_dump()),
        "summary": _summary(tuned, case),
        "run": json.dumps(run.model_dump()),
    }
    troubled = any(one.status in ("failed", "timeout") for one in study.trials.values())
    return entry, tuned.pick is not None and not troubled


def _pinning_pays(runner: TrialRunner) -> bool:
    """Copies are timed in the rank, as a fork cannot use CUDA; and only where the job has already
    started it, since we could not stop it again. Otherwise we go by PyTorch's advice."""
    if not torch.cuda.is_initialized():
        return torch.cuda.device_count() > 0
    if not runner.readings:
        return False
    batch = runner.call(tasks.sample_batch, reads=True)[0]
    return bool(pinning_pays(batch, torch.device("cuda", torch.cuda.current_device())))


def _summary(tuned: Tuned, case: Case) -> str:
    pick = tuned.recommendation
    assert pick is not None
    if pick.samples_per_s is None:
        return f"{pick.settings}. {tuned.notices[0].message.rstrip('.')}"
    parts = [f"{units.rate(pick.samples_per_s)} samples/s"]
    parts[0] += " (emulated step)" if case.step.kind == "emulated" else ""
    if pick.gain_over_default:
        parts.append(f"{units.ratio(pick.gain_over_default)} PyTorch's defaults")
    if tuned.kept:
        parts.append("the loader's own settings are as good as any, and are kept")
    return f"{pick.settings}: {', '.join(parts)}"
