"""Learns how a dataset behaves in a worker, by reading a few samples in a disposable fork.

The caller's dataset, file positions and random state stay as they are. Further forks are
made only to settle a suspicion that the first has raised.
"""

from __future__ import annotations

import bisect
import contextlib
import multiprocessing
import pickle
import re
import statistics
import threading
import time
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ddp_bench.base.process import starting
from ddp_bench.base.process.deadlock import waits_for_own_threads
from ddp_bench.base.process.isolate import Child
from ddp_bench.base.records.loader_spec import DatasetFacts
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.generators import generator_states, own_generators
from ddp_bench.loader.inspection.references import CACHED_FUNCTION, Named
from ddp_bench.loader.safety.inspection import objects_of, visible_facts
from ddp_bench.loader.safety.probe_worker import SAMPLE, ProbeWorker, Read
from ddp_bench.loader.safety.shared_pages import copied_bytes

PATIENCE_S = 0.6  # the time allowed for one fork's reads
_SUSPECT_PATIENCE_S = 2.5  # the same, where the dataset holds a generator, a thread or a lock
_MANY_WORKERS = 64  # a stream that works with so many workers is taken to work with any number
_CHEAPER = 0.5  # a second read that takes under this share of the first suggests a cache
_COSTLY_S = 1e-4  # cheaper first reads are too noisy to tell
_WARM_UP_S = 1e-3  # the most that a new process adds to a read after its first
_FEW_BYTES = 512  # malloc keeps some small blocks that are freed
_NOISE_BYTES = 32_768  # what a read may retain without the dataset keeping anything
_FORK_ERROR = re.compile(r"\bfork|CUDA.*(initializ|subprocess)|(child|different) process", re.I)
_THREADED = ("concurrent.futures.", "multiprocessing.pool", "asyncio.")
_POLL_S = 0.05  # between two looks at the probe's process
_DEADLOCK_S = 0.4  # a process that waits so long for threads that the fork has lost is stuck
_TIMED_DEADLOCK_S = 1.2  # the same, for any other wait
_SPAWN_S = 20.0  # the time allowed for a new interpreter to import the script


def probe(
    loader: loaders.Loader,
    patience_s: float = PATIENCE_S,
    spawn: bool = False,
) -> DatasetFacts:
    """Finds out how the loader's dataset behaves in a worker.

    What a slow dataset does not show within `patience_s` keeps its default in the record. A loader
    that asks for `spawn` is never forked. A spawned probe takes seconds, so it is made only with
    `spawn`, or where the dataset holds a generator.
    """
    objects = objects_of(loader)
    generators = own_generators(objects)
    facts = replace(
        visible_facts(objects, loaders.is_stream(loader)),
        fork_problem=_gpu_tensor(objects, loader),
        copied_bytes=copied_bytes(part for _, part in objects),
    )
    forks = not loaders.asks_for_spawn(loader)
    if facts.handles or facts.fork_problem or not (forks or spawn or generators):
        return facts
    threaded = (f"{path} ({type(part).__name__})" for path, part in objects if has_threads(part))
    threads = next(threaded, None)
    locks = any(type(part).__module__ == "multiprocessing.synchronize" for _, part in objects)
    if generators or threads or locks:  # killing a reader that holds a lock would hang the job
        patience_s = max(patience_s, _SUSPECT_PATIENCE_S)
    worker = ProbeWorker(loader, generators)
    outcome = run_worker(worker, patience_s, has_threads=bool(threads))
    if forks and (outcome.deadlocked or _FORK_ERROR.search(outcome.error or "")):
        return replace(facts, fork_problem=_fork_problem(outcome, threads))
    reads = outcome.first + outcome.second
    facts = replace(
        facts,
        error=outcome.error,
        read_s=tuple(read.seconds for read in outcome.first),
        sample_bytes=max((read.sample_bytes for read in reads), default=0),
        shared_file=next((read.moved_file for read in reads if read.moved_file), None),
    )
    if forks and reads and not outcome.error and loaders.is_stream(loader):
        facts = replace(facts, most_workers=_most_workers(worker, patience_s))
    return _with_second_reads(facts, worker, outcome, objects, patience_s)


