"""From the ranks' traces of one run to the epoch that a long training run would get.

A run that was cut short after M batches has a real start and a steady part. An epoch of N batches
takes that run's time, and N - M times the steady time per batch. docs/method.md has the reasoning.
"""

from collections.abc import Sequence

import numpy as np

from ddp_bench.analysis.estimates.steady import backlog_saving_s, steady_batch_s
from ddp_bench.analysis.estimates.timer import wait_histogram
from ddp_bench.analysis.estimates.tokens import TokenSums, token_counts
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.tokens import TokenCounts
from ddp_bench.base.records.trace import Array, Trace
from ddp_bench.base.records.trial import Observation, RankTimeline

_TIMELINE_BATCHES = 48


def estimate(
    traces: Sequence[Trace],
    specs: Sequence[LoaderSpec],
    workers: int,
    length: int | None,
    device_s: float | None = None,
) -> Observation:
    """Turns the ranks' traces of one run into the figures of a whole epoch.

    `length` is the epoch's number of batches, where that is known. `device_s` is a real device's
    own time for one step. In the arrays here, a row is a rank and a column is a step.
    """
    batches = min(len(t.arrived_s) for t in traces)
    whole = not any(t.cut_short for t in traces)
    lead = traces[0].lead if traces[0].lead < batches else 0
    arrived = np.array([trace.arrived_s[:batches] for trace in traces])
    stepped = np.array([trace.stepped_s[:batches] for trace in traces])
    in_step = stepped - arrived
    done = stepped.max(axis=0)
    waits = np.maximum(0.0, arrived - np.pad(stepped, ((0, 0), (1, 0)))[:, :-1])
    # A step's own time begins once the last rank has its batch.
    own_step = np.maximum(0.0, done - np.maximum(arrived.max(axis=0), np.pad(done, (1, 0))[:-1]))
    sharing = _grouped(traces, [(spec.place.host, spec.place.affinity) for spec in specs])
    steady_s = max(steady_batch_s(group, lead, batches) for group in sharing)
    seconds = max(trace.ended_s for trace in traces)
    sampler_s = max(trace.sampler_s for trace in traces)

    # The epoch is the run itself, counted `once`, and `more` steady batches.
    once = 1.0
    more = 0.0
    run_s = seconds + sampler_s
    if not whole and length is None:  # as far as we know it never ends, so its start weighs nothing
        once = 0.0
        more = float(batches)
    elif not whole:
        more = float(max(0, (length or 0) - batches))
        saved_s = min(backlog_saving_s(trace, lead, steady_s) for trace in traces)
        run_s += max(map(stopping_s, traces)) - min(saved_s, more * steady_s)
    epoch_s = once * run_s + more * steady_s
    steps = once * batches + more

    def over_epoch(per_step: Array) -> Array:
        """Extends figures for each step to their sum over the whole epoch."""
        steady = np.minimum(steady_s, per_step[..., lead:].mean(axis=-1))
        return np.asarray(np.minimum(epoch_s, once * per_step.sum(axis=-1) + more * steady))

    # The device's busy time, and each rank's wait for data.
    emulated = [trace.busy_s[:batches] for trace in traces if trace.busy_s is not None]
    busy_s = float(np.max(emulated, axis=0).mean()) * steps if emulated else None
    wait_s = epoch_s - over_epoch(in_step)
    if device_s is not None:  # while a GPU still works, the host's wait for data costs nothing
        busy_s = min(epoch_s, device_s * steps)
        wait_s = np.minimum(wait_s, epoch_s - busy_s)
    nvml = _mean([trace.nvml_utilization for trace in traces])
    if nvml is not None and not whole:
        # NVML was read during the steady stretch only, so spread its busy time over the epoch.
        timed_s = float(done[-1] - (done[lead - 1] if lead else 0.0)) / (batches - lead)
        nvml = min(1.0, nvml * timed_s * steps / epoch_s)
    samples = sum(trace.samples for trace in traces)
    nodes = _grouped(traces, [spec.place.host for spec in specs])
    return Observation(
        whole=whole,
        batches=batches,
        samples=samples,
        seconds=seconds,
        steady_batch_s=steady_s,
        start_s=float(arrived[:, 0].max()) + sampler_s,
        cpu_s=sum(map(_used_cpu_s, traces)),
        epoch_samples=samples * steps / batches,
        epoch_s=epoch_s,
        wait_s=tuple(wait_s.tolist()),
        step_s=float(over_epoch(own_step)),
        busy_s=busy_s,
        wait_histogram=wait_histogram(waits if whole else waits[:, lead:]),
        loader_load=_load(traces, workers, steady_s),
        other_cores=max(map(_other_cores, nodes)),
        pss_bytes=_pss_bytes(nodes),
        shm_bytes=max(trace.shm_bytes for trace in traces) if workers else None,
        gpu_memory_bytes=max(trace.gpu_memory_bytes or 0 for trace in traces) or None,
        nvml_utilization=nvml,
        token_counts=_token_counts(traces, batches, specs[0].epoch_batches),
        all_reduce_s=_mean([t.all_reduce_s and t.all_reduce_s / batches for t in traces]),
    )


