"""`autotune` on Linux: the ranks agree on the request, probe their data, and then confirm a cached
answer or measure. A cache hit has to be quick, so what only measuring needs is imported late."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.loader_spec import LoaderSpec, RankInfo
from ddp_bench.base.records.run import Notice
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.loader.safety.describe import described
from ddp_bench.loader.safety.memory_budget import DEFAULT_SHARE
from ddp_bench.results.store import cache as tuning_cache
from ddp_bench.trials.engine import cache_check
from ddp_bench.trials.engine.answers import Answer, as_given, with_notices
from ddp_bench.trials.engine.request import TuningRequest
from ddp_bench.trials.ranks.before_init import join_by_launcher, local_ranks
from ddp_bench.trials.ranks.control_group import ControlGroup

_LEAST_BUDGET_TO_SPAWN_S = 25.0
_MOST_WAIT_S = 10.0  # for ranks that may never call, before the process group is up


def tune_in_job(
    make_request: Callable[[], TuningRequest], budget_s: float, group: Any, cache: bool
) -> tuple[TuningRequest, Answer, str | None]:
    """Tunes this rank's loader together with the other ranks.

    Returns this rank's request, the answer, and where the answer came from. That last is None on
    every rank but the one that logs.
    """
    # Before the process group is up, the ranks may still find each other through their launcher.
    early = join_by_launcher(min(_MOST_WAIT_S, budget_s / 4))
    try:
        ranks = early or ControlGroup.join(group, budget_s, "autotune")
    except JobFailure as absent:  # raised on every rank, the late one too
        own = make_request()
        notice = Notice(kind="not_tuned", message=absent.reason)
        return own, as_given(own, 1, notice), "kept"
    with closing(ranks):
        sharing = 1 if early else local_ranks()
        place = _share_of(this_rank(), sharing)

        def terms_of(request: TuningRequest) -> tuple[str | None, dict[str, Any], int]:
            """What this rank tells the others: its cache key, fixed arguments and memory limit."""
            key = request.key(sharing) if cache else None
            if request.max_memory:
                return key, request.fixed, request.max_memory // sharing
            return key, request.fixed, int(DEFAULT_SHARE * place.memory_available)

        own, told = ranks.agree(make_request, terms_of, budget_s)
        deadline = time.monotonic() + budget_s
        keys, fixed, limits = zip(*told, strict=True)
        request = replace(own.holding(_merged(fixed)), max_memory=min(limits))
        notices = [*_conflicts(fixed), *_alone(sharing)]
        answer, source = _answer(request, ranks, place, TuningRequest.joint_key(keys), deadline)
        return own, with_notices(answer, notices), None if ranks.rank else source


def _answer(
    request: TuningRequest, ranks: ControlGroup, place: RankInfo, key: str | None, deadline: float
) -> tuple[Answer, str]:
    """Returns the cached answer if it still holds, or else measures one. It says which."""
    if why := next(filter(None, ranks.gather(request.fixed_settings)), None):
        message = f"{why} To tune it, pass its Dataset and arguments before it is built."
        return as_given(request, ranks.size, Notice(kind="not_tuned", message=message)), "kept"
    can_spawn = key is not None and deadline - time.monotonic() > _LEAST_BUDGET_TO_SPAWN_S
    loader, spec = described(request.loader, place, can_spawn)  # the cache needs samples' costs
    request = replace(request, loader=loader)
    specs = ranks.gather(spec)
    cached = ranks.gather(tuning_cache.recall(key) if key and not ranks.rank else None)[0]
    one_reader = request.single_reader is not None and ranks.size > 1
    readers: Sequence[LoaderSpec] = specs[:1] if one_reader else specs
    if cached and cache_check.still_holds(cached, request, readers, ranks):
        return cached, "from the cache"
    from ddp_bench.trials.engine.autotuning import measure_and_pick
    from ddp_bench.trials.engine.single_reader import tune_single_reader

    tune = tune_single_reader if one_reader else measure_and_pick
    answer, settled = tune(request, ranks, deadline)
    if key and settled and not ranks.rank:
        tuning_cache.remember(key, {**answer, "evidence": cache_check.evidence(readers)})
    return answer, "tuned"


def _merged(fixed: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The arguments that any rank holds fixed. Where the ranks differ, it takes the least."""
    names = {name for held in fixed for name in held}
    merged = {name: min(held[name] for held in fixed if name in held) for name in sorted(names)}
    if merged.get("num_workers") == 0:
        return {name: merged[name] for name in merged.keys() & {"num_workers", "pin_memory"}}
    return merged


def _conflicts(fixed: Sequence[dict[str, Any]]) -> list[Notice]:
    """Warns if the ranks hold an argument at different values."""
    for name, least in _merged(fixed).items():
        if any(held.get(name, least) != least for held in fixed):
            message = (
                f"The ranks hold {name} at different values. Each keeps its own, and {least} was "
                "measured."
            )
            return [Notice(kind="ranks_differ", message=message)]
    return []


def _share_of(place: RankInfo, sharing: int) -> RankInfo:
    """A rank's part of its node, where it cannot reach the others that share it."""
    cores = place.cores / sharing
    with suppress(OSError):
        if place.affinity < os.sched_getaffinity(os.getppid()):  # bound to cores of its own
            cores = place.cores
    return replace(
        place,
        cores=cores,
        quotas=tuple((name, quota / sharing) for name, quota in place.quotas),
        memory_available=place.memory_available // sharing,
        shm_available=place.shm_available // sharing,
    )


def _alone(sharing: int) -> list[Notice]:
    """Warns if this rank had to tune without the others on its node."""
    message = (
        f"This rank tuned alone, for 1/{sharing} of the node's cores and memory. Call autotune on "
        "every rank after init_process_group, so that they measure together."
    )
    return [Notice(kind="no_process_group", message=message)] if sharing > 1 else []
