"""Reads an iterable dataset, which may never end."""

import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ddp_bench.checks.audit import generators, read_keys
from ddp_bench.checks.audit.conditions import (
    DatasetReference,
    plain_loader,
    set_epoch_targets,
    start_epoch,
)
from ddp_bench.checks.audit.evidence import GeneratorStates, Keys, Pass, Stream
from ddp_bench.checks.audit.fingerprints import (
    as_table,
    fields_of,
    fingerprint,
    rows_of,
    samples_in,
)
from ddp_bench.checks.audit.read_indices import size_of
from ddp_bench.loader.inspection.batches import batch_bytes
from ddp_bench.loader.inspection.loaders import Loader, altered

WATCHED_BATCHES = 3  # a worker's generators are inspected after each of its first so many batches


@dataclass(frozen=True)
class Limit:
    """How much of a stream to read.

    Reading stops at whichever limit comes first. The seconds count from the first batch.
    """

    samples: int
    seconds: float


@dataclass(frozen=True)
class _Batch:
    """What the audit keeps of one batch of a stream: fingerprints of its samples, and no data."""

    worker: int
    fingerprints: list[list[int]]
    rows: list[list[int]]
    size_bytes: int
    floating: frozenset[int]
    generators: dict[str, bytes]
    keys: read_keys.BatchKeys
    samples: int  # those in a batch that the dataset made count one each
    comparable: bool  # for a frozen read: it was made straight after the usual reset


class _DescribingCollate:
    """A collate function that returns a `_Batch` in place of the batch.

    With `frozen` it resets the generators after each sample; see `read_frozen`. With `watch_all` it
    inspects them after every batch.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        frozen: bool = False,
        perturbed_share: float = 0.0,
        watch_all: bool = False,
    ) -> None:
        self._dataset = DatasetReference(loader.dataset)
        self._frozen = frozen
        self._perturbed_share = perturbed_share
        self._watch_all = watch_all
        self._was_reset = False
        self._batched = loader.batch_size is not None and not frozen
        self._has_rows = loader.batch_size in (None, 1)
        self._batches = 0
        self._generators: dict[str, Any] = {}

    def __call__(self, fetched: Any) -> _Batch:
        samples = fetched if self._batched else [fetched]
        info = get_worker_info()
        self._batches += 1
        early = self._watch_all or self._batches <= WATCHED_BATCHES
        if early:
            own = generators.dataset_generators(self._dataset.get())
            local = generators.local_generators().items()
            known = set(map(id, own.values()))
            self._generators = own | {name: part for name, part in local if id(part) not in known}
        comparable = self._was_reset
        if self._frozen:
            self._was_reset = random.Random(self._batches).random() >= self._perturbed_share
            seed = generators.FROZEN_SEED + (0 if self._was_reset else self._batches)
            generators.freeze(self._generators.values(), seed)
        fields = fields_of(samples[0]) if early else []
        return _Batch(
            worker=info.id if info else 0,
            fingerprints=[fingerprint(sample) for sample in samples],
            rows=rows_of(samples[0]) if self._has_rows else [],
            size_bytes=batch_bytes(samples),
            floating=frozenset(i for i, field in enumerate(fields) if _is_floating(field)),
            generators=generators.states_of(self._generators) if early else {},
            keys=read_keys.take_keys(samples),
            samples=samples_in(samples[0]) if self._has_rows else len(samples),
            comparable=comparable,
        )


def read_stream(loader: Loader, workers: int, limit: Limit, epoch: int = 0) -> Stream:
    """Reads one epoch of the stream as the job would, with this many workers, up to the limit."""
    start_epoch(loader, epoch)
    read_keys.follow_pipelines()
    loader = altered(loader, worker_init_fn=partial(read_keys.init_worker, loader.worker_init_fn))
    collate = _DescribingCollate(loader)
    reader = plain_loader(loader, workers, batch_size=loader.batch_size, collate_fn=collate)
    batches, complete = _read(reader, workers, limit)
    kept = [b for b in batches if not loader.drop_last or len(b.fingerprints) == loader.batch_size]
    natural = _as_pass(batches, complete, tuple(batch.size_bytes for batch in kept))
    return Stream(
        natural=natural,
        dropped=len(natural.fields) - sum(len(batch.fingerprints) for batch in kept),
        floating=batches[0].floating if batches else frozenset(),
        generators=_drawn_from(batches),
        declared_size=size_of(loader.dataset) if loader.batch_size is not None else None,
        shuffle=getattr(loader.dataset, "shuffle", None) is True,
        has_set_epoch=bool(set_epoch_targets(loader)),
        keys=_keys_by_worker(batches, complete),
    )


def read_frozen(loader: Loader, limit: Limit, perturbed_share: float = 0.0) -> Pass:
    """Reads the stream with every generator reset after each sample.

    A worker's first sample comes before any reset, and is left out. `perturbed_share` of the resets
    use other seeds, and the sample after each is left out too. The rest are as in an ordinary
    frozen read, unless the stream augments ahead of what it yields.
    """
    start_epoch(loader, 0)
    collate = _DescribingCollate(loader, frozen=True, perturbed_share=perturbed_share)
    workers = loader.num_workers
    reader = plain_loader(loader, workers, batch_size=None, collate_fn=collate)
    batches, complete = _read(reader, workers, limit)
    return _as_pass([batch for batch in batches if batch.comparable], complete)


def read_epoch_generators(loader: Loader) -> tuple[GeneratorStates, GeneratorStates]:
    """The generators' states near the start of two epochs, run one after the other."""
    collate = _DescribingCollate(loader, watch_all=True)
    workers = loader.num_workers
    reader = plain_loader(loader, workers, batch_size=loader.batch_size, collate_fn=collate)

    def states(epoch: int) -> GeneratorStates:
        start_epoch(loader, epoch)
        return _drawn_from(list(islice(reader, WATCHED_BATCHES * max(workers, 1))))

    return states(0), states(1)


