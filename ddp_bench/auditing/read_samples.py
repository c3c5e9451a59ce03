"""Reading a few samples of a map-style dataset."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ddp_bench.auditing.conditions import (
    as_table,
    fingerprint,
    plain_loader,
    samplers_of,
    seed_globals,
    start_epoch,
)
from ddp_bench.auditing.evidence import Draws, Pass, Rereads
from ddp_bench.auditing.read_indices import key_batches
from ddp_bench.data.batches import batch_bytes

REREAD_SAMPLES, REREADS, REREAD_WORKERS = 8, 3, 3
STEPS, SAMPLES_A_STEP = 10, 3


def read_again_and_again(loader: DataLoader[Any], draws: Draws) -> Rereads:
    """Has every worker of every rank read the same samples, each several times. Repeated reads
    differ if there is augmentation, and two workers' match if they draw the same numbers."""
    start_epoch(loader, 0)
    if draws.positional and draws.dataset_size:
        keys = np.random.default_rng(0).integers(draws.dataset_size, size=REREAD_SAMPLES).tolist()
    else:
        keys = [batch[0] for batch in islice(key_batches(loader), REREAD_SAMPLES)]
    read = _reader(loader)

    def reread() -> list[list[int]]:
        reads = [key for key in keys for _ in range(REREADS)]
        rows = [fingerprint(read(key)) for key in reads]
        for key in reads:  # now only the dataset's own generators can make a difference
            seed_globals(0)
            rows.append(fingerprint(read(key)))
        return rows

    answers = _in_workers(loader, min(loader.num_workers, REREAD_WORKERS), keys[0], reread)
    table = as_table([row for rows in answers for row in rows])
    both = table.reshape(len(answers), 2, -1, table.shape[1])
    return Rereads(free=both[:, 0], pinned=both[:, 1], repeats=REREADS)


def read_steps(loader: DataLoader[Any], steps: int) -> Pass:
    """A few samples from each of a few of the first `steps` steps, scaled up to their batches."""
    start_epoch(loader, 0)
    stride = max(steps // STEPS, 1)
    batches = [b for b in islice(key_batches(loader), 0, min(steps, stride * STEPS), stride) if b]
    read = _reader(loader)

    def measure() -> Pass:
        rows: list[list[int]] = []
        step_bytes, step_s = [], []
        for batch in batches:
            keys = batch[:: -(-len(batch) // SAMPLES_A_STEP)]
            started = time.perf_counter()
            samples = [read(key) for key in keys]
            step_s.append((time.perf_counter() - started) * len(batch) / len(keys))
            step_bytes.append(batch_bytes(samples) * len(batch) / len(keys))
            rows += map(fingerprint, zip(keys, samples, strict=True))
        return Pass(as_table(rows), tuple(step_bytes), tuple(step_s))

    answer: Pass = _in_workers(loader, min(loader.num_workers, 1), batches[0][0], measure)[0]
    return answer


def _reader(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    """Reads one sample by the method that the loader would use."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is not None and getattr(dataset, "__getitems__", None):
        return lambda key: _only(dataset.__getitems__([key]))
    if loader.batch_sampler is None and _yields_lists(loader):
        return lambda key: dataset[[key]]
    return lambda key: dataset[key]


def _only(samples: Any) -> Any:
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _yields_lists(loader: DataLoader[Any]) -> bool:
    first = next(iter(samplers_of(loader)[0]))
    return isinstance(first, list | range) or getattr(first, "ndim", 0) > 0


def _in_workers(
    loader: DataLoader[Any], workers: int, key: Any, task: Callable[[], Any]
) -> list[Any]:
    """Runs `task` once in each worker, as its collate function. By then the worker has been
    seeded and has read one sample, so whatever the dataset sets up on first use is there."""
    turns = max(workers, 1)
    if loader.batch_sampler is not None:
        order: dict[str, Any] = {"batch_sampler": [[key]] * turns}
    else:
        order = {"batch_size": None, "sampler": [[key] if _yields_lists(loader) else key] * turns}
    return list(plain_loader(loader, workers, collate_fn=lambda _: task(), **order))
