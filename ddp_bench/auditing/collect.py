"""Gathering one rank's evidence. Every read is made in a child process that is then thrown away,
so each starts from the same state and the caller's dataset and generators are untouched."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.auditing.conditions import epoch_takers, seed_globals, unshare_counters
from ddp_bench.auditing.evidence import Pass, RankEvidence, Stream, unchecked
from ddp_bench.auditing.read_indices import read_draws
from ddp_bench.auditing.read_samples import read_again_and_again, read_steps
from ddp_bench.auditing.read_stream import read_stream
from ddp_bench.data.attributes import held_handles, stale_epoch
from ddp_bench.errors import JobFailure
from ddp_bench.process.isolate import run_isolated
from ddp_bench.schema.audit import Kind, Unchecked

T = TypeVar("T")

STREAM_SAMPLES, STREAM_S = 100_000, 10.0
GLIMPSE_SAMPLES, GLIMPSE_S = 256, 1.0
MAX_READS = 7  # child processes, one after another
SAMPLE_KINDS: tuple[Kind, ...] = ("same_augmentation", "nondeterministic", "imbalance")
SPLIT_KINDS: tuple[Kind, ...] = ("overlap", "padding", "missing", "uneven_steps")


@dataclass
class Collector:
    loader: DataLoader[Any]
    timeout_s: float  # for each read
    twin: DataLoader[Any] | None = None  # built again from the same seed, for the second run
    tick: Callable[[], None] = lambda: None
    gaps: list[Unchecked] = field(default_factory=list)

    def collect(self) -> RankEvidence:
        """Does not raise when the loader does: the other ranks are waiting for an answer."""
        loader = self.loader
        evidence = RankEvidence(
            dataset=type(loader.dataset).__name__,
            num_workers=loader.num_workers,
            out_of_order=loader.num_workers > 1 and not getattr(loader, "in_order", True),
        )
        if type(loader).__iter__ is not DataLoader.__iter__:
            reason = f"what {type(loader).__name__}.__iter__ adds to the loader was not run."
            self.gaps += unchecked(reason, *SPLIT_KINDS)
        try:
            if isinstance(loader.dataset, IterableDataset):
                evidence = self._stream(evidence)
            else:
                evidence = self._indexed(evidence)
        except JobFailure as failure:
            return replace(evidence, failure=failure.reason)
        stale = loader.persistent_workers and self._attempt(
            lambda: self._run(lambda copy: stale_epoch(copy.dataset)), "stale_epoch"
        )
        return replace(evidence, stale_epoch=bool(stale), unchecked=tuple(self.gaps))

    def _indexed(self, evidence: RankEvidence) -> RankEvidence:
        draws = self._run(read_draws)
        evidence = replace(evidence, draws=draws)
        if not len(draws.indices):
            self.gaps += unchecked("a rank has no samples.", *SAMPLE_KINDS)
            return evidence
        if self._would_consume(*SAMPLE_KINDS):
            return evidence
        rereads = self._attempt(
            lambda: self._run(lambda copy: read_again_and_again(copy, draws)), *SAMPLE_KINDS
        )
        if rereads is None:
            return evidence
        seeded = self._twice(lambda copy: read_steps(copy, len(draws.batch_sizes)))
        return replace(evidence, rereads=rereads, seeded=seeded)

    def _stream(self, evidence: RankEvidence) -> RankEvidence:
        kinds: tuple[Kind, ...] = ("same_order", "worker_duplicates", "idle_workers")
        if self._would_consume(*SPLIT_KINDS, *kinds, *SAMPLE_KINDS):
            return evidence
        workers, seconds = self.loader.num_workers, min(STREAM_S, self.timeout_s / 3)

        def whole(workers: int, seconds: float) -> Stream:
            return self._run(lambda copy: read_stream(copy, workers, STREAM_SAMPLES, seconds))

        def glimpse(copy: DataLoader[Any], epoch: int = 0) -> Pass:
            return read_stream(copy, workers, GLIMPSE_SAMPLES, GLIMPSE_S, epoch).natural

        stream = whole(workers, seconds)
        seeded = self._twice(glimpse)
        other_seed = self._attempt(lambda: self._run(glimpse, seed=2), "overlap")
        stream = replace(stream, other_seed=other_seed)
        if epoch_takers(self.loader):
            # An order that a new seed changes is not stuck, so the seed moves on too.
            later = self._attempt(lambda: self._run(lambda c: glimpse(c, 1), seed=2), "same_order")
            stream = replace(stream, next_epoch=later)
        if workers > 1 and stream.complete:
            alone = self._attempt(lambda: whole(1, seconds), "worker_duplicates")
            if alone and alone.complete:
                stream = replace(stream, one_worker_size=len(alone.workers))
        return replace(evidence, stream=stream, seeded=seeded)

    def _twice(self, read: Callable[[DataLoader[Any]], Pass]) -> tuple[Pass, Pass] | None:
        return self._attempt(
            lambda: (self._run(read, seed=1), self._run(read, seed=1, loader=self.twin)),
            "nondeterministic",
            "imbalance",
        )

    def _would_consume(self, *kinds: Kind) -> bool:
        if handles := held_handles(self.loader.dataset):
            reason = f"reading would disturb {handles[0]}; open it on first use in each process."
            self.gaps += unchecked(reason, *kinds)
        return bool(handles)

    def _attempt(self, read: Callable[[], T], *kinds: Kind) -> T | None:
        try:
            return read()
        except JobFailure as failure:
            self.gaps += unchecked(f"reading samples failed: {failure.reason}", *kinds)
            return None

    def _run(
        self,
        read: Callable[[DataLoader[Any]], T],
        seed: int | None = None,
        loader: DataLoader[Any] | None = None,
    ) -> T:
        copy, state = self.loader if loader is None else loader, random.getstate()

        def task() -> T:
            random.setstate(state)  # Python reseeds it in a forked child
            if seed is not None:
                seed_globals(seed)
            unshare_counters(copy)
            return read(copy)

        self.tick()
        return run_isolated(task, self.timeout_s)
