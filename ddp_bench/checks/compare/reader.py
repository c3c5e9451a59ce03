"""Runs on a version's first rank, and reads its loader for a comparison in a new fork."""

import contextlib
import dataclasses
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.scheduler import cpu_s_with_children, scheduler_seconds
from ddp_bench.checks.compare.readings import EpochReading, KeptField, Stretch, StretchReading
from ddp_bench.loader.hooks.stack_sampler import StackSampler
from ddp_bench.loader.hooks.user_code import is_users_file
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.as_worker import acting_as_worker, seed_global_generators
from ddp_bench.loader.inspection.batches import count_samples
from ddp_bench.loader.inspection.digest import digest
from ddp_bench.loader.resizable.allocator import keep_freed_memory
from ddp_bench.trials.measure.rank import Rank

_FOREVER_S = 1e6  # the executor ends a rank that makes no progress
_SAMPLING_S = 0.0041  # about a scheduler's tick, which is the finest that a CPU timer fires
_MEETING_S = 3.0  # the longest wait for the other version, which may have failed
_MOST_FIELDS = 64  # of a batch, that are compared


def read_stretch(rank: Rank, case: Case, workers: int, stretch: Stretch) -> StretchReading | None:
    """Makes the stretch's batches as one of `workers` workers would. None on the other ranks."""
    if rank.rank:
        return None
    loader = loaders.with_settings(rank.state(case).loader, Settings())
    _users_sources()  # so that each fork already knows which files are the user's
    return run_isolated(lambda: _read_stretch(loader, workers, stretch, rank.tick), _FOREVER_S)


def read_epoch(rank: Rank, case: Case, settings: Settings, seconds: float) -> EpochReading | None:
    """Reads the loader for so long, and then lets it end its epoch. None on the other ranks."""
    if rank.rank:
        return None
    unpinned = settings.model_copy(update={"pin_memory": False})  # a fork cannot use CUDA
    loader = loaders.with_settings(rank.state(case).loader, unpinned)
    return run_isolated(lambda: _read_epoch(loader, seconds, rank.tick), _FOREVER_S)


def _read_stretch(
    loader: loaders.Loader, workers: int, stretch: Stretch, tick: Callable[[], None]
) -> StretchReading:
    """In the fork: makes each batch from a fixed seed, and notes its cost and its digests."""
    all_cores = os.sched_getaffinity(0)
    keep_freed_memory()  # when glibc gives memory back differs from one launch to the next
    batches = _numbered_batches(loader, stretch)
    reading = StretchReading()
    as_worker = acting_as_worker(loader, num_workers=workers) if workers else None
    with as_worker or contextlib.nullcontext():
        # The sampler's first samples are costly too, so it also runs during the warm-up.
        sampler = StackSampler(interval_s=_SAMPLING_S)
        sampler.start()
        sampler.since = time.monotonic()
        iterator = _warm_iterator(loader, batches, stretch)
        sampler.since = 0.0
        sampler.times = StackTimes()
        if stretch.core is not None:
            _bind_threads({stretch.core})
        _meet(stretch.meeting)
        for number, indices in batches:
            seed_global_generators(number)
            before = _clocks(sampler)
            sampler.since = time.monotonic()
            batch = next(iterator, StopIteration)
            sampler.since = 0.0
            wall_s, cpu_s, own_cpu_s, queued_s = _clocks(sampler) - before
            if batch is StopIteration:
                break
            reading.samples += _samples_in(batch, indices)
            reading.wall_s += wall_s
            reading.cpu_s += cpu_s
            reading.other_cpu_s += cpu_s - own_cpu_s
            reading.wait_s += wall_s - cpu_s - queued_s
            fields = dict(itertools.islice(_fields(batch, "batch"), _MOST_FIELDS))
            reading.digests[number] = {name: digest(value) for name, value in fields.items()}
            reading.indices[number] = repr(indices)
            if number == stretch.keep_batch:
                reading.kept = {name: _kept(value) for name, value in fields.items()}
            del batch, fields
            tick()
        sampler.stop()
    _bind_threads(all_cores)  # the other version may still be timing on that core
    reading.wait_s = max(0.0, reading.wait_s)
    reading.stacks = sampler.times
    reading.sources = _users_sources()
    return reading


