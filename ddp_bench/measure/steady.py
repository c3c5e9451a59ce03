"""One rank's time per batch in mid-epoch, from the steady part of a run.

Steps and workers can run at different rates for a while, as the queue between them fills or
drains. Neither rate alone is then the one that lasts.
"""

import numpy as np

from ddp_bench.schema.trace import Array, Trace


def steady_batch_s(trace: Trace, lead: int, batches: int) -> float:
    """Over the steps after the first `lead`, up to number `batches`."""
    opened = float(trace.stepped_s[lead - 1]) if lead else 0.0
    closed, steps = float(trace.stepped_s[batches - 1]), batches - lead
    seconds, made = max(closed - opened, 1e-9), trace.made
    if not trace.cut_short or made is None or len(made) < batches:  # quick ones are only sampled
        return seconds / steps

    # A batch at either edge counts in part, so no work done outside the window is credited to it.
    lengths = np.maximum(made["end_s"] - made["start_s"], 1e-9)
    inside = np.maximum(
        0.0, np.minimum(made["end_s"], closed) - np.maximum(made["start_s"], opened)
    )
    shares = inside / lengths
    produced = max(float(shares.sum()), 1e-9)

    # Where both share the cores, one gains only what the other loses: weigh them by CPU time.
    worker_cpu_s = float((made["cpu_s"] + made["pool_cpu_s"]).mean()) + 1e-9
    rank_cpu_s = (trace.step_cpu_s + trace.receive_cpu_s) / len(trace.arrived_s)
    progress = (produced * worker_cpu_s + steps * rank_cpu_s) / (worker_cpu_s + rank_cpu_s)

    # But neither can go faster than it would with a core always free.
    waits: Array = trace.arrived_s[lead:batches] - np.append(
        opened, trace.stepped_s[lead:batches][:-1]
    )
    stepping_s = seconds - waits.sum() + steps * np.quantile(waits, 0.25) - trace.queued_s
    workers_queued = float((made["queued_s"] * shares).sum() / max(inside.sum(), 1e-9))
    making_s = seconds * (1 - workers_queued) / produced
    return float(max(seconds / progress, min(stepping_s, seconds) / steps, making_s))


def backlog_saving_s(trace: Trace, lead: int, steady_s: float) -> float:
    """What the epoch's last steps save: their batches are made, so they have the cores alone."""
    closed = float(trace.stepped_s[-1])
    seconds = closed - (float(trace.stepped_s[lead - 1]) if lead else 0.0)
    return _backlog(trace, closed) * steady_s * min(1.0, trace.queued_s / max(seconds, 1e-9))


def _backlog(trace: Trace, at_s: float) -> int:
    """The batches that were made, and not yet taken."""
    made = 0 if trace.made is None else int((trace.made["end_s"] <= at_s).sum())
    return max(0, made - int((trace.arrived_s <= at_s).sum()))
