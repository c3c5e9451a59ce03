"""The one timed loop."""

import copy
import time
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ddp_bench.process.heartbeat import Heartbeat, Phase
from ddp_bench.schema.trace import Trace
from ddp_bench.telemetry.limits import shm_available
from ddp_bench.telemetry.usage import process_tree_memory
from ddp_bench.workloads.step import Step

_GLANCE_S = 0.2  # between looks at /dev/shm and the CPU clock, which cost a step 0.1 ms


def timed_epoch(
    batches: Iterable[Any],
    step: Step,
    heartbeat: Heartbeat,
    sample_memory_at: int | None = None,
    look: Callable[[Any], None] | None = None,
) -> tuple[Trace, float, Any]:
    """Feeds every batch to the step. Returns the trace, the `time.monotonic()` at which it
    began, and a spare batch.

    Memory is read after batch `weigh_at` with the clock stopped. At the last batch the workers
    are alive and have nothing left to do, so no work goes uncounted.
    """
    arrived, stepped = array("d"), array("d")
    memory = spare = None
    shm_before = shm_least = shm_available()
    clock, cpu_clock, tick = time.monotonic, time.thread_time, heartbeat.tick
    glance_at = step_cpu_s = weighing_s = 0.0
    glances = 0

    tick(Phase.LOADING)
    origin = began = clock()
    iterator = iter(batches)
    started_s, cpu_at = clock() - origin, cpu_clock()
    for batch in iterator:
        now = clock() - origin
        arrived.append(now)
        tick(Phase.STEPPING)
        if look:
            look(batch)
        if now < glance_at:
            step(batch)
        else:
            glance_at, glances = now + _GLANCE_S, glances + 1
            spare = copy.copy(batch)  # the step may take its labels out
            shm_least = min(shm_least, shm_available())
            before = cpu_clock()
            step(batch)
            step_cpu_s += cpu_clock() - before
        stepped.append(clock() - origin)
        if len(stepped) - 1 == sample_memory_at:
            step.drain()
            paused, cpu_paused = clock(), cpu_clock()
            memory = process_tree_memory()
            origin += clock() - paused
            weighing_s = cpu_clock() - cpu_paused
        tick(Phase.LOADING)
    step.drain()
    ended_s = clock() - origin

    step_cpu_s *= len(arrived) / max(glances, 1)
    receive_cpu_s = max(0.0, cpu_clock() - cpu_at - step_cpu_s - weighing_s)
    trace = Trace(
        started_s=started_s,
        arrived_s=np.array(arrived),
        stepped_s=np.array(stepped),
        ended_s=ended_s,
        receive_cpu_s=receive_cpu_s,
        step_cpu_s=step_cpu_s,
        shm_bytes=shm_before - shm_least,
        memory=memory,
        weighing_s=weighing_s,
    )
    return trace, began, spare