def _with_second_reads(
    facts: DatasetFacts,
    worker: ProbeWorker,
    outcome: ProbeOutcome,
    objects: Sequence[Named],
    patience_s: float,
) -> DatasetFacts:
    """Adds what reading the same samples twice has shown: random state, and caches.

    If something changed between the two reads, further workers are run to see whether it changes
    alike in the next epoch and in a neighbouring worker.
    """
    pairs = list(zip(outcome.first, outcome.second, strict=False))
    if not pairs:
        return facts
    changed = [
        name
        for name in pairs[0][0].states
        if any(first.states[name] != second.states[name] for first, second in pairs)
    ]
    first_s = _first_read_s(outcome.first)
    second_s = _typical_s(outcome.second)
    cheaper = len(pairs) > 1 and first_s > _COSTLY_S and second_s < _CHEAPER * first_s
    facts = replace(
        facts,
        unverified_generator=_not_drawn_from(worker.generators, outcome, objects),
        reread_s=tuple(read.seconds for read in outcome.second),
        retained_bytes=_retained(outcome, objects, _NOISE_BYTES),
        grows=len(pairs) > 2 and all(read.retained_bytes > _NOISE_BYTES for _, read in pairs[1:]),
    )
    if not changed and not cheaper:
        return facts
    worker = replace(worker, samples=len(outcome.first))
    next_epoch = run_worker(replace(worker, base_seed=2000), patience_s)
    if cheaper and _is_slow_again(next_epoch, first_s, second_s):
        facts = replace(facts, caches=True, retained_bytes=_retained(outcome, objects, _FEW_BYTES))
    repeated = _same_in_both(changed, outcome, next_epoch)
    facts = replace(facts, repeats_each_epoch=repeated)
    if repeated and not loaders.is_stream(worker.loader):
        neighbour = run_worker(replace(worker, worker=1), patience_s)
        facts = replace(facts, repeats_in_workers=_same_in_both(changed, outcome, neighbour))
    return facts


def _is_slow_again(next_epoch: ProbeOutcome, first_s: float, second_s: float) -> bool:
    """Whether a new process reads slowly again, as it does if the cache was in the old process.

    One that is much quicker than the old one was has the page cache or a shared cache to thank.
    What it still costs then counts only if warming up cannot explain it.
    """
    if len(next_epoch.first) < 2:
        return False
    again_s = _first_read_s(next_epoch.first)
    was_helped = again_s < _CHEAPER * first_s
    return second_s < _CHEAPER * again_s and (again_s > _WARM_UP_S or not was_helped)


def _most_workers(worker: ProbeWorker, patience_s: float) -> int | None:
    """The most workers that a stream can have without raising, or None if it has no limit.

    WebDataset, for one, raises in a worker that has no shard. The last worker is the first to have
    none, so this tries that one.
    """

    def fails(last: int) -> bool:
        return bool(run_worker(replace(worker, worker=last, samples=1), patience_s).error)

    if not fails(_MANY_WORKERS - 1):
        return None
    return bisect.bisect_left(range(_MANY_WORKERS - 1), True, lo=1, key=fails)


def _typical_s(reads: Sequence[Read]) -> float:
    """The median time of the reads, leaving out the first."""
    return statistics.median(read.seconds for read in reads[1:] or reads)


def _first_read_s(reads: Sequence[Read]) -> float:
    """The time to read a sample for the first time.

    A new process is slow for a few reads, but a cache that is filling is slow for them all.
    """
    if (typical_s := _typical_s(reads)) > _WARM_UP_S:
        return typical_s
    return min((read.seconds for read in reads if read.seconds > 0), default=0.0)


def _same_in_both(names: Sequence[str], ours: ProbeOutcome, theirs: ProbeOutcome) -> str | None:
    """Which of the things that change from read to read changed alike in two workers."""
    pairs = list(zip(ours.first + ours.second, theirs.first + theirs.second, strict=False))
    if not theirs.second:
        return None
    for name in names:
        if all(one.states[name] == other.states[name] for one, other in pairs):
            return "state that changes as it is read" if name == SAMPLE else name
    return None


def _not_drawn_from(
    generators: Sequence[Named], outcome: ProbeOutcome, objects: Sequence[Named]
) -> str | None:
    """A generator that the user's reading code names, but that was neither seeded nor used in
    these few reads. Rarer samples may draw from it."""
    codes = (part for _, part in objects if type(part) is types.CodeType)
    named = {name for code in codes if code.co_name != "__init__" for name in code.co_names}
    for name, state in generator_states(generators).items():
        if state == outcome.second[-1].states[name] and name.rpartition(".")[2] in named:
            return name
    return None


