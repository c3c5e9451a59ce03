"""One process of the job, and what it keeps between calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from ddp_bench.data import attributes, loaders
from ddp_bench.data.loaders import Loader
from ddp_bench.datasets.sources import Maker, build_loader, open_source
from ddp_bench.measure.cursor import Cursor
from ddp_bench.process.heartbeat import Heartbeat, Phase
from ddp_bench.schema.case import Case
from ddp_bench.workloads.build import build_step
from ddp_bench.workloads.step import Step

T = TypeVar("T")


class Group(Protocol):
    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""


@dataclass
class LoaderState:
    """A rank's loader for one case."""

    loader: Loader
    is_users: bool
    sample_batch: tuple[Any, int] | None = None  # a batch, and the samples in it

    @cached_property
    def cursor(self) -> Cursor:
        return Cursor(self.loader)

    @cached_property
    def in_process(self) -> Loader:
        """For reading without workers."""
        return loaders.altered(self.loader, dataset=attributes.private_copy(self.loader.dataset))

    @cached_property
    def files(self) -> list[str]:
        return list(dict.fromkeys(attributes.files_of(self.loader.dataset)))


class Rank:
    """Keeps one dataset and one step at a time, so that finished cases hold no memory."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        scratch: Path,
        heartbeat: Heartbeat,
        build: Callable[[Case, torch.device], Step] = build_step,
    ) -> None:
        self.rank, self.world_size = group.rank, group.size
        self.device, self.scratch, self.heartbeat = device, scratch, heartbeat
        self._group, self._build = group, build
        self._kept: dict[str, tuple[object, Any]] = {}

    def tick(self) -> None:
        self.heartbeat.tick()

    def gather(self, value: T) -> list[T]:
        self.heartbeat.tick(Phase.WAITING)
        values = self._group.gather(value)
        self.tick()
        return values

    def feed(self, case: Case, make: Maker | None = None) -> LoaderState:
        def build() -> LoaderState:
            source = self._keep("source", case.dataset, make or (lambda: open_source(case.dataset)))
            loader = build_loader(source, case, self.rank, self.world_size)
            return LoaderState(loader, is_users=isinstance(source, DataLoader))

        variant = case.variant
        key = case.dataset, case.batch_size, variant.sampler, variant.batch_size, variant.parallel
        return self._keep("feed", key, build)

    def loader(self, case: Case) -> Loader:
        return self.feed(case).loader

    def step(self, case: Case) -> Step:
        own_size = self.loader(case).batch_size
        if case.step.kind == "emulated" and own_size:
            case = case.model_copy(update={"batch_size": own_size})
        return self._keep("step", case, lambda: self._build(case, self.device))

    def forget(self) -> None:
        self._kept.clear()

    def _keep(self, slot: str, key: object, build: Callable[[], T]) -> T:
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)
            self.tick()
            self._kept[slot] = key, build()
            self.tick()
        kept: T = self._kept[slot][1]
        return kept
