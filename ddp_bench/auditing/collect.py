"""Gathers one rank's evidence. Every read is made in a disposable child process, so each starts
from the same state, and the caller's dataset and generators are untouched."""

import gc
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ddp_bench import _compat
from ddp_bench.auditing import read_samples, read_stream
from ddp_bench.auditing.conditions import set_epoch_targets, unshare_counters
from ddp_bench.auditing.evidence import Pass, RankEvidence, Stream, unchecked
from ddp_bench.auditing.generators import seed_globals
from ddp_bench.auditing.judge_content import needs_shares
from ddp_bench.auditing.read_indices import read_draws
from ddp_bench.auditing.read_stream import Limit
from ddp_bench.data import loaders, wrappers
from ddp_bench.data.attributes import stale_epoch
from ddp_bench.data.loaders import Loader
from ddp_bench.errors import JobFailure
from ddp_bench.process.isolate import run_isolated
from ddp_bench.safety.probe import probe
from ddp_bench.schema.audit import Kind, Unchecked

T = TypeVar("T")

MAX_READS = 11  # child processes, one after another
_MOST_SAMPLES, _MOST_S = 100_000, 10.0
_GLIMPSE = Limit(samples=256, seconds=1.0)
_SAMPLE_KINDS: tuple[Kind, ...] = ("same_augmentation", "nondeterministic", "imbalance")
_SPLIT_KINDS: tuple[Kind, ...] = ("overlap", "padding", "missing", "uneven_steps")
_STREAM_KINDS: tuple[Kind, ...] = ("same_order", "worker_duplicates", "idle_workers")


