"""The time that a GPU spends on a step's own work, found once with no loader running.

A pair of CUDA events around a step will not do: it includes every gap in which the device waits
for the host. On an H200 such pairs read 98% where NVML read 44%.
"""

from collections.abc import Iterable

import torch

from ddp_bench.trials.steps.step import Replay

_NVML_S = 1.5  # the driver averages over up to a second
_PROFILED_S = 0.15  # reading a profile takes many times as long as recording it


def by_nvml(replay: Replay) -> float | None:
    """The GPU's time for a step, from NVML's utilization. None under MIG.

    It serves only a single rank, since NVML counts a wait in NCCL as work.
    """
    trace = replay(_NVML_S)
    if not trace.nvml_utilization:
        return None
    return trace.nvml_utilization * trace.ended_s / len(trace.arrived_s)


def by_profiler(replay: Replay, devices: int) -> float | None:
    """The GPU's time for a step, from its kernels and copies but NCCL's. All ranks must call it."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        steps = len(replay(_PROFILED_S).arrived_s)
    spans: dict[int, list[tuple[float, float]]] = {}
    for event in profiler.events() or ():
        on_device = event.device_type.name == "CUDA"
        if on_device and not event.is_user_annotation and "nccl" not in event.name.lower():
            spans.setdefault(event.device_index, []).append(
                (event.time_range.start / 1e6, event.time_range.end / 1e6)
            )
    seconds = sum(map(covered_s, spans.values())) / devices / steps
    return seconds or None


def covered_s(spans: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one span runs, since kernels on several streams overlap."""
    total = 0.0
    covered_until = float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
