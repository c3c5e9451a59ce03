"""Reads samples of a map-style dataset, inside workers like the loader's own."""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from ddp_bench.checks.audit.conditions import (
    DatasetReference,
    plain_loader,
    samplers_of,
    start_epoch,
)
from ddp_bench.checks.audit.evidence import Draws, Pass, Rereads
from ddp_bench.checks.audit.fingerprints import as_table, fingerprint
from ddp_bench.checks.audit.generators import dataset_generators, freeze
from ddp_bench.checks.audit.read_indices import key_batches
from ddp_bench.loader.inspection.as_worker import seed_global_generators
from ddp_bench.loader.inspection.batches import batch_bytes
from ddp_bench.loader.inspection.loaders import Loader

REREAD_SAMPLES = 8  # the samples that are read repeatedly, to see their augmentations
REREADS = 3  # how often each is read
REREAD_WORKERS = 3  # the most workers that read them
STEPS = 10  # the steps of an epoch whose cost is sampled
SAMPLES_A_STEP = 3  # the samples that are read of each
_SEEDING = {"default_rng", "RandomState", "Random", "seed", "manual_seed"}


class _Reader:
    """Reads one sample, by the method that the loader would use."""

    def __init__(self, loader: Loader) -> None:
        self.dataset = DatasetReference(loader.dataset)
        self.batched = loader.batch_sampler is not None
        self.takes_lists = not self.batched and _yields_lists(loader)

    def __call__(self, key: Any) -> Any:
        dataset = self.dataset.get()
        if self.batched and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__([key])
            return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples
        return dataset[[key] if self.takes_lists else key]


def read_repeatedly(loader: Loader, draws: Draws) -> Rereads:
    """Has every worker of every rank read the same samples several times, in two epochs.

    Repeated reads differ if there is augmentation, and two workers' reads match if they draw the
    same numbers.
    """
    start_epoch(loader, 0)
    size = draws.dataset_size if draws.positional else None
    if size:
        span = 2 ** (size.bit_length() - 1)  # so that datasets of nearly equal size get equal keys
        keys = np.random.default_rng(0).integers(span, size=REREAD_SAMPLES).tolist()
    else:
        keys = [batch[0] for batch in islice(key_batches(loader), REREAD_SAMPLES)]
    workers = min(loader.num_workers, REREAD_WORKERS)
    in_workers = _task_loader(loader, workers, keys[0], partial(_reread, keys))
    answers = list(in_workers)
    start_epoch(loader, 1)
    answers += list(in_workers)
    table = as_table([row for rows, _ in answers for row in rows])
    # The axes are epoch, worker, condition, sample, read and field.
    tables = table.reshape(2, max(workers, 1), 3, len(keys), REREADS, -1)
    free, seeded, frozen = (tables[:, :, condition] for condition in range(3))
    return Rereads(tuple(keys) if size else None, free, seeded, frozen, answers[0][1])


def _reread(keys: list[Any], read: _Reader) -> tuple[list[list[int]], bool]:
    """In a worker: reads the samples under each of the three conditions of `Rereads`."""
    generators = dataset_generators(read.dataset.get()).values()
    rows = []
    seeds_itself = _seeds_a_generator(partial(read, keys[0]))
    resets: list[Callable[[], None]] = [
        lambda: None,
        partial(seed_global_generators, 0),
        partial(freeze, generators),
    ]
    for reset in resets:
        for key in chain.from_iterable([key] * REREADS for key in keys):
            reset()
            rows.append(fingerprint(read(key)))
    return rows, seeds_itself


def _seeds_a_generator(read: Callable[[], Any]) -> bool:
    """Whether a function that it runs has a call such as `default_rng` or `manual_seed`."""
    names: set[str] = set()
    sys.setprofile(lambda frame, event, argument: names.update(frame.f_code.co_names))
    try:
        read()
    finally:
        sys.setprofile(None)
    return bool(names & _SEEDING)


def read_steps(loader: Loader, steps: int) -> Pass:
    """Reads a few samples from a few of the first `steps` steps, to estimate each batch's cost."""
    start_epoch(loader, 0)
    stride = max(steps // STEPS, 1)
    batches = [b for b in islice(key_batches(loader), 0, min(steps, stride * STEPS), stride) if b]
    return _in_one_worker(loader, batches[0][0], partial(_time_steps, batches))


def _time_steps(batches: list[list[Any]], read: _Reader) -> Pass:
    rows: list[list[int]] = []
    step_bytes = []
    step_s = []
    for batch in batches:
        keys = batch[:: math.ceil(len(batch) / SAMPLES_A_STEP)]
        started = time.perf_counter()
        samples = [read(key) for key in keys]
        step_s.append((time.perf_counter() - started) * len(batch) / len(keys))
        step_bytes.append(batch_bytes(samples) * len(batch) / len(keys))
        rows += map(fingerprint, zip(keys, samples, strict=True))
    return Pass(as_table(rows), tuple(step_bytes), tuple(step_s))


def read_share(loader: Loader, draws: Draws, seconds: float) -> Pass:
    """Reads the rank's samples of epoch 0, without augmentation.

    Of a large dataset it reads only enough for two ranks that shuffle it independently to have
    dozens of samples in common.
    """
    start_epoch(loader, 0)
    wanted = max(1000, 8 * math.isqrt(draws.dataset_size or 0))
    keys = draws.indices[:wanted].tolist()
    rows = _in_one_worker(loader, keys[0], partial(_read_frozen, keys, seconds))
    return Pass(rows.fields, complete=draws.complete and len(rows.fields) == len(draws.indices))


def _read_frozen(keys: list[Any], seconds: float, read: _Reader) -> Pass:
    generators = dataset_generators(read.dataset.get()).values()
    rows = []
    deadline = time.monotonic() + seconds
    for key in keys:
        freeze(generators)
        rows.append(fingerprint(read(key)))
        if time.monotonic() > deadline:
            break
    return Pass(as_table(rows))


def _yields_lists(loader: Loader) -> bool:
    """Whether the sampler gives lists of keys, which the dataset then takes whole."""
    first = next(iter(samplers_of(loader)[0]))
    return isinstance(first, list | range) or getattr(first, "ndim", 0) > 0


def _in_one_worker(loader: Loader, key: Any, task: Callable[[_Reader], Pass]) -> Pass:
    answers: list[Pass] = list(_task_loader(loader, min(loader.num_workers, 1), key, task))
    return answers[0]


def _task_loader(loader: Loader, workers: int, key: Any, task: Callable[[_Reader], Any]) -> Loader:
    """Makes a loader whose epoch runs `task` once in each worker, as its collate function.

    By then the worker is seeded and has read one sample, so whatever the dataset sets up lazily is
    there.
    """
    read = _Reader(loader)
    turns = max(workers, 1)
    if read.batched:
        order: dict[str, Any] = {"batch_sampler": [[key]] * turns}
    else:
        order = {"batch_size": None, "sampler": [[key] if read.takes_lists else key] * turns}
    return plain_loader(loader, workers, collate_fn=partial(_run_task, task, read), **order)


def _run_task(task: Callable[[_Reader], Any], read: _Reader, _samples: Any) -> Any:
    return task(read)