class EvidenceCollector:
    """Its methods do not raise when the loader does, since the other ranks wait for an answer."""

    def __init__(
        self,
        loader: Loader,
        timeout_s: float,  # for each read
        *,
        wrapper: Any = None,  # what the user passed, if `loader` was found inside it
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._loader, self._timeout_s, self._tick = wrappers.restartable(loader), timeout_s, tick
        self._limit = Limit(_MOST_SAMPLES, min(_MOST_S, timeout_s / 3))
        self._gaps: list[Unchecked] = []
        # Accelerate gives every rank's shuffle one seed as each epoch starts, and adds no more.
        self._shared_generator = getattr(wrapper, "synchronized_generator", None)
        outer = type(loader if wrapper is None else wrapper)
        stock = outer.__iter__ is DataLoader.__iter__ or "accelerate." in outer.__module__
        if not stock:
            reason = f"what {outer.__name__}.__iter__ adds to the loader was not run."
            self._gaps += unchecked(reason, *_SPLIT_KINDS)

    def collect(self) -> RankEvidence:
        loader = self._loader
        evidence = RankEvidence(
            dataset=type(loader.dataset).__name__,
            num_workers=loader.num_workers,
            out_of_order=loader.num_workers > 1 and not getattr(loader, "in_order", True),
        )
        try:
            evidence = (self._stream if loaders.is_stream(loader) else self._indexed)(evidence)
        except JobFailure as failure:
            return replace(evidence, failure=failure.reason)
        stale = loader.persistent_workers and self._attempt(
            lambda copy: stale_epoch(copy.dataset), "stale_epoch"
        )
        return replace(evidence, stale_epoch=bool(stale), unchecked=tuple(self._gaps))

    def gather(
        self, gather: Callable[[RankEvidence], list[RankEvidence]], single_reader: bool = False
    ) -> list[RankEvidence]:
        """Every rank's evidence. All ranks call this together."""
        mine = replace(self.collect(), single_reader=single_reader)
        ranks = gather(mine)
        return gather(self.with_share(mine)) if needs_shares(ranks) else ranks

    def with_share(self, evidence: RankEvidence) -> RankEvidence:
        """The second round, for map-style datasets that differ between the ranks."""
        assert evidence.draws is not None
        read = partial(read_samples.read_share, draws=evidence.draws, seconds=self._limit.seconds)
        share = self._attempt(read, "overlap")
        return replace(evidence, share=share, unchecked=tuple(self._gaps))

    def _indexed(self, evidence: RankEvidence) -> RankEvidence:
        draws = self._run(read_draws)
        evidence = replace(evidence, draws=draws)
        if not len(draws.indices):
            self._gaps += unchecked("a rank has no samples.", *_SAMPLE_KINDS)
            return evidence
        if not self._can_read(*_SAMPLE_KINDS):
            return evidence
        rereads = self._attempt(partial(read_samples.read_repeatedly, draws=draws), *_SAMPLE_KINDS)
        if rereads is None:
            return evidence
        seeded = self._twice(partial(read_samples.read_steps, steps=len(draws.batch_sizes)))
        return replace(evidence, rereads=rereads, seeded=seeded)

    def _stream(self, evidence: RankEvidence) -> RankEvidence:
        if not self._can_read(*_SPLIT_KINDS, *_STREAM_KINDS, *_SAMPLE_KINDS):
            return evidence
        workers = self._loader.num_workers

        def glimpse(copy: Loader, epoch: int = 0) -> Pass:
            return read_stream.read_stream(copy, workers, _GLIMPSE, epoch).natural

        stream = self._run(partial(read_stream.read_stream, workers=workers, limit=self._limit))
        seeded = self._twice(glimpse)
        stream = replace(stream, other_seed=self._attempt(glimpse, "overlap", seed=2))
        if set_epoch_targets(self._loader):
            # The seed changes too, because an order that follows the global seed is not stuck.
            later = self._attempt(partial(glimpse, epoch=1), "same_order", seed=2)
            stream = replace(stream, next_epoch=later)
        if workers > 1 and stream.complete:
            read_alone = partial(read_stream.read_stream, workers=1, limit=self._limit)
            if (alone := self._attempt(read_alone, "worker_duplicates")) and alone.complete:
                stream = replace(stream, one_worker_size=len(alone.workers))
        if any(stream.generators.values()):
            stream = self._with_randomness(stream)
        return replace(evidence, stream=stream, seeded=seeded)

    def _with_randomness(self, stream: Stream) -> Stream:
        whole = self._attempt(partial(read_stream.read_frozen, limit=self._limit), "overlap")
        again = self._attempt(partial(read_stream.read_frozen, limit=_GLIMPSE), "overlap", seed=2)
        epochs = self._attempt(read_stream.read_epoch_generators, "same_augmentation")
        frozen = (whole, again) if whole and again else None
        return replace(stream, frozen=frozen, epoch_generators=epochs)

    def _can_read(self, *kinds: Kind) -> bool:
        """Whether a child process can read the dataset, without hanging or harming the caller's."""
        self._tick()
        facts, loader = probe(self._loader), self._loader
        if facts.handles:
            reason = (
                f"reading would disturb {facts.handles[0]}; open it on first use in each process."
            )
        elif not facts.fork_problem:
            return True
        elif loader.num_workers and (method := loaders.start_method(loader)) != "fork":
            self._loader = loaders.altered(loader, **{_compat.LOADER_CONTEXT: get_context(method)})
            return True
        else:
            reason = f"the audit reads in a fork. {facts.fork_problem}"
        self._gaps += unchecked(reason, *kinds)
        return False

    def _twice(self, read: Callable[[Loader], Pass]) -> tuple[Pass, Pass] | None:
        kinds: tuple[Kind, ...] = ("nondeterministic", "imbalance")
        first = self._attempt(read, *kinds, seed=1)
        second = first and self._attempt(read, *kinds, seed=1)
        return (first, second) if first and second else None

    def _attempt(
        self, read: Callable[[Loader], T], *kinds: Kind, seed: int | None = None
    ) -> T | None:
        """If the read fails, `kinds` go under "not checked"."""
        try:
            return self._run(read, seed)
        except JobFailure as failure:
            self._gaps += unchecked(f"reading samples failed: {failure.reason}", *kinds)
            return None

    def _run(self, read: Callable[[Loader], T], seed: int | None = None) -> T:
        state = random.getstate()

        def task() -> T:
            random.setstate(state)  # Python reseeds it in a forked child
            if seed is not None:
                seed_globals(seed)
            if self._shared_generator is not None:
                self._shared_generator.manual_seed(seed or 0)
            unshare_counters(self._loader)
            answer = read(self._loader)
            gc.collect()  # ends the workers, and removes the semaphores of spawned ones
            return answer

        self._tick()
        return run_isolated(task, self._timeout_s)
