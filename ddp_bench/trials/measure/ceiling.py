"""Times the step with no loader running. No loader can pass that rate."""

import copy
import itertools
import time
from functools import partial
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Ceiling, Trace, Window
from ddp_bench.trials.measure.lockstep import run_together
from ddp_bench.trials.measure.loop import TimedLoop
from ddp_bench.trials.measure.observe import observe
from ddp_bench.trials.measure.rank_state import RankState

_MOST_STEPS = 2000  # in one timing


def time_ceiling(rank: RankState, case: Case, seconds: float, sample: Window) -> Ceiling:
    """Times the step on replayed batches, which the `sample` run provides.

    With no `seconds`, it only warms the step up.
    """
    state = rank.state(case)
    step = rank.step(case)
    on_gpu = rank.device.type == "cuda"
    if not state.sample_batches:
        observe(rank, case, sample, keep_batches=True)
    kept, sizes = zip(*state.sample_batches, strict=True)
    kept = tuple(map(_compat.pin_memory, kept)) if on_gpu else kept

    def replay(steps: int) -> Trace:
        loop = TimedLoop(step, rank.heartbeat, Window(Settings(), steps, whole=True))
        return run_together(rank, case, loop, map(copy.copy, _repeated(kept, steps)))

    replay(3 if on_gpu else 1)  # cuDNN picks its kernels and DDP rebuilds its buckets
    once_s = max(rank.gather(replay(1).ended_s))
    unit = case.variant.accumulation or sample.batches

    def replay_for(seconds: float) -> Trace:
        return replay(unit * max(1, round(min(_MOST_STEPS, seconds / once_s) / unit)))

    device_s = step.device_seconds(replay_for, alone=rank.world_size == 1) if seconds else None
    trace = replay_for(seconds)
    steps = len(trace.arrived_s)
    cpu_s = trace.process_cpu_s / steps
    if on_gpu:  # a host that is ahead of the GPU spins, which is not work that the step needs
        cpu_s = min(cpu_s, max(map(partial(_launch_cpu_s, rank, case), _repeated(kept, unit + 1))))
    return Ceiling(sum(_repeated(sizes, steps)) / steps, trace.ended_s / steps, cpu_s, device_s)


def _launch_cpu_s(rank: RankState, case: Case, batch: Any) -> float:
    """The CPU time until the step's call returns, with the device idle before it."""
    step = rank.step(case)
    before = time.process_time()
    step(copy.copy(batch))
    cpu_s = time.process_time() - before
    step.drain()
    return cpu_s


def _repeated(items: tuple[Any, ...], count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(items), count))
