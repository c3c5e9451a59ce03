"""Gathers one rank's evidence. Every read is made in a disposable child process, so each starts
from the same state, and the caller's dataset and generators are untouched."""

import gc
import random
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.records.audit import Kind, Unchecked
from ddp_bench.checks.audit import read_samples, read_stream
from ddp_bench.checks.audit.conditions import read_batches, unshare_counters
from ddp_bench.checks.audit.evidence import Pass, RankEvidence, Stream, unchecked
from ddp_bench.checks.audit.judge_content import needs_shares
from ddp_bench.checks.audit.read_indices import read_draws
from ddp_bench.checks.audit.read_stream import Limit
from ddp_bench.loader.inspection import loaders, wrappers
from ddp_bench.loader.inspection.as_worker import seed_global_generators
from ddp_bench.loader.inspection.attributes import stale_epoch
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.loader.safety.probe import probe

T = TypeVar("T")

MAX_READS = 12  # the most child processes that one audit of a rank starts, one after another
_MOST_SAMPLES = 100_000  # the most that are read of a stream
_MOST_S = 10.0  # the longest that a stream is read
_GLIMPSE = Limit(samples=256, seconds=1.0)  # a short read of a stream's beginning
_FIRST_BATCHES = Limit(samples=0, seconds=0.0)  # one batch from each worker
# The checks that each kind of read serves. They go under "not checked" if that read fails.
_SAMPLE_KINDS: tuple[Kind, ...] = ("same_augmentation", "nondeterministic", "imbalance")
_SPLIT_KINDS: tuple[Kind, ...] = ("overlap", "padding", "missing", "uneven_steps")
_STREAM_KINDS: tuple[Kind, ...] = ("same_order", "worker_duplicates", "idle_workers")
_ALL_STREAM_KINDS = (*_SPLIT_KINDS, *_STREAM_KINDS, *_SAMPLE_KINDS)
_UNREADABLE = "the data could not be read."
# What people call the dimensions of a device mesh. A dimension's process group takes its name.
_DATA_PARALLEL = re.compile("dp|data|replica|shard", re.IGNORECASE)
_ALL_OF_DATA_PARALLEL = re.compile("mesh_(dp|data|data_parallel)", re.IGNORECASE)
_FORK_ERROR = re.compile(r"\bfork|CUDA")


