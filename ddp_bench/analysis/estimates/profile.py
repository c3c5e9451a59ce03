"""Works out what a loader's batches cost, as a `Profile`, from the ranks' traces of one run.

A trace's `made` has one row for each batch, written by the process that made it. In those rows
`cpu_s` is the making thread's CPU time, `pool_cpu_s` is that of the process's other threads, and
`queued_s` is time spent waiting for a core.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.analysis.estimates.estimate import stopping_s
from ddp_bench.base.records.profile import Profile
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Array, Trace, idle_s, waited_s

_KEPT = 2000  # only the latest batches of a rank are used
_LEAST_STALL_S = 0.005  # a shorter delay is not called a stall
_COPIED_BYTES_PER_S = 5e8  # the slowest likely copy into fresh shared memory
_USUAL_QUANTILE = 0.3  # a usual batch is one of the quicker ones, which no stall has touched


def profile_of(traces: Sequence[Trace], settings: Settings) -> Profile | None:
    """Returns the costs seen in one run.

    None if the loader bypasses its collate function, since that is where batches are timed.
    """
    if any(trace.made is None or not len(trace.made) for trace in traces):
        return None
    workers = settings.num_workers
    tables = [_settled(trace, max(workers, 1)) for trace in traces]
    rows = np.concatenate(tables)
    processes = workers * len(traces)

    def mean(measure: Callable[[Trace], float]) -> float:
        """Averages a figure over the ranks."""
        return max(0.0, float(np.mean([measure(trace) for trace in traces])))

    # A worker's feeder thread pickles its batches. So the CPU time of its other threads counts as
    # handoff, up to the most that pickling can explain.
    receive_cpu_s = mean(lambda trace: trace.receive_cpu_s / len(trace.arrived_s))
    pickling_s = 2 * receive_cpu_s + traces[0].batch_bytes / _COPIED_BYTES_PER_S if workers else 0.0
    pickling_s = min(pickling_s, float(rows["pool_cpu_s"].mean()))

    def serial_cpu(made: Array) -> Array:
        """The CPU time that each batch had to wait for: its own thread's, and its helpers'."""
        helped = np.maximum(0.0, np.minimum(idle_s(made), made["pool_cpu_s"]) - pickling_s)
        return np.asarray(made["cpu_s"] - made["collate_s"] + helped)

    cpu, slower_cpu = _levelled([serial_cpu(made) for made in tables])
    wait, slower_wait = _levelled([waited_s(made, processes) for made in tables])
    total_cpu_s = rows["cpu_s"] + rows["pool_cpu_s"] - rows["collate_s"]
    receive_s, receive_busy_s = _receiving(traces, workers, receive_cpu_s)
    draw_s = mean(lambda trace: trace.draws_s / len(trace.arrived_s))
    profile = Profile(
        workers=workers,
        cpu_s=cpu,
        wait_s=wait,
        slower_cpu_s=slower_cpu,
        slower_wait_s=slower_wait,
        queued_s=float(rows["queued_s"].mean()),
        side_cpu_s=max(0.0, float((total_cpu_s - serial_cpu(rows)).mean()) - pickling_s),
        pool_share=float((rows["pool_cpu_s"].mean() - pickling_s) / max(total_cpu_s.mean(), 1e-3)),
        receive_s=max(0.0, receive_s - draw_s),
        draw_s=draw_s,
        batch_bytes=traces[0].batch_bytes,
        receive_busy_s=receive_busy_s,
        sampler_s=max(trace.sampler_s for trace in traces),
        pin_s=mean(lambda trace: trace.pin_cpu_s / max(len(trace.arrived_s), len(_records(trace)))),
        throttled=all(_is_throttled(made, waited_s(made, processes), workers) for made in tables),
        drifts=any(_drifts(trace, made) for trace, made in zip(traces, tables, strict=True)),
    )
    if not workers:
        return profile
    # Only workers send batches, and only workers that are not persistent start in each epoch.
    between_s = mean(lambda trace: _between_s(_records(trace), workers))
    send_s = float(rows["collate_s"].mean()) + pickling_s + between_s
    profile = replace(profile, send_s=send_s, receive_cpu_s=receive_cpu_s)
    if settings.persistent_workers:
        return profile
    boots = np.concatenate([_boots(trace, workers) for trace in traces])
    boot_cpu_s, boot_wait_s = np.maximum(0.0, np.median(boots, axis=0))
    return replace(
        profile,
        fork_s=mean(lambda trace: trace.started_s / workers),
        boot_cpu_s=float(boot_cpu_s),
        boot_wait_s=float(boot_wait_s),
        stop_s=mean(lambda trace: stopping_s(trace) / workers),
    )


def _records(trace: Trace) -> Array:
    """The trace's rows about its batches, which the caller has checked that it has."""
    assert trace.made is not None
    return trace.made


def _settled(trace: Trace, burst: int) -> Array:
    """Drops each worker's slow first batches, if others remain."""
    made = _records(trace)
    later: Array = made[made["batch"] >= burst * trace.slow_batches]
    return (later if len(later) else made)[-_KEPT:]