def _read(reader: Iterable[_Batch], workers: int, limit: Limit) -> tuple[list[_Batch], bool]:
    """Reads up to the limit, and at least a batch for each worker.

    Also says if the stream ended.
    """
    batches: list[_Batch] = []
    count = 0
    deadline = None
    for batch in reader:
        batches.append(batch)
        count += len(batch.fingerprints)
        deadline = deadline or time.monotonic() + limit.seconds
        if len(batches) >= workers and (count > limit.samples or time.monotonic() > deadline):
            return batches, False
    return batches, True


def _as_pass(batches: list[_Batch], complete: bool, step_bytes: tuple[float, ...] = ()) -> Pass:
    """Joins the batches' fingerprints into a `Pass`, with their rows if every batch has some."""
    workers = np.array([batch.worker for batch in batches], dtype=np.int64)

    def joined(parts: list[list[list[int]]], rows: Pass | None = None) -> Pass:
        fields = as_table([row for part in parts for row in part])
        made_by = np.repeat(workers, [len(part) for part in parts])
        return Pass(fields, step_bytes, workers=made_by, rows=rows, complete=complete)

    rows = [batch.rows for batch in batches]
    return joined([b.fingerprints for b in batches], joined(rows) if rows and all(rows) else None)


def _keys_by_worker(batches: list[_Batch], complete: bool) -> dict[int, Keys] | None:
    """The sample keys that each worker read, or None if some samples have none."""
    found = {}
    for worker in sorted({batch.worker for batch in batches}):
        own = [batch for batch in batches if batch.worker == worker]
        ids = np.array([key for batch in own for key in batch.keys.ids], dtype=np.int64)
        # What looks like a batch may be one sample, such as an image's three channels.
        counts = sum(batch.samples for batch in own), sum(len(batch.fingerprints) for batch in own)
        if (delivered := next((count for count in counts if count <= len(ids)), None)) is None:
            return None
        shards = {shard for batch in own for shard in batch.keys.shards}
        last = own[-1].keys
        may_resample = last.resamples or not (last.listed or complete)
        found[worker] = Keys(ids, delivered, len(shards), may_resample)
    return found


def _drawn_from(batches: list[_Batch]) -> GeneratorStates:
    """For each worker, the generators that moved with every batch.

    One that shuffles the shards moves only once, and is meant to be the same everywhere.
    """
    found = {}
    for worker in {batch.worker for batch in batches}:
        states = [batch.generators for batch in batches if batch.worker == worker][:WATCHED_BATCHES]
        after_second_batch = states[1] if len(states) > 1 else {}
        found[worker] = {
            name: state
            for name, state in after_second_batch.items()
            if len({each.get(name) for each in states}) == len(states)
        }
    return found


def _is_floating(field: Any) -> bool:
    return isinstance(field, float) or "float" in str(getattr(field, "dtype", ""))