def _numbered_batches(loader: loaders.Loader, stretch: Stretch) -> list[tuple[int, Any]]:
    """The stretch's batches in the order to read them: each one's number, and its indices."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    first = stretch.first_sample // size
    count = max(1, round(stretch.samples / size))
    seed_global_generators(0)
    loaders.set_epoch(loader, 0)
    batches = list(itertools.islice(enumerate(loaders.index_sampler(loader)), first, first + count))
    half = len(batches) // 2 if stretch.second_half_first else 0
    return batches[half:] + batches[:half]


def _warm_iterator(
    loader: loaders.Loader, batches: list[tuple[int, Any]], stretch: Stretch
) -> Iterator[Any]:
    """An iterator over these batches, after a few reads that bear the cost of a new process."""
    if loaders.is_stream(loader):
        iterator = iter(loader)
        if stretch.meeting:  # it cannot be read twice, so its first batch is the warm-up
            seed_global_generators(0)
            next(iterator, None)
            del batches[0]
        return iterator
    for _, indices in sorted(batches, key=lambda batch: batch[0])[:1]:
        few = indices[: stretch.warm_up_samples] if type(indices) is list else indices
        with suppress(Exception):  # a collate function may insist on a full batch
            list(loaders.with_index_sampler(loader, [few]))
    return iter(loaders.with_index_sampler(loader, [indices for _, indices in batches]))


def _bind_threads(cores: set[int]) -> None:
    """Binds all of this process's threads to the cores. New threads and children inherit that."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(int(thread), cores)


def _meet(folder: Path | None) -> None:
    """Waits until the other version has come to the folder too, so that both start together."""
    if folder:
        (folder / str(os.getpid())).touch()
        deadline = time.monotonic() + _MEETING_S
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)


def _clocks(sampler: StackSampler) -> Any:
    """The wall time, the pipeline's CPU time, this thread's CPU time and its wait for a core.

    The sampler's thread is left out. This thread queues while that one runs, so its time would be
    counted twice, and would hide a wait of the same length.
    """
    cpu_s = cpu_s_with_children() - sampler.own_cpu_s()
    return np.array([time.monotonic(), cpu_s, time.thread_time(), scheduler_seconds().queued_s])


def _samples_in(batch: Any, indices: Any) -> int:
    return len(indices) if type(indices) is list else count_samples(batch)


def _fields(thing: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The parts of a batch, named as the user's code would reach them."""
    if isinstance(thing, Mapping):
        for key, part in thing.items():
            yield from _fields(part, f"{name}[{key!r}]")
    elif isinstance(thing, list | tuple) and len(thing) <= 8 and not _is_column(thing):
        for place, part in enumerate(thing):
            yield from _fields(part, f"{name}[{place}]")
    elif dataclasses.is_dataclass(thing):
        for field in dataclasses.fields(thing):
            yield from _fields(getattr(thing, field.name), f"{name}.{field.name}")
    else:
        yield name, thing


def _is_column(values: Any) -> bool:
    """Whether a list is one field with a value for each sample, such as their names."""
    return all(isinstance(value, str | int | float) for value in values)


def _kept(value: Any) -> KeptField:
    if torch.is_tensor(value) and value.layout is torch.strided:
        kind = str(value.dtype)
        value = value.detach().cpu()
        return KeptField(kind, (value.float() if value.dtype is torch.bfloat16 else value).numpy())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return KeptField(f"NumPy {value.dtype}", value)
    if isinstance(value, list | tuple) and _is_column(value):
        return KeptField(type(value).__name__, np.array(value))
    return KeptField(type(value).__name__, None)


def _users_sources() -> dict[str, list[str]]:
    """The lines of each of the user's modules that is imported, by path."""
    paths = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    sources = {}
    for path in paths:
        if isinstance(path, str) and path.endswith(".py") and is_users_file(path):
            with suppress(OSError):
                sources[path] = Path(path).read_text(errors="replace").splitlines()
    return sources


class _UntilDeadline:
    """An index sampler that ends the epoch early."""

    def __init__(self, sampler: Any, deadline: float) -> None:
        self._sampler = sampler
        self._deadline = deadline
        self.was_cut = False

    def __iter__(self) -> Iterator[Any]:
        for number, indices in enumerate(self._sampler):
            if number and time.monotonic() > self._deadline:
                self.was_cut = True
                return
            yield indices


def _read_epoch(loader: loaders.Loader, seconds: float, tick: Callable[[], None]) -> EpochReading:
    """In the fork: times each batch of the real loader, and then the end of its epoch."""
    seed_global_generators(0)
    began = time.monotonic()
    arrived_s = list[float]()
    samples = [0]
    sampler = _UntilDeadline(loaders.index_sampler(loader), began + seconds)
    for batch in loaders.with_index_sampler(loader, sampler):
        samples.append(samples[-1] + (loader.batch_size or count_samples(batch)))
        arrived_s.append(time.monotonic() - began)
        tick()
    end_s = time.monotonic() - began - max(arrived_s, default=0.0)
    return EpochReading(arrived_s, samples[1:], not sampler.was_cut, end_s)