class EvidenceCollector:
    """Reads one rank's loader in the ways that the audit's checks need.

    Its methods do not raise when the loader does, since the other ranks wait for an answer.
    """

    def __init__(
        self,
        loader: Loader,
        timeout_s: float,  # for each read
        *,
        wrapper: Any = None,  # what the user passed, if `loader` was found inside it
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._loader = wrappers.restartable(loader)
        self._timeout_s = timeout_s
        self._tick = tick
        self._limit = Limit(_MOST_SAMPLES, min(_MOST_S, timeout_s / 3))
        self._gaps: list[Unchecked] = []
        self._unreadable: str | None = None
        self._read_failed = False
        # Accelerate gives every rank's shuffle one seed as each epoch starts, and adds no more.
        self._shared_generator = getattr(wrapper, "synchronized_generator", None)
        outer = type(loader if wrapper is None else wrapper)
        stock = outer.__iter__ is DataLoader.__iter__ or "accelerate." in outer.__module__
        if not stock:
            reason = f"what {outer.__name__}.__iter__ adds to the loader was not run."
            self._gaps += unchecked(reason, *_SPLIT_KINDS)

    def collect(self) -> RankEvidence:
        """This rank's evidence. A check whose read fails is listed as not checked."""
        loader = self._loader
        evidence = RankEvidence(
            dataset=type(loader.dataset).__name__,
            num_workers=loader.num_workers,
            model_groups=_model_groups(),
            out_of_order=loader.num_workers > 1 and not getattr(loader, "in_order", True),
        )
        try:
            add_reads = self._stream if loaders.is_stream(loader) else self._indexed
            evidence = add_reads(evidence)
        except JobFailure as failure:  # of the sampler, or part of the way through a stream
            if not loaders.is_stream(loader) or not self._job_failure(self._limit):
                return replace(evidence, failure=failure.reason)
            self._gaps += unchecked(_UNREADABLE, *_ALL_STREAM_KINDS)
        if self._read_failed:  # the fault may be the job's, or lie in how the audit reads
            self._job_failure(self._limit)
        stale = loader.persistent_workers and self._attempt(
            lambda copy: stale_epoch(copy.dataset), "stale_epoch"
        )
        gaps = tuple(self._gaps)
        unreadable = self._unreadable
        return replace(evidence, stale_epoch=bool(stale), unchecked=gaps, unreadable=unreadable)

    def gather(
        self, gather: Callable[[RankEvidence], list[RankEvidence]], single_reader: bool = False
    ) -> list[RankEvidence]:
        """Every rank's evidence. All ranks call this together."""
        mine = replace(self.collect(), single_reader=single_reader)
        ranks = gather(mine)
        return gather(self.with_share(mine)) if needs_shares(ranks) else ranks

    def with_share(self, evidence: RankEvidence) -> RankEvidence:
        """Adds this rank's samples.

        It is a second round, for datasets that differ between ranks.
        """
        assert evidence.draws is not None
        read = partial(read_samples.read_share, draws=evidence.draws, seconds=self._limit.seconds)
        share = self._attempt(read, "overlap")
        return replace(evidence, share=share, unchecked=tuple(self._gaps))

    def _indexed(self, evidence: RankEvidence) -> RankEvidence:
        """Adds what a map-style loader shows: its indices, and a few samples read repeatedly."""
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
        """Adds what a stream shows: one long read, and glimpses under other seeds and epochs."""
        if not self._can_read(*_ALL_STREAM_KINDS):
            return evidence
        workers = self._loader.num_workers

        def glimpse(copy: Loader, epoch: int = 0) -> Pass:
            return read_stream.read_stream(copy, workers, _GLIMPSE, epoch).natural

        stream = self._run(partial(read_stream.read_stream, workers=workers, limit=self._limit))
        seeded = self._twice(glimpse)
        # The seed changes too, because an order that follows the global seed is not stuck.
        later = self._attempt(partial(glimpse, epoch=1), "overlap", "same_order", seed=2)
        stream = replace(stream, next_epoch=later)
        if workers > 1 and stream.complete:
            read_alone = partial(read_stream.read_stream, workers=1, limit=self._limit)
            if (alone := self._attempt(read_alone, "worker_duplicates")) and alone.complete:
                stream = replace(stream, one_worker_size=len(alone.workers))
        if any(stream.generators.values()):
            stream = self._with_randomness(stream)
        return replace(evidence, stream=stream, seeded=seeded)

    def _with_randomness(self, stream: Stream) -> Stream:
        """Adds the frozen reads, which tell a stream's augmentation from its shuffling."""
        whole = self._attempt(partial(read_stream.read_frozen, limit=self._limit), "overlap")
        read_perturbed = partial(read_stream.read_frozen, limit=_GLIMPSE, perturbed_share=1 / 3)
        again = self._attempt(read_perturbed, "overlap", seed=2)
        epochs = self._attempt(read_stream.read_epoch_generators, "same_augmentation")
        frozen = (whole, again) if whole and again else None
        return replace(stream, frozen=frozen, epoch_generators=epochs)

    def _can_read(self, *kinds: Kind) -> bool:
        """Whether a child process can read the data, without harming the caller's. If not, `kinds`
        go under "not checked"."""
        self._tick()
        facts = probe(self._loader)
        loader = self._loader
        if facts.handles:
            reason = (
                f"reading would disturb {facts.handles[0]}; open it on first use in each process."
            )
        elif facts.fork_problem and not loader.num_workers:
            reason = f"the audit reads in a fork. {facts.fork_problem}"
        else:
            if facts.fork_problem:  # the job has it too, if its workers are forked
                context = get_context(loaders.start_method(loader))
                self._loader = loaders.altered(loader, **{_compat.LOADER_CONTEXT: context})
            if not (failure := self._job_failure(_FIRST_BATCHES)):
                return True
            reason = _UNREADABLE if self._unreadable else f"the audit reads in a fork: {failure}"
            if self._unreadable and facts.fork_problem and not loaders.asks_for_spawn(self._loader):
                self._unreadable = facts.fork_problem
        self._gaps += unchecked(reason, *kinds, "unreadable")
        return False

    def _job_failure(self, limit: Limit) -> str | None:
        """Reads batches as the job does, and returns the reason if that fails.

        The failure counts against the job, unless its cause is a fork that the job does not make.
        """
        try:
            self._run(partial(read_batches, samples=limit.samples, seconds=limit.seconds))
        except JobFailure as failure:
            if self._loader.num_workers or not _FORK_ERROR.search(failure.reason):
                self._unreadable = failure.reason
            return failure.reason
        return None

    def _twice(self, read: Callable[[Loader], Pass]) -> tuple[Pass, Pass] | None:
        """Makes the same read twice from one seed, to see whether it repeats itself."""
        kinds: tuple[Kind, ...] = ("nondeterministic", "imbalance")
        first = self._attempt(read, *kinds, seed=1)
        second = first and self._attempt(read, *kinds, seed=1)
        return (first, second) if first and second else None

    def _attempt(
        self, read: Callable[[Loader], T], *kinds: Kind, seed: int | None = None
    ) -> T | None:
        """Makes one read. If it fails, this returns None and `kinds` go under "not checked"."""
        try:
            return self._run(read, seed)
        except JobFailure as failure:
            self._read_failed = True
            self._gaps += unchecked(f"reading samples failed: {failure.reason}", *kinds)
            return None

    def _run(self, read: Callable[[Loader], T], seed: int | None = None) -> T:
        """Makes one read in a new child process. Raises `JobFailure` if that fails or hangs."""
        state = random.getstate()

        def task() -> T:
            random.setstate(state)  # Python reseeds it in a forked child
            if seed is not None:
                seed_global_generators(seed)
            if self._shared_generator is not None:
                self._shared_generator.manual_seed(seed or 0)
            unshare_counters(self._loader)
            answer = read(self._loader)
            gc.collect()  # ends the workers, and removes the semaphores of spawned ones
            return answer

        self._tick()
        return run_isolated(task, self._timeout_s)


def _model_groups() -> tuple[tuple[int, ...], ...]:
    """The ranks of each process group of this rank that may share one copy of the model.

    Every job has a group of all its ranks. That one counts only if the job's device mesh has a
    data-parallel dimension of size 1, which says that there is just one copy.
    """
    groups = _compat.process_groups()
    world_size = max((len(ranks) for _, ranks in groups), default=0)
    has_one_copy = any(
        len(ranks) == 1 and _ALL_OF_DATA_PARALLEL.fullmatch(name) for name, ranks in groups
    )
    return tuple(
        ranks
        for name, ranks in groups
        if not _DATA_PARALLEL.search(name) and (len(ranks) < world_size or has_one_copy)
    )
