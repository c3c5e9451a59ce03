"""The settings that a running job may be given: those that keep its data, and fit every rank."""

import math
import resource
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.process.launchers import ranks_on_node
from ddp_bench.base.records.loader_spec import LoaderSpec, RankInfo
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.limits import shm_spare
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.safety.memory_budget import MemoryBudget

_FILES_PER_WORKER = 4  # the descriptors that the rank holds for each worker


@dataclass(frozen=True)
class RankLimits:
    """What one rank knows that limits a loader's settings."""

    spec: LoaderSpec
    ranks_on_node: int
    why_workers_fixed: str | None  # why the worker count may not change, as a sentence
    may_draw_ahead: bool  # its sampler may be read further ahead than the script's own queue
    shm_spare_bytes: int
    queued_batches: int  # when `shm_spare_bytes` was read
    batch_bytes: int
    batch_tensors: int
    worker_bytes: int  # the peak of the memory that a worker does not share
    start_cpu_s: float  # the CPU time to start a worker; 0 if workers are forked


def rank_limits(spec: LoaderSpec, control: LoaderControl, batch_bytes: int) -> RankLimits:
    """This rank's limits, with the memory that is free now."""
    return RankLimits(
        spec=replace(spec, place=this_rank()),
        ranks_on_node=ranks_on_node() or 1,
        why_workers_fixed=control.why_workers_fixed,
        may_draw_ahead=control.may_draw_ahead,
        shm_spare_bytes=shm_spare(),
        queued_batches=control.running.queued_batches,
        batch_bytes=batch_bytes,
        batch_tensors=control.batch_tensors,
        worker_bytes=control.worker_peak_bytes,
        start_cpu_s=0.0 if spec.start_method == "fork" else control.worker_start_cpu_s,
    )


def cores_of(ranks: Sequence[RankLimits]) -> tuple[float, int]:
    """Each rank's cores, and how many ranks share them.

    A node's ranks that were not heard from are taken to be like those that were.
    """
    by_host = defaultdict[str, list[RankLimits]](list)
    for rank in ranks:
        by_host[rank.spec.place.host].append(rank)

    def places(heard: list[RankLimits]) -> list[RankInfo]:
        count = max(len(heard), *(rank.ranks_on_node for rank in heard))
        return [heard[n % len(heard)].spec.place for n in range(count)]

    return min(cores_per_rank(places(heard)) for heard in by_host.values())


def most_workers_worth_starting(
    ranks: Sequence[RankLimits], given: Settings, reading: JobReading, epoch_batches: int | None
) -> float:
    """A bound on workers that are not forked, which take seconds of CPU time to start.

    Unless they persist, they start again in each epoch. Starting more of them may take at most half
    of the time that the epoch now waits.
    """
    start_cpu_s = max(rank.start_cpu_s for rank in ranks)
    if given.persistent_workers or not (epoch_batches and start_cpu_s):
        return math.inf
    waited_s = reading.wait * epoch_batches / reading.rate
    return reading.settings.num_workers + waited_s / 2 * reading.resources.cores / start_cpu_s


def budget_of(ranks: Sequence[RankLimits], max_memory: int | None) -> MemoryBudget:
    """The memory budget for these ranks, with the sizes of the batches and workers seen."""
    budget = MemoryBudget([rank.spec for rank in ranks], max_memory, _most_on_a_node(ranks))
    batch_bytes = max(rank.batch_bytes for rank in ranks)
    budget.learn_sizes(batch_bytes, batch_bytes, max(rank.worker_bytes for rank in ranks))
    return budget


def space_of(
    ranks: Sequence[RankLimits],
    given: Settings,
    now: Settings,
    max_memory: int | None,
    most_workers: float = math.inf,
) -> Space:
    """The settings that the job may go to from `now`. The script's own are `given`."""
    budget = budget_of(ranks, max_memory)
    on_a_node = _most_on_a_node(ranks)
    tensors = max(rank.batch_tensors for rank in ranks)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] / 2
    most_queued = given.queued_batches
    if all(rank.may_draw_ahead for rank in ranks):
        # What is not spare in /dev/shm is left for the job's other loaders.
        fitting = (
            rank.queued_batches + rank.shm_spare_bytes // max(1, on_a_node * rank.batch_bytes)
            for rank in ranks
        )
        most_queued = max(most_queued, min(fitting))

    def allows(settings: Settings) -> bool:
        if not 1 <= settings.num_workers <= most_workers:
            return False
        if settings.fits_within(now) or settings.fits_within(given):
            return True
        files = settings.queued_batches * tensors + _FILES_PER_WORKER * settings.num_workers
        has_room = settings.queued_batches <= most_queued and files <= most_files
        return has_room and not budget.lacks(settings)

    held = ["persistent_workers", "pin_memory"]
    if any(rank.why_workers_fixed for rank in ranks):
        held += ["num_workers", "prefetch_factor"]
    return Space(cores_of(ranks)[0], {name: given[name] for name in held}, allows=allows)


def _most_on_a_node(ranks: Sequence[RankLimits]) -> int:
    """The number of ranks on the fullest node."""
    hosts = [rank.spec.place.host for rank in ranks]
    return max(*map(hosts.count, hosts), *(rank.ranks_on_node for rank in ranks))
