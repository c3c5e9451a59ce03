"""Reads an iterable dataset, which may never end, and keeps fingerprints in place of its data.

An *item* is one thing that the stream yields. Usually that is one sample. But under a `batch_size`
of None or 1 it may be a whole batch that the dataset has made itself, and the two cannot always be
told apart. Such an item is therefore fingerprinted twice: whole, and as *rows* along its first
dimension.
"""

import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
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
    fingerprints: list[list[int]]  # for each item, a digest of each of its fields
    rows: list[list[int]]  # the same for each row of its one item; empty if items are samples
    size_bytes: int
    floating: frozenset[int]  # the positions of the fields that hold floating-point numbers
    generators: dict[str, bytes]  # each one's state after this batch, if they were inspected
    keys: read_keys.BatchKeys
    samples: int  # the number of its items or, if the item is a batch, of the samples in that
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
        self._had_usual_reset = False  # after the latest item
        self._gets_lists = loader.batch_size is not None and not frozen  # or else single items
        self._items_may_be_batches = loader.batch_size in (None, 1)
        self._batches = 0
        self._generators: dict[str, Any] = {}

    def __call__(self, fetched: Any) -> _Batch:
        items = fetched if self._gets_lists else [fetched]
        info = get_worker_info()
        self._batches += 1
        inspects = self._watch_all or self._batches <= WATCHED_BATCHES
        if inspects:
            self._find_generators()
        comparable = self._had_usual_reset
        if self._frozen:
            self._reset_generators()
        fields = fields_of(items[0]) if inspects else []
        return _Batch(
            worker=info.id if info else 0,
            fingerprints=[fingerprint(item) for item in items],
            rows=rows_of(items[0]) if self._items_may_be_batches else [],
            size_bytes=batch_bytes(items),
            floating=frozenset(i for i, field in enumerate(fields) if _is_floating(field)),
            generators=generators.states_of(self._generators) if inspects else {},
            keys=read_keys.take_keys(items),
            samples=samples_in(items[0]) if self._items_may_be_batches else len(items),
            comparable=comparable,
        )

    def _find_generators(self) -> None:
        """Collects the dataset's generators, and those that are only variables in `__iter__`."""
        own = generators.dataset_generators(self._dataset.get())
        known = set(map(id, own.values()))
        local = generators.local_generators().items()
        self._generators = own | {name: part for name, part in local if id(part) not in known}

    def _reset_generators(self) -> None:
        """Seeds every generator: with the usual seed or, for the perturbed share, with another."""
        self._had_usual_reset = random.Random(self._batches).random() >= self._perturbed_share
        seed = generators.FROZEN_SEED + (0 if self._had_usual_reset else self._batches)
        generators.freeze(self._generators.values(), seed)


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

    def joined(by_batch: list[list[list[int]]]) -> Pass:
        fields = as_table([digests for batch in by_batch for digests in batch])
        made_by = np.repeat(workers, [len(batch) for batch in by_batch])
        return Pass(fields, step_bytes, workers=made_by, complete=complete)

    of_items = joined([batch.fingerprints for batch in batches])
    if batches and all(batch.rows for batch in batches):
        return replace(of_items, rows=joined([batch.rows for batch in batches]))
    return of_items


def _keys_by_worker(batches: list[_Batch], complete: bool) -> dict[int, Keys] | None:
    """The sample keys that each worker read, or None if some samples have none."""
    found = {}
    for worker in sorted({batch.worker for batch in batches}):
        own = [batch for batch in batches if batch.worker == worker]
        ids = np.array([key for batch in own for key in batch.keys.ids], dtype=np.int64)
        # Each delivered sample has a key, so there cannot be more samples than keys. If there seem
        # to be, what looked like a batch was one sample, such as an image with three channels.
        delivered = sum(batch.samples for batch in own)
        if delivered > len(ids):
            delivered = sum(len(batch.fingerprints) for batch in own)
        if delivered > len(ids):
            return None
        shards = {shard for batch in own for shard in batch.keys.shards}
        last = own[-1].keys
        # Shards that do not come from a list may be drawn for ever, unless the stream did end.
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
