"""The warnings of a sweep or a tuning. Each function yields one if a figure may be wrong for its
reason."""

from collections.abc import Iterator, Sequence

from ddp_bench.base import units
from ddp_bench.base.records.loader_spec import RankInfo
from ddp_bench.base.records.profile import Profile
from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.base.telemetry.usage import other_load_warning

_WIDE = 0.15  # an interval is wide if its upper end is this share above the rate


def other_load(observations: Sequence[Observation], place: RankInfo) -> Iterator[Notice]:
    """Warns if other programs kept the cores busy during the runs."""
    seconds = sum(seen.seconds for seen in observations)
    cores = sum((seen.other_cores or 0.0) * seen.seconds for seen in observations) / (seconds or 1)
    if message := other_load_warning(cores, place):
        yield Notice(kind="other_load", message=message)


def wide_interval(pick: Trial) -> Iterator[Notice]:
    """Warns if the pick's rate is too noisy to rank close settings."""
    if pick.interval and pick.samples_per_s and pick.interval[1] > (1 + _WIDE) * pick.samples_per_s:
        yield Notice(
            kind="wide_interval",
            message=f"The interval for {pick.dataset} on {units.count(pick.world_size, 'rank')} is "
            f"wider than ±{_WIDE:.0%}, so close settings may be "
            "in the wrong order. Measure again on a quiet machine, or with a larger --budget.",
        )


def unsettled(pick: Trial) -> Iterator[Notice]:
    """Warns if new workers were still speeding up when they were timed."""
    if (share := max((seen.unsettled or 0.0 for seen in pick.observations), default=0.0)) > 0.05:
        yield Notice(
            kind="slow_start",
            message=f"New workers of {pick.dataset} were still getting faster when time ran out, "
            f"so the rate may be up to {units.share(share)} higher, as its interval shows. "
            "Measure again with a larger budget.",
        )


def bound_workers(worker_cores: int | None, place: RankInfo) -> Iterator[Notice]:
    """Warns if the workers, or the whole rank, may use fewer cores than the job has."""
    if worker_cores and worker_cores < len(place.affinity):
        yield Notice(
            kind="affinity",
            message=f"Workers are bound to {units.count(worker_cores, 'core')} of the rank's "
            f"{len(place.affinity)}. Unless that is meant, check OMP_PROC_BIND, KMP_AFFINITY and "
            "worker_init_fn.",
        )
    elif len(place.affinity) < place.granted_cores:
        yield Notice(
            kind="affinity",
            message=f"A rank and its workers are bound to {len(place.affinity)} of the job's "
            f"{place.granted_cores:g} cores. Unless that is meant, check OMP_PROC_BIND, "
            "KMP_AFFINITY and srun's --cpu-bind.",
        )


def thread_pools(profile: Profile | None) -> Iterator[Notice]:
    """Warns if threads inside the workers use much of their CPU time."""
    if profile and profile.workers and profile.pool_share > 0.2:
        yield Notice(
            kind="thread_pools",
            message=f"Thread pools inside the workers use {units.share(profile.pool_share)} of "
            "their CPU time, and compete with other workers. Limit them: cv2.setNumThreads(0), "
            "OMP_NUM_THREADS=1.",
        )


def page_cache(dataset: str, size: int | None, place: RankInfo) -> Iterator[Notice]:
    """Warns if the dataset is small enough to have been read from memory."""
    if size is not None and size < place.memory_available:
        yield Notice(
            kind="page_cache",
            message=f"{dataset} ({units.size(size)}) fits in the page cache, so its figures are "
            "for warm reads. If your real data does not fit, use --page-cache cold.",
        )


def drifting_cost(dataset: str, profile: Profile | None) -> Iterator[Notice]:
    """Warns if batches cost more in one part of the epoch than in another."""
    if profile and profile.drifts:
        yield Notice(
            kind="drifting_cost",
            message=f"The cost of a batch of {dataset} changes along the epoch. The figures are "
            "from four places in it, so the rate is a rough one.",
        )


def dataset_cache(dataset: str, rehearsed: bool) -> Notice:
    """Warns of a dataset that caches its samples.

    `rehearsed` says that a second epoch was timed.
    """
    measured = (
        "Where the epoch was short enough, they were measured on a second epoch."
        if rehearsed
        else "An epoch was too long to read first, so their figures are for an empty cache."
    )
    return Notice(
        kind="dataset_cache",
        message=f"{dataset} caches what it has read in the process that read it. Only zero "
        f"workers and persistent workers keep that cache between epochs. {measured}",
    )
