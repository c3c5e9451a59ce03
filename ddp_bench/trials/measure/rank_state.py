"""What a rank keeps between timed runs: its loader, its step, and its link to the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from ddp_bench.base.process import fork_server
from ddp_bench.base.process.heartbeat import Heartbeat, Phase
from ddp_bench.base.records.case import Case
from ddp_bench.loader.inspection import attributes, loaders, wrappers
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.trials.datasets.sources import Maker, build_loader, open_source
from ddp_bench.trials.measure.cursor import Cursor
from ddp_bench.trials.steps.build import build_step
from ddp_bench.trials.steps.step import Step

T = TypeVar("T")


class Communicator(Protocol):
    """How a rank reaches the other ranks."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""


@dataclass
class LoaderState:
    """A rank's loader for one case, and what is kept of it between runs."""

    original: Loader
    is_users: bool  # the user gave a DataLoader, with settings of its own
    # Batches to replay through a real step, each with the number of its samples.
    sample_batches: list[tuple[Any, int]] = field(default_factory=list)

    @cached_property
    def loader(self) -> Loader:
        return wrappers.restartable(self.original)

    @cached_property
    def cursor(self) -> Cursor:
        return Cursor(self.loader)

    @cached_property
    def in_process(self) -> Loader:
        """A copy for reading without workers, so that later workers inherit nothing that it
        opened."""
        return loaders.altered(self.loader, dataset=attributes.private_copy(self.loader.dataset))

    @cached_property
    def files(self) -> list[str]:
        return list(dict.fromkeys(attributes.files_of(self.loader.dataset)))


class RankState:
    """Holds a rank's loader and step between timed runs.

    It keeps one of each at a time, so that finished cases hold no memory. A rank is one of three
    kinds of process:

    - One that runs only our own code, as in a `sweep`. It alone has `has_script` False.
    - A process of the user's script that no longer trains: a fork made by `autotune`, or a command
      that we have taken over.
    - The user's own training process, where `autotune` needs the real step. It alone has a `guard`.
      Only workers may then read the dataset. The guard is called while the loop waits for them,
      and raises to end the trial.
    """

    def __init__(
        self,
        group: Communicator,
        device: torch.device,
        scratch: Path,
        heartbeat: Heartbeat,
        build: Callable[[Case, torch.device], Step] = build_step,
        guard: Callable[[], None] | None = None,
        has_script: bool = True,
    ) -> None:
        self.rank = group.rank
        self.world_size = group.size
        self.device = device
        self.scratch = scratch
        self.heartbeat = heartbeat
        self.guard = guard
        self._group = group
        self._build = build
        self._has_script = has_script
        self._has_fork_server = False
        self._kept: dict[str, tuple[object, Any]] = {}

    def prepare_workers(self, loader: Loader) -> None:
        """Starts the fork server, if the loader needs one, so that its start is not timed."""
        if self._has_fork_server or loaders.start_method(loader) != "forkserver":
            return

        def meanwhile() -> None:
            # A fork server imports the user's script, which may take long and is no hang.
            if self._has_script:
                self.tick()
            if self.guard:
                self.guard()

        if not self._has_script:  # so have it import what a script would have imported
            parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
            fork_server.preload_modules_of(part for _, part in attributes.held(parts))
        self.tick()
        fork_server.start(meanwhile)
        self._has_fork_server = True
        self.tick()

    def checksum(self, case: Case) -> str | None:
        return self.step(case).checksum()

    def tick(self) -> None:
        """Tells the hang detector that this rank is making progress."""
        self.heartbeat.tick()

    def gather(self, value: T) -> list[T]:
        self.heartbeat.tick(Phase.WAITING)
        values = self._group.gather(value)
        self.tick()
        return values

    def state(self, case: Case, make: Maker | None = None) -> LoaderState:
        """The case's loader, which is built on first use.

        `make` builds the dataset or loader, where the case's name for it does not.
        """
        variant = case.variant

        def build() -> LoaderState:
            opened = make or (lambda: open_source(case.dataset, variant.pipeline))
            source = self._keep("source", (case.dataset, variant.pipeline), opened)
            loader = build_loader(source, case, self.rank, self.world_size)
            return LoaderState(loader, isinstance(wrappers.unwrap(source), DataLoader))

        # The key holds all that `build_loader` reads from the case.
        choices = variant.sampler, variant.batch_size, variant.parallel, variant.pipeline
        return self._keep("loader", (case.dataset, case.batch_size, *choices), build)

    def loader(self, case: Case) -> Loader:
        return self.state(case).loader

    def step(self, case: Case) -> Step:
        """The case's step, which is built on first use."""
        # An emulated step's length may follow the batch size, and a user's loader has its own.
        own_size = self.loader(case).batch_size
        if case.step.kind == "emulated" and own_size:
            case = case.model_copy(update={"batch_size": own_size})
        return self._keep("step", case, lambda: self._build(case, self.device))

    def forget_data(self) -> None:
        """Has the next call build the dataset again."""
        for slot in ("source", "loader"):
            self._kept.pop(slot, None)

    def _keep(self, slot: str, key: object, build: Callable[[], T]) -> T:
        """The object in a slot.

        If it was built for another `key`, it is dropped and built again.
        """
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)
            self.tick()
            self._kept[slot] = key, build()
            self.tick()
        kept: T = self._kept[slot][1]
        return kept
