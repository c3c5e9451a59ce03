"""Reading an iterable dataset, which may never end."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from ddp_bench.auditing.conditions import (
    as_table,
    fields_of,
    fingerprint,
    plain_loader,
    start_epoch,
)
from ddp_bench.auditing.evidence import Pass, Stream
from ddp_bench.auditing.read_indices import size_of
from ddp_bench.data.batches import batch_bytes
from ddp_bench.data.digest import digest

WATCHED_BATCHES = 3
SEARCH_DEPTH, SEARCH_WIDTH = 5, 32


@dataclass(frozen=True)
class _Batch:
    worker: int
    fingerprints: list[list[int]]
    size_bytes: int
    floating: frozenset[int]
    generators: dict[str, bytes]


class _DescribingCollate:
    """A collate function that describes the batch where it was made."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self.batched, self.batches = loader.dataset, loader.batch_size is not None, 0

    def __call__(self, fetched: Any) -> _Batch:
        samples, info = fetched if self.batched else [fetched], get_worker_info()
        self.batches += 1
        early = self.batches <= WATCHED_BATCHES
        fields = fields_of(samples[0]) if early else []
        return _Batch(
            worker=info.id if info else 0,
            fingerprints=[fingerprint(sample) for sample in samples],
            size_bytes=batch_bytes(samples),
            floating=frozenset(i for i, field in enumerate(fields) if _is_floating(field)),
            generators=_generator_states(self.dataset) if early else {},
        )


def read_stream(
    loader: DataLoader[Any], workers: int, samples: int, seconds: float, epoch: int = 0
) -> Stream:
    """Until it ends, or it has given `samples`, or `seconds` have passed since its first batch."""
    start_epoch(loader, epoch)
    recorder = _DescribingCollate(loader)
    batches: list[_Batch] = []
    count, deadline, complete = 0, None, True
    for batch in plain_loader(loader, workers, batch_size=loader.batch_size, collate_fn=recorder):
        batches.append(batch)
        count += len(batch.fingerprints)
        deadline = deadline or time.monotonic() + seconds
        if len(batches) >= workers and (count > samples or time.monotonic() > deadline):
            complete = False
            break
    sizes = [len(batch.fingerprints) for batch in batches]
    kept = [b for b in batches if not loader.drop_last or len(b.fingerprints) == loader.batch_size]
    return Stream(
        natural=Pass(
            fields=as_table([row for batch in batches for row in batch.fingerprints]),
            step_bytes=tuple(batch.size_bytes for batch in kept),
        ),
        workers=np.repeat(np.array([batch.worker for batch in batches], dtype=np.int64), sizes),
        complete=complete,
        dropped=count - sum(len(batch.fingerprints) for batch in kept),
        floating=batches[0].floating if batches else frozenset(),
        generators={worker: _drawn_from(batches, worker) for worker in range(max(workers, 1))},
        declared_size=size_of(loader.dataset) if recorder.batched else None,
        shuffle=getattr(loader.dataset, "shuffle", None) is True,
    )


def _drawn_from(batches: list[_Batch], worker: int) -> dict[str, bytes]:
    """The generators that moved with every batch. One that shuffles the shards moves once, and
    is meant to be the same everywhere."""
    states = [batch.generators for batch in batches if batch.worker == worker][:WATCHED_BATCHES]
    if len(states) < 2:
        return {}
    moved = (name for name in states[1] if len({s.get(name) for s in states}) == len(states))
    return {name: states[1][name] for name in moved}


def _is_floating(field: Any) -> bool:
    return isinstance(field, float) or "float" in str(getattr(field, "dtype", ""))


def _generator_states(dataset: Any) -> dict[str, bytes]:
    return {
        "torch's global generator": digest(torch.get_rng_state()),
        "NumPy's global generator": digest(np.random.get_state()),
        "Python's global generator": digest(repr(random.getstate())),
        **dict(_own_generators(dataset, "dataset", SEARCH_DEPTH, set())),
    }


def _own_generators(
    item: Any, path: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, bytes]]:
    if id(item) in seen or isinstance(item, type | ModuleType):
        return
    seen.add(id(item))
    if isinstance(item, np.random.Generator):
        yield path, digest(item.bit_generator.state)
    elif isinstance(item, np.random.RandomState | torch.Generator):
        yield path, digest(item.get_state())
    elif type(item) is random.Random:
        yield path, digest(repr(item.getstate()))
    elif depth and isinstance(item, list | tuple):
        for place, part in enumerate(item[:SEARCH_WIDTH]):
            yield from _own_generators(part, f"{path}[{place}]", depth - 1, seen)
    elif depth:
        for name, part in getattr(item, "__dict__", {}).items():
            yield from _own_generators(part, f"{path}.{name}", depth - 1, seen)
