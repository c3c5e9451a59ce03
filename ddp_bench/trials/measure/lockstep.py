"""Runs the timed loop on all ranks at once, and keeps their steps matched whatever happens."""

import copy
import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ddp_bench.base.records.case import Case
from ddp_bench.base.records.trace import Memory, Trace
from ddp_bench.base.telemetry import usage
from ddp_bench.trials.measure.cursor import empty_loader_error
from ddp_bench.trials.measure.loop import TimedLoop
from ddp_bench.trials.measure.rank_state import RankState
from ddp_bench.trials.steps.borrowed import StepError


def run_together(
    rank: RankState,
    case: Case,
    loop: TimedLoop,
    batches: Iterable[Any],
    read_memory: Callable[[], Memory | None] = lambda: None,
    look: Callable[[Any], None] | None = None,
) -> Trace:
    """Runs the loop on all ranks at once, and returns this rank's trace.

    No rank tidies up while another is still being timed.
    """
    if not rank.guard:
        usage.reset_peak_memory()
    # Wait for all ranks.
    rank.gather(None)
    loop.step.begin()
    try:
        trace = loop.run(batches, read_memory, look)
    except StepError:
        raise
    except Exception:
        if rank.guard:  # the user's ranks cannot be restarted, so none may be left waiting
            _take_remaining_steps(rank, case, loop)
            loop.step.end()
        raise
    if not loop.steps:
        raise empty_loader_error()
    _take_remaining_steps(rank, case, loop)  # a stream may end sooner here than elsewhere
    use = loop.step.end()
    rank.gather(None)
    memory = trace.memory
    before = time.thread_time()
    return dataclasses.replace(
        trace,
        memory=read_memory() if trace.cut_short else memory,
        memory_cpu_s=trace.memory_cpu_s + time.thread_time() - before,
        busy_s=None if use.busy_s is None else np.array(use.busy_s[: len(trace.arrived_s)]),
        gpu_memory_bytes=use.gpu_memory_bytes,
        nvml_utilization=use.nvml_utilization,
        all_reduce_s=use.all_reduce_s,
    )


def _take_remaining_steps(rank: RankState, case: Case, loop: TimedLoop) -> None:
    """Steps on an old batch, so that no other rank is left in an all-reduce."""
    window = loop.window
    step = loop.step
    if step.lockstep and rank.world_size > 1:
        spare = loop.spare_batch if loop.steps else rank.state(case).sample_batches[0][0]
        for _ in range(window.batches - loop.steps):
            step(copy.copy(spare))
            rank.tick()
    step.drain()
