"""The settings that are safe for the data and fit the machine, on every rank."""

import math
import os
import resource
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_bench.engine.memory_budget import MemoryBudget
from ddp_bench.schema.loader_spec import DatasetFacts, LoaderSpec
from ddp_bench.schema.settings import Settings
from ddp_bench.search.space import Space
from ddp_bench.telemetry.sharing import cores_per_rank
from ddp_bench.telemetry.usage import this_rank
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.pinning import trains_on_gpu

_FILES_PER_WORKER = 4
_SLOW_READ_S = 0.1  # a batch this slow is not worth making even once without workers
_FIRST_WORKERS, _GUESSED_STEP_S = 8, 0.02


@dataclass(frozen=True)
class RankLimits:
    spec: LoaderSpec
    holds_workers: str | None  # why their number must stay as it is, as a sentence
    holds_depth: str | None  # why the queue must not deepen
    may_pin: bool
    batch_bytes: int
    batch_tensors: int


def rank_limits(control: LoaderControl, stock: str | None, batch_bytes: int) -> RankLimits:
    """`stock` says why the loader keeps torch's own iterator, if it does."""
    check, given = control.check, control.given
    facts = (check and check.facts) or DatasetFacts()
    holds_workers = stock or control.objection()
    holds_depth = control.sampler_effect
    if holds_workers and (given.persistent_workers or not given.num_workers):
        holds_depth = holds_workers  # after a break, these workers would have read further
    spec = LoaderSpec(
        place=this_rank(),
        own_settings=given,
        batch_size=control.loader.batch_size,
        epoch_batches=None,
        samples=None,
        stream=bool(stock),
        start_method=control.context().get_start_method(),
        needs_workers=False,
        stale_epoch=False,
        facts=facts,
    )
    return RankLimits(
        spec=spec,
        holds_workers=holds_workers,
        holds_depth=holds_depth,
        may_pin=not stock and trains_on_gpu(),
        batch_bytes=batch_bytes,
        batch_tensors=control.batch_tensors,
    )


def cores_of(ranks: Sequence[RankLimits], alone: bool) -> tuple[float, int]:
    """Each rank's cores, and how many ranks share them. `alone`: the others cannot be asked."""
    return cores_per_rank([rank.spec.place for rank in ranks] * _unseen_ranks(alone))


def space_of(
    ranks: Sequence[RankLimits], alone: bool, given: Settings, now: Settings, max_memory: int | None
) -> Space:
    budget = MemoryBudget([rank.spec for rank in ranks], max_memory, _unseen_ranks(alone))
    batch_bytes = max(rank.batch_bytes for rank in ranks)
    budget.learn_sizes(batch_bytes, batch_bytes)
    tensors = max(rank.batch_tensors for rank in ranks)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] / 2
    holds_depth = any(rank.holds_depth for rank in ranks)

    readable_here = all(rank.spec.facts.reread_s and not rank.spec.facts.opens for rank in ranks)

    def allows(settings: Settings) -> bool:
        if holds_depth and settings.queued_batches > (given.queued_batches or 2):
            return False
        if not settings.num_workers:
            return not now.num_workers or (not given.num_workers and readable_here)
        if (
            settings.num_workers <= now.num_workers
            and settings.queued_batches <= now.queued_batches
        ):
            return True
        files = settings.queued_batches * tensors + _FILES_PER_WORKER * settings.num_workers
        return files <= most_files and not budget.lacks(settings)

    fixed: dict[str, int | None] = {"persistent_workers": given.persistent_workers}
    if any(rank.holds_workers for rank in ranks):
        fixed["num_workers"] = given.num_workers
    may_pin = all(rank.may_pin for rank in ranks)
    if not may_pin:
        fixed["pin_memory"] = given.pin_memory
    return Space(cores_of(ranks, alone)[0], fixed, pin=may_pin, allows=allows)


def first_workers(control: LoaderControl, max_memory: int | None) -> Settings | None:
    """For a loader with no workers: those to begin with, if reading in the training process would
    be slow, or might open something that later workers would inherit."""
    check, given = control.check, control.given
    if not (check and check.facts and control.stateless):
        return None
    facts, slow_s = check.facts, max([check.batch_s, *check.facts.read_s[:1]])
    if not facts.opens and slow_s < _SLOW_READ_S and (facts.reread_s or facts.error):
        return None
    space = space_of(
        [rank_limits(control, None, check.batch_bytes)], True, given, given, max_memory
    )
    wanted = math.ceil(check.batch_s / _GUESSED_STEP_S) or 2
    counts = range(1, 1 + int(min(_FIRST_WORKERS, max(2, space.cores), wanted)))
    return max(space.at(counts, [2]), key=lambda settings: settings.cost, default=None)


def _unseen_ranks(alone: bool) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if alone else 1