def _drifts(trace: Trace, made: Array) -> bool:
    """Whether even the quickest batch of one part of the epoch is much slower than another's."""
    if trace.parts is None:
        return False
    parts = trace.parts[made["batch"]]
    seconds = made["end_s"] - made["start_s"] - made["queued_s"]
    quickest = [seconds[parts == part].min() for part in np.unique(parts)]
    has_enough_batches = len(made) >= 2 * len(quickest)
    return has_enough_batches and bool(max(quickest) > 1.5 * min(quickest) + 2e-3)


def _is_throttled(made: Array, wait_s: Array, workers: int) -> bool:
    """Whether the long waits come from a limit that all workers share, such as on bandwidth.

    A rare slow sample holds up one worker. A limit holds up all of them at the same moments.
    """
    usual_s = np.quantile(wait_s, _USUAL_QUANTILE)
    long = made[wait_s > 2 * usual_s + np.median(made["cpu_s"]) + _LEAST_STALL_S][-200:]
    if workers < 2 or len(long) < 3 * workers:
        return False
    # For each long wait, count the long waits that were under way at its middle.
    middles = (long["start_s"] + long["end_s"])[:, None] / 2
    at_once = ((long["start_s"] < middles) & (middles < long["end_s"])).sum(axis=1)
    return bool(np.mean(at_once >= max(2, 0.75 * workers)) > 0.8)


def _levelled(by_rank: Sequence[Array]) -> tuple[Array, Array]:
    """Splits the batches' times into what all ranks share, and each rank's constant extra.

    That way one stall does not mark a rank as slow.
    """
    usual = np.array([np.quantile(values, _USUAL_QUANTILE) for values in by_rank])
    slower = usual - usual.min()
    level = np.concatenate([values - extra for values, extra in zip(by_rank, slower, strict=True)])
    return np.maximum(0.0, level), slower


def _receiving(traces: Sequence[Trace], workers: int, cpu_s: float) -> tuple[float, float]:
    """Measures how long a batch takes to arrive once both it and the training process are ready.

    Returns that time from an idle worker, and what is added if the worker is busy with its next
    batch, since it then holds the GIL that sending needs.
    """
    seconds = []
    busy = []
    for trace in traces:
        every = _records(trace)
        made = every[(every["batch"] > 0) & (every["batch"] < len(trace.arrived_s))]
        ready = np.maximum(made["end_s"], trace.stepped_s[made["batch"] - 1])
        arrived = trace.arrived_s[made["batch"]]
        seconds.append(arrived - ready)
        # A worker was busy if it spent most of that time making its next batches.
        working = np.zeros(len(made), bool)
        for worker in np.unique(made["worker"]) if workers else ():
            mine = made["worker"] == worker
            making_s = _making_between(every[every["worker"] == worker], ready[mine], arrived[mine])
            working[mine] = making_s > (arrived - ready)[mine] / 2
        busy.append(working)
    taken = np.maximum(0.0, np.concatenate(seconds))
    from_busy = np.concatenate(busy)
    if not len(taken):
        return 0.0, 0.0
    usual = float(np.median(taken))
    idle = float(np.median(taken[~from_busy])) if (~from_busy).sum() > 2 else min(usual, 2 * cpu_s)
    if not from_busy.any():
        return usual, 0.0
    slow = float(np.median(taken[from_busy]))
    return min(idle, slow), max(0.0, slow - idle)


def _making_between(own: Array, starts: Array, ends: Array) -> Array:
    """How long the worker with the rows `own` was making batches, within each stretch of time."""
    lengths = own["end_s"] - own["start_s"]
    total_s = lengths.cumsum()
    times = np.column_stack([own["start_s"], own["end_s"]]).ravel()
    made_by_then_s = np.column_stack([total_s - lengths, total_s]).ravel()
    at_starts, at_ends = np.interp([starts, ends], times, made_by_then_s)
    return np.asarray(at_ends - at_starts)


def _between_s(made: Array, workers: int) -> float:
    """A worker's CPU time for each batch, outside the making of it."""
    gaps = []
    for worker in range(workers):
        own = made[made["worker"] == worker]
        each = np.diff(own["total_cpu_s"]) / np.maximum(1, np.diff(own["batch"]) / workers)
        gaps.append(each - (own["cpu_s"] + own["pool_cpu_s"])[:-1])
    every = np.concatenate(gaps)
    return float(np.median(every)) if len(every) else 0.0


def _boots(trace: Trace, workers: int) -> Array:
    """For each worker, the CPU and waiting time that its start added."""
    made = _records(trace)
    usual = _settled(trace, workers)
    first = made[np.unique(made["worker"], return_index=True)[1]]
    slow = made[(made["batch"] >= workers) & (made["batch"] < usual["batch"].min())]
    slow = slow[slow["batch"] < workers * trace.slow_batches]

    def excess(cost: Callable[[Array], Array]) -> Array:
        """How much more than usual a worker's first batches cost, in all."""
        usual_s = np.median(cost(usual))
        return np.asarray(cost(first) - usual_s + (cost(slow) - usual_s).sum() / workers)

    # The time before a worker's first batch in which it neither ran nor waited for a core.
    before = first["start_s"] - first["total_cpu_s"] - first["total_queued_s"] - trace.started_s
    cpu = first["total_cpu_s"] + excess(lambda rows: rows["cpu_s"])
    wait = np.maximum(0.0, before) + excess(lambda rows: waited_s(rows, workers))
    return np.stack([cpu, wait], axis=1)