def _retained(outcome: ProbeOutcome, objects: Sequence[Named], least: int) -> int:
    """The bytes that each new sample leaves allocated, where a second read of it leaves none."""
    bounded = any(
        type(part) is CACHED_FUNCTION and part.cache_info().maxsize for _, part in objects
    )
    if bounded or len(outcome.second) < 2:
        return 0
    first = [read.retained_bytes for read in outcome.first[1:]]
    second = [read.retained_bytes for read in outcome.second[1:]]
    return int(statistics.median(first)) if min(first) > max(least, 2 * min(second)) else 0


def has_threads(part: object) -> bool:
    """Whether the object is a running thread, or a pool that has some."""
    started = isinstance(part, threading.Thread) and part.ident is not None
    return started or str(type(part).__module__).startswith(_THREADED)


def _gpu_tensor(objects: Sequence[Named], loader: loaders.Loader) -> str | None:
    """Names a tensor on the GPU in a dataset that asks for `spawn`, and so is not read here.

    In a dataset that is read, only a tensor that it really uses counts.
    """
    if not loaders.asks_for_spawn(loader):
        return None
    for path, part in objects:
        if issubclass(type(part), torch.Tensor) and part.is_cuda:
            return f"{path} is on the GPU, and a forked process cannot use CUDA."
    return None


def _fork_problem(outcome: ProbeOutcome, threads: str | None) -> str:
    """Explains why the dataset cannot be read in a fork, with the remedy."""
    remedy = "Create it on first use in each process, or pass multiprocessing_context='spawn'."
    if not outcome.deadlocked:
        advice = "Keep the data on the CPU." if "CUDA" in (outcome.error or "") else remedy
        return f"In a forked process, reading the dataset raises {outcome.error}. {advice}"
    cause = threads or "a thread pool that was already running, such as that of Polars or OpenMP"
    return (
        f"In a forked process, reading the dataset waits for ever on {cause}, because threads do "
        f"not survive a fork. {remedy}"
    )


@dataclass
class ProbeOutcome:
    """What the process sent before it ended or time ran out."""

    first: list[Read] = field(default_factory=list)
    second: list[Read] = field(default_factory=list)
    error: str | None = None
    deadlocked: bool = False


def run_worker(worker: ProbeWorker, patience_s: float, has_threads: bool = False) -> ProbeOutcome:
    """Runs a probe worker in a child process, and gathers its reads for up to `patience_s`.

    It stays longer only to settle whether the child is deadlocked. With `has_threads`, a wait that
    polls with a timeout also counts as a deadlock.
    """
    outcome = ProbeOutcome()
    start = _spawned(worker) if loaders.asks_for_spawn(worker.loader) else _forked(worker)
    with start as (pid, channel), suppress_in_script(EOFError, OSError):
        if not channel.poll(_SPAWN_S):
            return outcome
        watchdog = channel.recv()
        began = time.monotonic()
        running_at = began  # when it was last seen not to be waiting for its own threads
        while (now := time.monotonic()) < began + patience_s or running_at < now - 2 * _POLL_S:
            if channel.poll(_POLL_S):
                message = channel.recv()
                running_at = time.monotonic()
                if not isinstance(message, Read):
                    outcome.error = message
                    break
                reads = outcome.second if message.again else outcome.first
                reads.append(message)
            elif not waits_for_own_threads(pid, watchdog, timed=has_threads):
                running_at = time.monotonic()
            elif now - running_at > (
                _DEADLOCK_S if waits_for_own_threads(pid, watchdog) else _TIMED_DEADLOCK_S
            ):
                outcome.deadlocked = True
                break
    return outcome


@contextlib.contextmanager
def _forked(worker: ProbeWorker) -> Iterator[tuple[int, Any]]:
    with contextlib.closing(Child(worker)) as child:
        yield child.pid, child.channel


@contextlib.contextmanager
def _spawned(worker: ProbeWorker) -> Iterator[tuple[int, Any]]:
    """Starts the worker in a new interpreter. If that fails, its channel is already at its end."""
    ours, theirs = multiprocessing.Pipe()
    context: Any = multiprocessing.get_context(loaders.start_method(worker.loader))
    process = context.Process(target=worker, args=(theirs,))
    # What cannot be pickled may be the sampler, which real workers are never sent.
    with theirs, suppress_in_script(pickle.PicklingError, AttributeError, TypeError):
        starting.start(process)
    try:
        yield process.pid or 0, ours
    finally:
        ours.close()
        if process.pid:
            process.kill()
            process.join()
        process.close()
