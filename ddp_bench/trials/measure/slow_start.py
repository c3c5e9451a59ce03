"""Finds how many batches a new worker makes before their cost has stopped falling.

A new worker may be slow while it imports modules, fills caches and touches fresh memory. To see
that, a few new workers are run. Their batches are grouped into *bursts*: burst n holds each
worker's n-th batch. The cost of the early bursts is then compared with that of the late ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ddp_bench.base.records.trace import Array, Trace

_SLOW = 1.06  # a batch is slow if it costs so many times a settled one,
_NOISE_S = 3e-4  # and this much more besides
_SLOW_FOR_SURE = 1.15  # a start is clearly slow from this factor
_FALLING = 1.04  # the cost still falls if the later batches' first half is so much slower


@dataclass(frozen=True)
class SlowStart:
    """How much slower a new worker's first batches are than its later ones.

    `excess[n]` is the share by which a worker's batch number n costs more than a settled one. The
    first batch is never timed, so `excess[0]` is only a placeholder.
    """

    excess: tuple[float, ...] = (0.0,)
    falling: bool = False  # the cost was still falling when the run ended

    @property
    def batches(self) -> int:
        return len(self.excess)

    def error_after(self, batches: int) -> float:
        """The share by which a rate may be too low, if timing began after so many batches each."""
        if self.falling:  # it is not known where the cost ends, so allow for as large a fall again
            return max(self.excess, default=0.0)
        return max(self.excess[batches:], default=0.0)


def slow_start_of(traces: Sequence[Trace], workers: int) -> SlowStart:
    """Finds the slow start in a run of new workers, whose very first batches were left out."""
    costs_s = _costs_s(traces, workers)
    if len(costs_s) < 3:
        return SlowStart()
    settled_s = float(np.median(costs_s[-max(2, len(costs_s) // 3) :]))
    is_slow = costs_s > _SLOW * settled_s + _NOISE_S
    slow = is_slow.tolist().index(False)  # there is one, since `settled_s` is a median of them
    excess = (costs_s[:slow] / settled_s - 1).tolist()
    rest_s = costs_s[slow:]
    earlier_s = rest_s[: len(rest_s) // 2]
    later_s = rest_s[len(rest_s) // 2 :]
    clear = slow > 1 and np.median(costs_s[:2]) > _SLOW_FOR_SURE * settled_s
    falling = clear and (len(rest_s) < 4 or np.median(earlier_s) > _FALLING * np.median(later_s))
    return SlowStart((0.0, *excess), bool(falling))


def without_first_batches(trace: Trace, workers: int) -> Trace:
    """The trace without the record of each worker's very first batch."""
    made = trace.made
    return trace if made is None else replace(trace, made=made[made["batch"] >= workers])


def _costs_s(traces: Sequence[Trace], workers: int) -> Array:
    """For each burst, the median time to make a batch, without any wait for a core."""
    bursts = []
    seconds = []
    for trace in traces:
        if (made := trace.made) is not None:
            made = made[made["batch"] < len(trace.arrived_s)]
            own_s = made["end_s"] - made["start_s"] - made["queued_s"]
            bursts += (made["batch"] // workers).tolist()
            seconds += _without_parts(own_s, trace, made).tolist()
    numbers = np.array(bursts)
    all_s = np.array(seconds)
    return np.array([np.median(all_s[numbers == burst]) for burst in np.unique(numbers)])


def _without_parts(seconds: Array, trace: Trace, made: Array) -> Array:
    """Takes out the differences in cost between the parts of the epoch.

    The batches were drawn from several parts, and one part may have larger files than another. So
    each batch's time is divided by that of the last batch from its part, which is the most settled.
    """
    if trace.parts is None or not len(made):
        return seconds
    parts = trace.parts[made["batch"]]
    # Where a part occurs several times, the dict keeps its last batch.
    latest_s = dict(zip(parts.tolist(), seconds.tolist(), strict=True))
    levels_s = np.maximum(1e-9, [latest_s[part] for part in parts.tolist()])
    return np.asarray(seconds / levels_s * levels_s.mean())
