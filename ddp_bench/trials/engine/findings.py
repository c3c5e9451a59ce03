"""What is said of a case once its setting has been picked: the diagnosis and the warnings."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import TYPE_CHECKING

from ddp_bench.analysis.diagnosis.advice import diagnose
from ddp_bench.analysis.diagnosis.cache_advice import Room
from ddp_bench.analysis.diagnosis.padding import with_padding
from ddp_bench.analysis.search.evidence import full_load_cost
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.run import Breakdown, Diagnosis, Notice
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets import imagenet_plan
from ddp_bench.trials.engine import warnings
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.trial_runner import TrialRunner

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

_MAKING_IS_THE_LIMIT = ("cpu", "io", "stalls", "straggler")  # the bottlenecks that stacks explain
# So much of the budget must be left to sample the stacks, and to look at the dataset's files.
_TIME_TO_BREAK_DOWN_S = 2.0
_TIME_TO_WEIGH_S = 1.0
_FORK_GRACE_S = 1.5  # what the fork that samples may take besides, for its start and its last batch
_FILES_LISTED = 20_000  # the most of a dataset's files that are looked for
_FILES_WEIGHED = 100  # the most whose sizes are read


def diagnosis(evaluator: Evaluator, pick: Trial, sample_s: float = 1.0) -> Diagnosis:
    """Diagnoses the picked trial. If making batches is the limit, it samples for `sample_s`."""
    runner = evaluator.runner
    breakdown = _sampled_breakdown(runner, pick, sample_s) or Breakdown()
    warm_runs = runner.measurements[1:]  # the first run met cold caches
    profiles = [seen.profile for seen in warm_runs if seen.profile]
    resources = replace(runner.resources, full_load_cost=full_load_cost(profiles))
    own = [seen for seen in runner.measurements if seen.window.settings == pick.settings]
    if active := max((seen.active_workers or 0 for seen in own), default=0):
        resources = replace(resources, active_workers=active)
    profile = evaluator.trials.profile(pick.settings) or runner.profile()
    room = room_of(runner)
    spec = runner.specs[0]
    diagnosis = diagnose(pick, profile, resources, runner.ceiling, breakdown, room, spec)
    return with_padding(diagnosis, pick)


def _sampled_breakdown(runner: TrialRunner, pick: Trial, seconds: float) -> Breakdown | None:
    """Where a batch's time goes on the slowest rank. None if that is of no use, or unknown."""
    may_fork = not runner.specs[0].asks_for_spawn
    has_time = runner.time_left() > _TIME_TO_BREAK_DOWN_S
    if not (pick.bottleneck in _MAKING_IS_THE_LIMIT and may_fork and has_time):
        return None
    case = runner.case
    slowest = pick.straggler_rank or 0
    with suppress(JobFailure):
        by_rank = runner.call(lambda rank: _break_down(rank, case, seconds, slowest), reads=True)
        return next(filter(None, by_rank), None)
    return None


def room_of(runner: TrialRunner) -> Room:
    """What the dataset has to cache, and the free memory, for the advice on the decoded cache."""
    spec = runner.specs[0]
    samples = imagenet_plan.FILES if runner.case.dataset == "imagenet-style" else spec.samples
    return Room(None if spec.stream else samples, spec.place.memory_available)


def notices(evaluator: Evaluator, pick: Trial) -> Iterator[Notice]:
    """All the warnings about a case and its picked trial."""
    runner = evaluator.runner
    case = runner.case
    place = runner.specs[0].place
    measurements = runner.measurements
    yield from warnings.other_load([seen.observation for seen in measurements], place)
    yield from warnings.unsettled(pick)
    yield from warnings.wide_interval(pick)
    allowed = min((seen.worker_cores for seen in measurements if seen.worker_cores), default=None)
    yield from warnings.bound_workers(allowed, place)
    yield from warnings.thread_pools(runner.profile())
    yield from warnings.drifting_cost(case.dataset, runner.profile())
    if runner.dataset_has_cache:
        yield warnings.dataset_cache(case.dataset, any(m.window.rehearse for m in measurements))
    if runner.why_uneven:
        yield Notice(kind="uneven_steps", message=runner.why_uneven)
    yield from runner.safety.notices(pick.settings)
    reads_copies = case.variant.pipeline == "resized"
    if case.page_cache == "warm" and not reads_copies and runner.time_left() > _TIME_TO_WEIGH_S:
        with suppress(JobFailure):
            size = runner.call(lambda rank: _file_bytes(rank, case))[0]
            yield from warnings.page_cache(case.dataset, size, place)


# The two tasks below run on a rank. They import their modules there, since those need torch, which
# the command's own process does without.


def _break_down(rank: Rank, case: Case, seconds: float, on_rank: int) -> Breakdown | None:
    """Samples where a batch's time goes, in a fork of the rank `on_rank`.

    Other ranks do nothing.
    """
    from ddp_bench.base.process.isolate import run_isolated
    from ddp_bench.trials.measure.breakdown import break_down

    if rank.rank == on_rank:
        loader = rank.state(case).in_process
        with suppress(RuntimeError, ValueError):  # the figures stand without it
            return run_isolated(
                lambda: break_down(loader, seconds, rank.tick), seconds + _FORK_GRACE_S
            )
    return None


def _file_bytes(rank: Rank, case: Case) -> int | None:
    """Roughly, the size of the dataset's files, where it names them."""
    from ddp_bench.loader.inspection.attributes import files_of

    if rank.rank:
        return None
    dataset = rank.loader(case).dataset
    listed = list(itertools.islice(files_of(dataset), _FILES_LISTED))
    files = list(dict.fromkeys(listed))  # several samples may name one file
    some = files[:: len(files) // _FILES_WEIGHED + 1]
    if not (sizes := [os.path.getsize(file) for file in some if os.path.isfile(file)]):
        return None
    count = len(files)
    if len(listed) == _FILES_LISTED and isinstance(dataset, Sized):
        # The listing was cut short, so the rest of the samples are taken to be like these.
        count = max(count, count * len(dataset) // len(listed))
    return sum(sizes) * count // len(sizes)