def _token_counts(
    traces: Sequence[Trace], batches: int, epoch_batches: int | None
) -> TokenCounts | None:
    """Adds up the tokens and padding in the batches that were stepped on."""
    made = [t.made[t.made["batch"] < batches] for t in traces if t.made is not None]
    if not made:
        return None
    sums = TokenSums.of(np.concatenate(made))
    return token_counts(sums, batches * len(traces), made, epoch_batches)


def stopping_s(trace: Trace) -> float:
    """Estimates the time to stop the workers at an epoch's end.

    A run that was cut short does not show it. Ending a worker takes about the CPU time of forking
    it, since both go by the size of the process, but workers end side by side.
    """
    if not trace.cut_short:
        return float(trace.ended_s - trace.stepped_s[-1])
    if trace.start_cpu_s is None or trace.made is None or not len(trace.made):
        return trace.started_s
    together = min(len(set(trace.made["worker"])), int(trace.made["cores"].max()))
    return trace.start_cpu_s / max(1, together)


def timeline(traces: Sequence[Trace]) -> tuple[RankTimeline, ...]:
    """When each rank got and finished its first batches, for the report's plot."""
    return tuple(
        RankTimeline(
            arrived_s=tuple(trace.arrived_s[:_TIMELINE_BATCHES].round(5).tolist()),
            stepped_s=tuple(trace.stepped_s[:_TIMELINE_BATCHES].round(5).tolist()),
        )
        for trace in traces
    )


def _used_cpu_s(trace: Trace) -> float:
    """The CPU time of a rank and its workers, without the batches that no step took."""
    if trace.made is None or not trace.cut_short:
        return trace.cpu_s
    unused = trace.made[trace.made["batch"] >= len(trace.arrived_s)]
    return max(0.0, trace.cpu_s - float((unused["cpu_s"] + unused["pool_cpu_s"]).sum()))


def _load(traces: Sequence[Trace], workers: int, steady_s: float) -> float | None:
    """The share of their time in which the workers of the busiest rank were making batches."""
    tables = [trace.made for trace in traces if trace.made is not None and len(trace.made)]
    if not (workers and tables):
        return None
    making = max(np.mean(made["end_s"] - made["start_s"] - made["queued_s"]) for made in tables)
    return min(1.0, float(making) / (workers * steady_s))


def _grouped(traces: Sequence[Trace], keys: Sequence[object]) -> list[list[Trace]]:
    """Groups the traces that have equal keys."""
    groups: dict[object, list[Trace]] = {}
    for trace, key in zip(traces, keys, strict=True):
        groups.setdefault(key, []).append(trace)
    return list(groups.values())


def _other_cores(node: Sequence[Trace]) -> float:
    """The number of cores that other programs kept busy on a node."""
    ours = sum(trace.cpu_s for trace in node)
    return max(0.0, min((trace.host_cpu_s - ours) / trace.host_s for trace in node))


def _pss_bytes(nodes: Sequence[Sequence[Trace]]) -> int | None:
    """The memory of the ranks and workers on the fullest node."""
    if any(trace.memory is None for node in nodes for trace in node):
        return None
    return max(sum(trace.memory.pss_bytes for trace in node if trace.memory) for node in nodes)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
