"""The child's side of the dataset probe: reads a few samples twice, as a worker would."""

import enum
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils import data as torch_data

from ddp_bench.base import _compat
from ddp_bench.base.process.offsets import moved_since, read_positions
from ddp_bench.base.signals import ignore_script_signals
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.scheduler import scheduler_seconds
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.batches import batch_bytes
from ddp_bench.loader.inspection.digest import digest
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.loader.inspection.generators import generator_states
from ddp_bench.loader.inspection.references import Named, attributes, entries
from ddp_bench.loader.safety.state import DatasetState

SAMPLE = "its samples"  # in `Read.states`, beside the generators
_ATTRIBUTES = "attributes that change as it is read"
_SHARED_PARTS = "objects that it hands out again in later batches"
_SAMPLES, _PASS_S = 5, 0.025  # a pass ends at either, once it has two samples
_BLOCK_BYTES = 64  # a typical small Python object
_SAMPLE_ANY_INDEX = (
    torch_data.RandomSampler,
    torch_data.SequentialSampler,
    torch_data.DistributedSampler,
)


@dataclass(frozen=True)
class Read:
    """One read of one sample."""

    number: int  # of the sample, from 0
    again: bool  # it is in the second pass
    seconds: float  # less the time spent waiting for a core
    states: dict[str, bytes]  # digests of the sample and of each generator, after the read
    sample_bytes: int
    retained_bytes: int  # still allocated after the sample was dropped
    moved_file: str | None  # read through a descriptor that was opened before the fork


@dataclass(frozen=True)
class ProbeWorker:
    """Sends its watchdog thread's id, each `Read`, and then None or an error's text."""

    loader: loaders.Loader
    generators: Sequence[Named]
    in_job: bool = False  # see `probe`
    worker: int = 0
    base_seed: int = 1000
    samples: int | None = None  # in each pass; None: as many as there is time for

    def __call__(self, channel: Any) -> None:
        others = [t.native_id for t in threading.enumerate() if t != threading.current_thread()]
        channel.send(others[-1] if others else 0)
        ignore_script_signals()
        silence = os.open(os.devnull, os.O_WRONLY)  # the trials show what the dataset prints
        for descriptor in (1, 2):
            os.dup2(silence, descriptor)
        _fill_empty_arrays()
        try:
            for read in self._reads():
                channel.send(read)
        except Exception as error:
            channel.send(one_line(error))
        else:
            channel.send(None)

    def _reads(self) -> Iterator[Read]:
        stream, samples = loaders.is_stream(self.loader), self.samples
        keys = [] if stream else self._keys()
        positions = read_positions()
        self._start_worker(stream)
        state, first_batch = None, None
        for again in (False, True):
            spent_s, fetch = 0.0, self._fetcher(keys)
            for number in range(samples or (_SAMPLES if stream else len(keys))):
                self._fix_global_seeds(number)
                heap, began = _heap_bytes(), _clock_s()
                try:
                    sample = fetch(number)
                except StopIteration:
                    break
                seconds = _clock_s() - began
                size, content = batch_bytes(sample), digest(sample)
                first_batch = first_batch if again or number else [sample]
                shared = again and not number and self._shares_parts(first_batch, sample)
                del sample
                retained = _heap_bytes() - heap
                states = generator_states(self.generators)
                states[SAMPLE] = content
                if self.in_job:
                    states[_ATTRIBUTES] = bytes([bool(state and state.has_changed())])
                    states[_SHARED_PARTS] = bytes([shared])
                    state = state or DatasetState(self.loader.dataset, self.loader.collate_fn)
                moved = moved_since(positions)
                yield Read(number, again, seconds, states, size, retained, moved)
                spent_s += seconds if number else 0.0  # the first read also warms the code up
                if samples is None and spent_s > _PASS_S:
                    samples = number + 1
                    break

    @property
    def stands_for_rank(self) -> bool:
        """Whether it reads as the training process of a script with no workers does."""
        return self.in_job and not self.loader.num_workers

    def _shares_parts(self, one: Any, other: Any) -> bool:
        """A script with no workers gets the dataset's own objects, and may change them."""
        copies = self.loader.collate_fn is torch_data.default_collate
        if copies or not self.stands_for_rank:
            return False
        return not set(_mutable_parts(one)).isdisjoint(_mutable_parts(other))

    def _keys(self) -> list[Any]:
        loader = self.loader
        drawn = loaders.index_sampler(loader)
        sampler = drawn.sampler if type(drawn) is torch_data.BatchSampler else drawn
        self._fix_global_seeds(0)
        if type(sampler) in _SAMPLE_ANY_INDEX:  # starting one would list every index
            length = len(loader.dataset)  # type: ignore[arg-type]
            return random.sample(range(length), min(length, _SAMPLES))
        keys = drawn if loader.batch_sampler is None else itertools.chain.from_iterable(drawn)
        return list(itertools.islice(keys, _SAMPLES))

    def _start_worker(self, stream: bool) -> None:
        seed = self.base_seed + self.worker
        _seed(seed)
        if self.stands_for_rank:
            return
        workers = self.worker + 1 if stream else 2  # a stream may have a single shard
        info = _compat.worker_info(self.worker, workers, seed, self.loader.dataset)
        _compat.set_worker_info(info)
        if self.loader.worker_init_fn:
            self.loader.worker_init_fn(self.worker)

    def _fix_global_seeds(self, number: int) -> None:
        """Makes the global generators draw alike in every read of this sample, so that only the
        dataset's own state can change it. `torch.initial_seed()` stays the worker's."""
        _seed(number)
        state = torch.get_rng_state()
        state.numpy()[:8].view(np.uint64)[0] = self.base_seed + self.worker
        torch.set_rng_state(state)

    def _fetcher(self, keys: list[Any]) -> Callable[[int], Any]:
        """A function that reads a sample by its number, and applies the user's collate function."""
        loader = self.loader
        dataset: Any = loader.dataset
        batched, is_stream = loader.batch_sampler is not None, loaders.is_stream(loader)
        read_many = getattr(dataset, "__getitems__", None) if batched and not is_stream else None
        stream: Iterator[Any] = itertools.chain(dataset)  # started by the first read

        def fetch(number: int) -> Any:
            if read_many:
                batch = read_many([keys[number]])
            else:
                sample = next(stream) if is_stream else dataset[keys[number]]
                batch = [sample] if batched else sample
            if loader.collate_fn not in (torch_data.default_collate, torch_data.default_convert):
                with suppress(Exception):  # it may insist on a full batch
                    return loader.collate_fn(batch * 2 if batched else batch)  # mixup needs two
            return batch

        return fetch


