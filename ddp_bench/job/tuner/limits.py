"""The settings that are safe for the data and fit the machine, on every rank."""

import math
import resource
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.records.loader_spec import DatasetFacts, LoaderSpec, RankInfo
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.pinning import trains_on_gpu
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy

_FILES_PER_WORKER = 4
_PRELOADED_CPU_S, _IMPORTING_CPU_S = 0.2, 2.0


@dataclass(frozen=True)
class RankLimits:
    spec: LoaderSpec
    ranks_on_node: int
    why_workers_fixed: str | None  # as a sentence
    may_pin: bool
    batch_bytes: int
    batch_tensors: int
    start_cpu_s: float  # of a worker that is not forked


def rank_limits(
    control: LoaderControl, why_stock: str | None, batch_bytes: int, ranks_on_node: int
) -> RankLimits:
    """`why_stock` says why the loader keeps torch's own iterator, if it does."""
    spec = LoaderSpec(
        place=this_rank(),
        own_settings=control.given,
        start_method=control.start_method,
        fixed_settings=why_stock,
        may_draw_ahead=control.may_draw_ahead,
        facts=control.check.facts if control.check else DatasetFacts(),
    )
    return RankLimits(
        spec=spec,
        ranks_on_node=ranks_on_node,
        why_workers_fixed=why_stock or control.objection,
        may_pin=not why_stock and trains_on_gpu(),
        batch_bytes=batch_bytes,
        batch_tensors=control.batch_tensors,
        start_cpu_s=_start_cpu_s(control),
    )


def _start_cpu_s(control: LoaderControl) -> float:
    """Until a worker has started, a guess. From Python 3.14 a fork server imports the script once
    for all workers."""
    if control.start_method == "fork":
        return 0.0
    preloaded = control.start_method == "forkserver" and sys.version_info >= (3, 14)
    return control.start_cpu_s or (_PRELOADED_CPU_S if preloaded else _IMPORTING_CPU_S)


def cores_of(ranks: Sequence[RankLimits]) -> tuple[float, int]:
    """Each rank's cores, and how many ranks share them. A node's ranks that were not heard from
    are taken to be like those that were."""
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
    """Workers that are not forked take seconds of CPU time to start, in each epoch unless they
    persist. Starting more may take at most half of the time that the epoch now waits."""
    start_cpu_s = max(rank.start_cpu_s for rank in ranks)
    if given.persistent_workers or not (epoch_batches and start_cpu_s):
        return math.inf
    waited_s = reading.wait * epoch_batches / reading.rate
    return reading.settings.num_workers + waited_s / 2 * reading.resources.cores / start_cpu_s


def budget_of(ranks: Sequence[RankLimits], given: Settings, max_memory: int | None) -> MemoryBudget:
    on_node = max(rank.ranks_on_node for rank in ranks)
    budget = MemoryBudget([rank.spec for rank in ranks], max_memory, on_node)
    batch_bytes = max(rank.batch_bytes for rank in ranks)
    budget.learn_sizes(batch_bytes, batch_bytes if given.num_workers else 0)
    return budget


def space_of(
    ranks: Sequence[RankLimits],
    given: Settings,
    now: Settings,
    max_memory: int | None,
    most_workers: float = math.inf,
) -> Space:
    budget = budget_of(ranks, given, max_memory)
    tensors = max(rank.batch_tensors for rank in ranks) if given.num_workers else 0
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] / 2
    policy = SafetyPolicy([rank.spec for rank in ranks], live=True)

    def allows(settings: Settings) -> bool:
        if policy.objection(settings) or settings.num_workers > most_workers:
            return False
        if (
            settings.num_workers <= now.num_workers
            and settings.queued_batches <= now.queued_batches
        ):
            return True
        files = settings.queued_batches * tensors + _FILES_PER_WORKER * settings.num_workers
        return files <= most_files and not budget.lacks(settings)

    fixed: dict[str, int | None] = {"persistent_workers": given.persistent_workers}
    if any(rank.why_workers_fixed for rank in ranks):
        fixed |= {"num_workers": given.num_workers, "prefetch_factor": given.prefetch_factor}
    may_pin = all(rank.may_pin for rank in ranks)
    if given.pin_memory or not may_pin:
        fixed["pin_memory"] = given.pin_memory
    return Space(cores_of(ranks)[0], fixed, pin=may_pin, allows=allows)
