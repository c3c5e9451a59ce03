"""From the ranks' traces of one run to what its batches cost."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.analysis.estimates.estimate import stopping_s
from ddp_bench.base.records.profile import Profile
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Array, Trace, idle_s, waited_s

_KEPT = 2000  # batches
_LEAST_STALL_S = 0.005
_COPIED_BYTES_PER_S = 5e8  # at the least, into fresh shared memory


def profile_of(traces: Sequence[Trace], settings: Settings) -> Profile | None:
    """The costs seen in one run. None if the loader bypasses its collate function, where we time
    batches."""
    if any(trace.made is None or not len(trace.made) for trace in traces):
        return None
    workers = settings.num_workers
    tables = [_settled(trace, max(workers, 1)) for trace in traces]
    rows = np.concatenate(tables)
    processes = workers * len(traces)

    def mean(measure: Callable[[Trace], float]) -> float:
        return max(0.0, float(np.mean([measure(trace) for trace in traces])))

    # Of a worker's other threads, one pickles batches: as much as that can explain is handoff.
    receive_cpu_s = mean(lambda trace: trace.receive_cpu_s / len(trace.arrived_s))
    pickling_s = 2 * receive_cpu_s + traces[0].batch_bytes / _COPIED_BYTES_PER_S if workers else 0.0
    pickling_s = min(pickling_s, float(rows["pool_cpu_s"].mean()))

    def serial_cpu(made: Array) -> Array:
        helped = np.maximum(0.0, np.minimum(idle_s(made), made["pool_cpu_s"]) - pickling_s)
        return np.asarray(made["cpu_s"] - made["collate_s"] + helped)

    cpu, slower_cpu = _levelled([serial_cpu(made) for made in tables])
    wait, slower_wait = _levelled([waited_s(made, processes) for made in tables])
    everything = rows["cpu_s"] + rows["pool_cpu_s"] - rows["collate_s"]
    receive_s, receive_busy_s = _receiving(traces, workers, receive_cpu_s)
    draw_s = mean(lambda trace: trace.draws_s / len(trace.arrived_s))
    profile = Profile(
        workers=workers,
        cpu_s=cpu,
        wait_s=wait,
        slower_cpu_s=slower_cpu,
        slower_wait_s=slower_wait,
        queued_s=float(rows["queued_s"].mean()),
        side_cpu_s=max(0.0, float((everything - serial_cpu(rows)).mean()) - pickling_s),
        pool_share=float((rows["pool_cpu_s"].mean() - pickling_s) / max(everything.mean(), 1e-3)),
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
    return len(made) >= 2 * len(quickest) and bool(max(quickest) > 1.5 * min(quickest) + 2e-3)


def _is_throttled(made: Array, wait_s: Array, workers: int) -> bool:
    """Whether the long waits come from a limit that all workers share, such as on bandwidth.

    A rare slow sample holds up one worker. A limit holds up all of them at the same moments.
    """
    usual_s = np.quantile(wait_s, 0.3)
    long = made[wait_s > 2 * usual_s + np.median(made["cpu_s"]) + _LEAST_STALL_S][-200:]
    if workers < 2 or len(long) < 3 * workers:
        return False
    middles = (long["start_s"] + long["end_s"])[:, None] / 2
    at_once = ((long["start_s"] < middles) & (middles < long["end_s"])).sum(axis=1)
    return bool(np.mean(at_once >= max(2, 0.75 * workers)) > 0.8)


def _levelled(by_rank: Sequence[Array]) -> tuple[Array, Array]:
    """Splits off what a rank always takes longer, so that one stall does not mark it as slow."""
    usual = np.array([np.quantile(values, 0.3) for values in by_rank])
    slower = usual - usual.min()
    level = np.concatenate([values - extra for values, extra in zip(by_rank, slower, strict=True)])
    return np.maximum(0.0, level), slower


def _receiving(traces: Sequence[Trace], workers: int, cpu_s: float) -> tuple[float, float]:
    """From when both a batch and the training process were ready, until it was in hand: from an
    idle worker, and what a busy one adds."""
    seconds = []
    busy = []
    for trace in traces:
        every = _records(trace)
        made = every[(every["batch"] > 0) & (every["batch"] < len(trace.arrived_s))]
        ready = np.maximum(made["end_s"], trace.stepped_s[made["batch"] - 1])
        seconds.append(trace.arrived_s[made["batch"]] - ready)
        working = np.zeros(len(made), bool)
        for worker in range(workers):
            own = every[every["worker"] == worker]
            mine = made["worker"] == worker
            next_up = own["end_s"].searchsorted(ready[mine], "right")
            starts = np.append(own["start_s"], np.inf)[next_up]
            working[mine] = starts < trace.arrived_s[made["batch"][mine]]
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


def _between_s(made: Array, workers: int) -> float:
    """A worker's CPU time for each batch, outside the making of it."""
    gaps = []
    for worker in range(workers):
        own = made[made["worker"] == worker]
        each = np.diff(own["total_cpu_s"]) / np.maximum(1, np.diff(own["batch"]) / workers)
        gaps.append(each - (own["cpu_s"] + own["pool_cpu_s"])[:-1])
    return float(np.median(every)) if len(every := np.concatenate(gaps)) else 0.0


def _boots(trace: Trace, workers: int) -> Array:
    """For each worker, the CPU and waiting time that its start added."""
    made = _records(trace)
    usual = _settled(trace, workers)
    first = made[np.unique(made["worker"], return_index=True)[1]]
    slow = made[(made["batch"] >= workers) & (made["batch"] < usual["batch"].min())]
    slow = slow[slow["batch"] < workers * trace.slow_batches]

    def excess(cost: Callable[[Array], Array]) -> Array:
        usual_s = np.median(cost(usual))
        return np.asarray(cost(first) - usual_s + (cost(slow) - usual_s).sum() / workers)

    before = first["start_s"] - first["total_cpu_s"] - first["total_queued_s"] - trace.started_s
    cpu = first["total_cpu_s"] + excess(lambda rows: rows["cpu_s"])
    wait = np.maximum(0.0, before) + excess(lambda rows: waited_s(rows, workers))
    return np.stack([cpu, wait], axis=1)
