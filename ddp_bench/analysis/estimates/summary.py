"""Combines a setting's observations into its figures. It adds up samples and time, never rates."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ddp_bench.analysis.stats import Scatter, interval
from ddp_bench.base.records.trial import Observation, Percentiles, Trial


def rate_of(observations: Sequence[Observation]) -> float:
    """The samples a second over the observations' epochs together."""
    return sum(seen.epoch_samples for seen in observations) / sum(
        seen.epoch_s for seen in observations
    )


def summarize(
    trial: Trial, observations: Sequence[Observation], pooled: Scatter | None = None
) -> Trial:
    """Returns the trial with every figure worked out from its observations.

    `pooled` is the scatter of the run's other trials, which gives an interval from few runs.
    """
    if not observations:
        return trial
    rate = rate_of(observations)
    epochs_s = sum(seen.epoch_s for seen in observations)
    waits = np.minimum(1.0, np.sum([seen.wait_s for seen in observations], axis=0) / epochs_s)
    busy = [seen.busy_s for seen in observations if seen.busy_s is not None]
    source = "emulated" if trial.step.startswith("emulated") else "cuda-events"
    # Each rank's batches, extrapolated to whole epochs as `step_s` is.
    steps = sum(seen.batches * seen.epoch_samples / seen.samples for seen in observations)
    step_s = sum(seen.step_s for seen in observations) / steps
    cpu_s = sum(seen.cpu_s for seen in observations)
    bounds = interval(rate, [seen.samples_per_s for seen in observations], pooled)
    # A loader that was still speeding up may be faster than measured, so raise the upper bound.
    if unsettled := _mean(seen.unsettled or 0.0 for seen in observations):
        low, high = bounds or (rate, rate)
        bounds = low, high * (1 + unsettled)
    figures = {
        "observations": tuple(observations),
        "samples_per_s": rate,
        "interval": bounds,
        "data_wait": float(waits.mean()),
        "data_wait_by_rank": tuple(waits.tolist()),
        "epoch_start_s": _mean(seen.start_s for seen in observations),
        "batch_wait_s": _percentiles(observations),
        "step_s": step_s if trial.step != "none" else None,
        "cpu_cores": rate * cpu_s / sum(seen.samples for seen in observations),
        "loader_load": _mean(seen.loader_load for seen in observations),
        "gpu_utilization": min(1.0, sum(busy) / epochs_s) if busy else None,
        "utilization_source": source if busy else None,
        "nvml_utilization": _mean(seen.nvml_utilization for seen in observations),
        "peak_memory_bytes": _peak(seen.pss_bytes for seen in observations),
        "peak_shm_bytes": _peak(seen.shm_bytes for seen in observations),
        "gpu_memory_bytes": _peak(seen.gpu_memory_bytes for seen in observations),
        "all_reduce_s": _mean(seen.all_reduce_s for seen in observations),
    }
    return trial.model_copy(update=figures | _token_figures(observations, rate))


def _token_figures(observations: Sequence[Observation], samples_per_s: float) -> dict[str, float]:
    """Works out tokens/s and padding, or nothing if the batches are not token sequences."""
    counted = [(seen.token_counts, seen.samples) for seen in observations if seen.token_counts]
    if not counted:
        return {}
    tokens = sum(counts.tokens for counts, _ in counted)
    return {
        "tokens_per_s": samples_per_s * tokens / sum(samples for _, samples in counted),
        "padding": 1 - tokens / sum(counts.positions for counts, _ in counted),
    }


def _percentiles(observations: Sequence[Observation]) -> Percentiles | None:
    """Reads the percentiles of the wait for a batch from the observations' histograms."""
    counts = sum((Counter(seen.wait_histogram) for seen in observations), Counter[int]())
    if not counts:
        return None
    bins = sorted(counts)
    shares = np.cumsum([counts[bin_] for bin_ in bins]) / counts.total()
    # A bin is a twentieth of a decade, counted from 1 microsecond.
    p50, p90, p99 = (10 ** (bins[at] / 20) / 1e6 for at in shares.searchsorted([0.5, 0.9, 0.99]))
    return Percentiles(p50=p50, p90=p90, p99=p99)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
