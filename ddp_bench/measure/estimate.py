"""From the ranks' traces of one run to the epoch that a long training run would get.

A run cut short at M batches has a real start and a real end, so an epoch of N batches takes that
run's time, and N - M times the steady time per batch. docs/method.md has the reasoning.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.trace import Array, Trace
from ddp_bench.schema.trial import Observation, RankTimeline

_TIMELINE_BATCHES = 48


def estimate(
    traces: Sequence[Trace],
    pipelines: Sequence[LoaderSpec],
    workers: int,
    whole: bool,
    length: int | None,
) -> Observation:
    """`length` is the real epoch's, in batches, where that is known."""
    batches = min(len(trace.arrived_s) for trace in traces)
    arrived = np.array([trace.arrived_s[:batches] for trace in traces])
    stepped = np.array([trace.stepped_s[:batches] for trace in traces])
    waits = np.maximum(0.0, arrived - np.pad(stepped, ((0, 0), (1, 0)))[:, :-1])
    done = np.max([_done(trace)[:batches] for trace in traces], axis=0)
    seconds = max(trace.ended_s for trace in traces)

    burst = max(workers, 1)
    lead = burst + batches % burst if batches >= 2 * burst else 0  # leaves whole bursts
    consumed_s = (done[-1] - (done[lead - 1] if lead else 0.0)) / (batches - lead)
    steady_s = max(float(consumed_s), _production_s(traces, workers))

    if whole:
        run, more = 1.0, 0.0
    elif length is None:  # as far as we know it never ends, so its start weighs nothing
        run, more = 0.0, float(batches)
    else:
        run, more = 1.0, float(max(0, length - batches))
    scale = run + more / batches
    sampler_s = max(trace.sampler_s for trace in traces)
    steady_waits = np.maximum(0.0, steady_s - (stepped - arrived)[:, lead:].mean(axis=1))
    run_waits = seconds + sampler_s - (stepped - arrived).sum(axis=1)
    began = np.maximum(arrived.max(axis=0), np.pad(done, (1, 0))[:-1])
    samples = sum(trace.samples for trace in traces)
    nodes = _nodes(traces, pipelines)
    return Observation(
        whole=whole,
        batches=batches,
        samples=samples,
        seconds=seconds,
        steady_batch_s=steady_s,
        start_s=float(arrived[:, 0].max()) + sampler_s,
        cpu_s=sum(trace.cpu_s for trace in traces),
        epoch_samples=samples * scale,
        epoch_s=run * (seconds + sampler_s) + more * steady_s,
        wait_s=tuple(map(float, run * run_waits + more * steady_waits)),
        step_s=float(np.maximum(0.0, done - began).sum()) * scale,
        busy_s=None if (busy := _busy_s(traces, batches)) is None else busy * scale,
        wait_histogram=_histogram(waits if whole else waits[:, lead:]),
        loader_load=_load(traces, workers, steady_s),
        other_cores=max(map(_other_cores, nodes)),
        pss_bytes=_pss_bytes(nodes),
        shm_bytes=max(trace.shm_bytes for trace in traces) if workers else None,
        gpu_memory_bytes=max(trace.gpu_memory_bytes or 0 for trace in traces) or None,
        nvml_utilization=_mean([trace.nvml_utilization for trace in traces]),
        all_reduce_s=_mean([t.all_reduce_s and t.all_reduce_s / batches for t in traces]),
    )


def timeline(traces: Sequence[Trace]) -> tuple[RankTimeline, ...]:
    return tuple(
        RankTimeline(
            arrived_s=tuple(trace.arrived_s[:_TIMELINE_BATCHES].round(5).tolist()),
            stepped_s=tuple(trace.stepped_s[:_TIMELINE_BATCHES].round(5).tolist()),
        )
        for trace in traces
    )


def _done(trace: Trace) -> Array:
    """When each step ended. A GPU's may end long after the call that queued it has returned."""
    if trace.busy_s is None or len(trace.busy_s) != len(trace.arrived_s):
        return trace.stepped_s
    total = np.cumsum(trace.busy_s)
    on_device = total + np.maximum.accumulate(trace.arrived_s - (total - trace.busy_s))
    done: Array = np.maximum(trace.stepped_s, on_device)
    return done


def _production_s(traces: Sequence[Trace], workers: int) -> float:
    """The time per batch while every worker was under way, counting the batches at either edge
    only in part. Arrivals alone would credit the window with work done before it began."""
    tables = [t.made for t in traces if t.made is not None and len(t.made) >= len(t.arrived_s)]
    if workers < 2 or len(tables) < len(traces):
        return 0.0
    ends = [made["end_s"][made["worker"] == worker] for made in tables for worker in range(workers)]
    if min(map(len, ends)) < 2:
        return 0.0
    first, last = max(end[0] for end in ends), min(end[-1] for end in ends)
    made = np.concatenate(tables)
    lengths = np.maximum(made["end_s"] - made["start_s"], 1e-9)
    inside = np.minimum(made["end_s"], last) - np.maximum(made["start_s"], first)
    batches = float((np.maximum(inside, 0.0) / lengths).sum()) / len(traces)
    return float(last - first) / batches if batches >= max(workers, len(tables[0]) / 3) / 2 else 0.0


def _busy_s(traces: Sequence[Trace], batches: int) -> float | None:
    busy = [trace.busy_s[:batches] for trace in traces if trace.busy_s is not None]
    if not busy:
        return None
    # On a GPU, waiting in the all-reduce looks busy: only the last rank to arrive shows the truth.
    on_gpu = traces[0].gpu_memory_bytes is not None
    return float((np.min(busy, axis=0) if on_gpu else np.max(busy, axis=0)).sum())


def _load(traces: Sequence[Trace], workers: int, steady_s: float) -> float | None:
    tables = [trace.made for trace in traces if trace.made is not None and len(trace.made)]
    if not (workers and tables):
        return None
    making = max(np.mean(made["end_s"] - made["start_s"] - made["queued_s"]) for made in tables)
    return min(1.0, float(making) / (workers * steady_s))


def _histogram(waits: Array) -> dict[int, int]:
    bins = np.rint(20 * np.log10(np.maximum(waits * 1e6, 1.0))).astype(int)
    return dict(Counter(bins.ravel().tolist()))


def _nodes(traces: Sequence[Trace], pipelines: Sequence[LoaderSpec]) -> list[list[Trace]]:
    nodes: dict[str, list[Trace]] = {}
    for trace, pipeline in zip(traces, pipelines, strict=True):
        nodes.setdefault(pipeline.place.host, []).append(trace)
    return list(nodes.values())


def _other_cores(node: Sequence[Trace]) -> float:
    ours = sum(trace.cpu_s for trace in node)
    return max(0.0, min((trace.host_cpu_s - ours) / trace.host_s for trace in node))


def _pss_bytes(nodes: Sequence[Sequence[Trace]]) -> int | None:
    if any(trace.memory is None for node in nodes for trace in node):
        return None
    return max(sum(trace.memory.pss_bytes for trace in node if trace.memory) for node in nodes)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