def _fill_empty_arrays() -> None:
    """Uninitialized memory in a sample would pass for state that changes as it is read."""

    def filled(empty: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        array = empty(*arguments, **options)
        if type(array) is np.ndarray and array.dtype.kind in "biufc":
            array.fill(0)
        return array

    _compat.fill_empty_tensors()
    vars(np).update(empty=partial(filled, np.empty), empty_like=partial(filled, np.empty_like))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _mutable_parts(thing: Any, depth: int = 6) -> Iterator[int]:
    """The addresses of a batch's arrays, containers and other objects."""
    if torch.is_tensor(thing):
        if thing.layout is torch.strided and thing.numel():
            yield thing.untyped_storage().data_ptr()
    elif isinstance(thing, np.ndarray):
        yield thing.__array_interface__["data"][0]
    elif depth and not (callable(thing) or isinstance(thing, enum.Enum | PurePath)):
        parts = [*(entries(thing) or ()), *attributes(thing).values()]
        if isinstance(thing, list | dict | set) or (parts and not isinstance(thing, tuple)):
            yield id(thing)
        for part in parts:
            yield from _mutable_parts(part, depth - 1)


def _clock_s() -> float:
    return time.perf_counter() - scheduler_seconds().queued_s


def _heap_bytes() -> int:
    heap = psutil.heap_info() if hasattr(psutil, "heap_info") else None  # glibc only
    return _BLOCK_BYTES * sys.getallocatedblocks() + (
        heap.heap_used + heap.mmap_used if heap else 0
    )
