"""Runs tasks in the user's own rank, and leaves it as it was."""

import copy
import multiprocessing
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from ddp_bench.base.errors import JobFailure
from ddp_bench.base.process.heartbeat import Heartbeat
from ddp_bench.base.process.offsets import unshare_positions
from ddp_bench.base.records.case import Case
from ddp_bench.loader.inspection import attributes, loaders
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks.forked_rank import GatherForwarder, paced_step
from ddp_bench.trials.steps.borrowed import BorrowedStep
from ddp_bench.trials.steps.step import Step

T = TypeVar("T")


class OwnRank:
    """Runs tasks in the user's own process, without touching their dataset or sampler.

    Only workers read the dataset, and indices come from a copy of the sampler.
    """

    def __init__(
        self,
        loader: Loader,
        case: Case,
        rank: int,
        size: int,
        scratch: Path,
        heartbeat: Heartbeat,
        step: Callable[[Any], Any] | None,
        gather: Callable[[Any], list[Any]],
    ) -> None:
        self._loader = loader
        self._case = case
        self.is_running = False
        relay = GatherForwarder(rank, size, gather)
        real = BorrowedStep(step) if step else None

        def build_step(case: Case, device: torch.device) -> Step:
            return real or paced_step(case, relay)

        device = real.device if real else torch.device("cpu")
        self._rank = Rank(relay, device, scratch, heartbeat, build_step)

    def run(self, task: Callable[[Rank], T], guard: Callable[[], None]) -> T:
        """Runs the task, and afterwards puts back the warnings, the start method and the device."""
        rank = self._rank
        self._rank.guard = guard
        self.is_running = True
        with ExitStack() as stack:
            stack.callback(setattr, self, "is_running", False)
            stack.enter_context(warnings.catch_warnings())
            if multiprocessing.get_start_method(allow_none=True) is None:  # a worker would fix it
                stack.callback(multiprocessing.set_start_method, None, force=True)
            if rank.device.type == "cuda":  # the pin thread uses the current device
                stack.enter_context(torch.cuda.device(rank.device))
            rank.state(self._case, lambda: _detached(self._loader))
            return task(rank)


@dataclass(frozen=True)
class _OwnFiles:
    """A `worker_init_fn` that keeps the worker from moving the rank's file positions."""

    users: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        unshare_positions()
        if self.users:
            self.users(worker)


def _detached(loader: Loader) -> Loader:
    """A copy whose samplers and generator can be drawn from without moving the user's."""
    datasets = {id(dataset): dataset for dataset in attributes.nested_datasets(loader.dataset)}
    parts = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
    try:
        parts = copy.deepcopy(parts, datasets)
    except Exception as error:
        raise JobFailure(
            f"The sampler cannot be copied ({one_line(error)}), and drawing from it would change "
            "the training: give step_time in place of step.",
            status="unsafe",
        ) from error
    return loaders.altered(loader, worker_init_fn=_OwnFiles(loader.worker_init_fn), **parts)
