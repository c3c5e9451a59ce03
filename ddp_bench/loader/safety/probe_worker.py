"""The child's side of the dataset probe: reads a few samples twice, as a worker would."""

import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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
from ddp_bench.loader.inspection.as_worker import (
    acting_as_worker,
    read_batch,
    seed_global_generators,
)
from ddp_bench.loader.inspection.batches import batch_bytes
from ddp_bench.loader.inspection.digest import digest
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.loader.inspection.generators import generator_states
from ddp_bench.loader.inspection.references import Named

SAMPLE = "its samples"  # in `Read.states`, beside the generators
_SAMPLES = 5  # a pass over the dataset ends after so many
_PASS_S = 0.025  # or after this long, once it has two samples
_BLOCK_BYTES = 64  # a typical small Python object
_SAMPLE_ANY_INDEX = (
    torch_data.RandomSampler,
    torch_data.SequentialSampler,
    torch_data.DistributedSampler,
)


@dataclass(frozen=True)
class Read:
    """One read of one sample."""

    number: int  # the sample's place in the pass, from 0
    again: bool  # it is in the second pass
    seconds: float  # without the time spent waiting for a core
    states: dict[str, bytes]  # digests of the sample and of each generator, after the read
    sample_bytes: int
    retained_bytes: int  # still allocated after the sample was dropped
    moved_file: str | None  # read through a descriptor that was opened before the fork


@dataclass(frozen=True)
class ProbeWorker:
    """The main function of a child process that reads a few samples as a worker would.

    It sends its watchdog thread's id, each `Read`, and then None or an error's text.
    """

    loader: loaders.Loader
    generators: Sequence[Named]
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
        stream = loaders.is_stream(self.loader)
        keys = [] if stream else self._keys()
        positions = read_positions()
        workers = self.worker + 1 if stream else 2  # a stream may have a single shard
        with acting_as_worker(self.loader, self.worker, workers, self.base_seed):
            yield from self._read_twice(keys, positions)

    def _read_twice(self, keys: list[Any], positions: Any) -> Iterator[Read]:
        """Reads the same few samples in two passes, and measures each read."""
        stream = loaders.is_stream(self.loader)
        samples = self.samples
        for again in (False, True):
            spent_s = 0.0
            fetch = self._fetcher(keys)
            for number in range(samples or (_SAMPLES if stream else len(keys))):
                self._fix_global_seeds(number)
                heap = _heap_bytes()
                began = _clock_s()
                try:
                    sample = fetch(number)
                except StopIteration:
                    break
                seconds = _clock_s() - began
                size = batch_bytes(sample)
                content = digest(sample)
                del sample
                retained = _heap_bytes() - heap
                states = generator_states(self.generators)
                states[SAMPLE] = content
                moved = moved_since(positions)
                yield Read(number, again, seconds, states, size, retained, moved)
                spent_s += seconds if number else 0.0  # the first read also warms the code up
                if samples is None and spent_s > _PASS_S:
                    samples = number + 1
                    break

    def _keys(self) -> list[Any]:
        """A few indices that the loader's sampler might give."""
        loader = self.loader
        drawn = loaders.index_sampler(loader)
        sampler = drawn.sampler if type(drawn) is torch_data.BatchSampler else drawn
        self._fix_global_seeds(0)
        if type(sampler) in _SAMPLE_ANY_INDEX:  # starting one would list every index
            length = len(loader.dataset)  # type: ignore[arg-type]
            return random.sample(range(length), min(length, _SAMPLES))
        keys = drawn if loader.batch_sampler is None else itertools.chain.from_iterable(drawn)
        return list(itertools.islice(keys, _SAMPLES))

    def _fix_global_seeds(self, number: int) -> None:
        """Makes the global generators draw alike in every read of this sample, so that only the
        dataset's own state can change it. `torch.initial_seed()` stays the worker's."""
        seed_global_generators(number)
        state = torch.get_rng_state()
        # The first eight bytes of torch's state are its initial seed.
        state.numpy()[:8].view(np.uint64)[0] = self.base_seed + self.worker
        torch.set_rng_state(state)

    def _fetcher(self, keys: list[Any]) -> Callable[[int], Any]:
        """A function that reads a sample by its number, and applies the user's collate function."""
        loader = self.loader
        dataset: Any = loader.dataset
        batched = loader.batch_sampler is not None
        is_stream = loaders.is_stream(loader)
        stream: Iterator[Any] = itertools.chain(dataset)  # started by the first read

        def fetch(number: int) -> Any:
            if is_stream:
                batch = [next(stream)] if batched else next(stream)
            else:
                batch = read_batch(dataset, [keys[number]]) if batched else dataset[keys[number]]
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


def _clock_s() -> float:
    """A clock that stands still while this thread waits for a core."""
    return time.perf_counter() - scheduler_seconds().queued_s


def _heap_bytes() -> int:
    """Estimates the bytes that Python and malloc have in use."""
    heap = psutil.heap_info() if hasattr(psutil, "heap_info") else None  # glibc only
    in_malloc = heap.heap_used + heap.mmap_used if heap else 0
    return _BLOCK_BYTES * sys.getallocatedblocks() + in_malloc
