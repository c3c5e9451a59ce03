"""Finds the time for a batch in mid-epoch, from the steady stretch of a short run.

Dividing the stretch's length by its steps would not do. The steps and the workers can run at
different rates for a while, as the queue between them fills or drains, and neither rate is then the
one that lasts. So both are measured, and the time for a batch is the larger of two limits: that of
the slower side if it always had a core, and that of all their CPU time on the cores that they got.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddp_bench.base.records.trace import Array, Trace


class _Pace(NamedTuple):
    """How fast one rank goes through its batches, and how much CPU that takes."""

    alone_s: float  # the time for a batch, with a core always free
    batch_cpu_s: float = 0.0  # the CPU time to make a batch and step on it
    cores: float = 0.0  # the cores that the rank and its workers really got


def steady_batch_s(traces: Sequence[Trace], lead: int, batches: int) -> float:
    """Finds the time for a batch among ranks that share their cores.

    It looks at the steps after the first `lead`, up to `batches`. Steps, workers and ranks gain
    only what the others lose, so their CPU time is added up. But none can go faster than it would
    with a core always free.
    """
    paces = [_pace(trace, lead, batches) for trace in traces]
    cores = sum(pace.cores for pace in paces)
    sharing_s = sum(pace.batch_cpu_s for pace in paces) / cores if cores else 0.0
    return max(sharing_s, *(pace.alone_s for pace in paces))


def _pace(trace: Trace, lead: int, batches: int) -> _Pace:
    """One rank's pace over the steps after the first `lead`, up to `batches`."""
    opened = float(trace.stepped_s[lead - 1]) if lead else 0.0
    closed = float(trace.stepped_s[batches - 1])
    steps = batches - lead
    seconds = max(closed - opened, 1e-9)
    made = trace.made
    if not trace.cut_short or made is None or len(made) < batches:  # quick ones are only sampled
        return _Pace(seconds / steps)

    # A batch at either edge counts in part, so no work done outside the window is credited to it.
    lengths = np.maximum(made["end_s"] - made["start_s"], 1e-9)
    inside = np.maximum(
        0.0, np.minimum(made["end_s"], closed) - np.maximum(made["start_s"], opened)
    )
    shares = inside / lengths
    produced = max(float(shares.sum()), 1e-9)

    # The first limit: the CPU time for a batch, and the cores that this rank really got.
    worker_cpu_s = float((made["cpu_s"] + made["pool_cpu_s"]).mean()) + 1e-9
    rank_cpu_s = (trace.step_cpu_s + trace.receive_cpu_s) / len(trace.arrived_s)
    cores = (produced * worker_cpu_s + steps * rank_cpu_s) / seconds

    # The second limit: each side's own time for a batch, without its waits for a core. The steps'
    # side keeps a short wait for each batch, since receiving one always takes some time.
    waits: Array = trace.arrived_s[lead:batches] - np.append(
        opened, trace.stepped_s[lead:batches][:-1]
    )
    stepping_s = seconds - waits.sum() + steps * np.quantile(waits, 0.25) - trace.queued_s
    workers_queued = float((made["queued_s"] * shares).sum() / max(inside.sum(), 1e-9))
    making_s = seconds * (1 - workers_queued) / produced
    alone_s = float(max(min(stepping_s, seconds) / steps, making_s))
    return _Pace(alone_s, worker_cpu_s + rank_cpu_s, cores)


def backlog_saving_s(trace: Trace, lead: int, steady_s: float) -> float:
    """What the epoch's last steps save: their batches are made, so they have the cores alone."""
    closed = float(trace.stepped_s[-1])
    seconds = closed - (float(trace.stepped_s[lead - 1]) if lead else 0.0)
    return _backlog(trace, closed) * steady_s * min(1.0, trace.queued_s / max(seconds, 1e-9))


def _backlog(trace: Trace, at_s: float) -> int:
    """The batches that were made, and not yet taken."""
    made = 0 if trace.made is None else int((trace.made["end_s"] <= at_s).sum())
    return max(0, made - int((trace.arrived_s <= at_s).sum()))
