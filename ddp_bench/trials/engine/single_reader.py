"""Tunes a loader that rank 0 reads for all ranks, as Accelerate does with a stream.

Rank 0 measures alone, with all its node's cores, while the others wait. It has to fetch a batch for
every rank in each step, so each batch gets that share of the step's time.
"""

import copy
import json
import time
from dataclasses import replace
from typing import Any

import torch

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.records.case import StepSpec
from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection import loaders
from ddp_bench.trials.engine.answers import Answer, with_notices
from ddp_bench.trials.engine.autotuning import measure_and_pick
from ddp_bench.trials.engine.request import TuningRequest
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.steps.restore import preserved, preserved_random_state

_WARM_UP_STEPS = 2
_TIMED_STEPS = 2


def tune_single_reader(
    request: TuningRequest, ranks: ControlGroup, deadline: float
) -> tuple[Answer, bool]:
    """Tunes on rank 0 alone. Every rank gets the answer, and whether it may be cached."""
    step_s = _time_step(request, ranks, deadline) if request.step else request.step_s
    batches = ranks.size if request.single_reader == "a batch each" else 1
    alone = replace(
        request,
        step=None,
        step_s=step_s / batches if step_s else step_s,
        step_cpu_s=request.step_cpu_s / batches if request.step_cpu_s else request.step_cpu_s,
        fetch_batches=request.fetch_batches * batches,
    )
    answer, settled = _on_rank_zero(
        ranks, lambda: measure_and_pick(alone, ControlGroup(None, 0, 1), deadline)
    )
    step = StepSpec(kind="emulated", seconds=step_s, cpu_seconds=request.step_cpu_s)
    # The stored run describes the whole job, and not rank 0's share of it.
    run = json.loads(answer["run"])
    for record in (*run["trials"], *run["recommendations"], *run["diagnoses"]):
        labels = {"world_size": ranks.size, "step": str(step) if step_s else "none"}
        record.update({name: value for name, value in labels.items() if name in record})
    message = (
        f"Rank 0 reads this loader for all {ranks.size} ranks, so it alone was measured, and the "
        "workers are its own. Sending the batches on is not in the rate."
    )
    notice = Notice(kind="single_reader", message=message)
    return with_notices({**answer, "run": json.dumps(run)}, [notice]), settled


def _time_step(request: TuningRequest, ranks: ControlGroup, deadline: float) -> float:
    """Times the real step on all ranks, since it needs them all. Rank 0 then emulates it."""
    assert request.step is not None
    loader = loaders.with_settings(request.loader, Settings())
    batch = _on_rank_zero(
        ranks, lambda: run_isolated(lambda: next(iter(loader)), deadline - time.monotonic())
    )
    ends = []
    with preserved_random_state(), preserved(request.restore):
        for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
            request.step(copy.copy(batch))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.monotonic())
    return max(ranks.gather((ends[-1] - ends[_WARM_UP_STEPS - 1]) / _TIMED_STEPS))


def _on_rank_zero(ranks: ControlGroup, work: Any) -> Any:
    """Runs `work` on rank 0, and returns its result or raises its error on every rank."""
    result = None
    if ranks.rank == 0:
        try:
            result = work()
        except (ValueError, RuntimeError, OSError) as error:
            result = error
    result = ranks.gather(result)[0]
    if isinstance(result, Exception):
        raise result
    return result
