"""Notes the key of each sample of a stream, which no augmentation or batching can hide.

A WebDataset pipeline drops its keys at `to_tuple`, so they are taken from the last stage that has
them. Following it patches webdataset, which is done only in a disposable process.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from ddp_bench.checks.audit.fingerprints import short_digest


@dataclass(frozen=True)
class BatchKeys:
    """The keys that were read while one batch was made."""

    ids: list[int]
    shards: set[int]
    listed: bool  # the shards come from a list
    resamples: bool  # they are drawn with replacement, or from a source that may never end


class _Log(threading.local):
    """The sample keys that this thread has read."""

    def __init__(self) -> None:
        self.keys: list[tuple[Any, Any, int]] = []  # shard, key, and pass over the shards
        self.passes: Counter[Any] = Counter()  # by pipeline
        self.listed = True
        self.resamples = False


_log = _Log()


def follow_pipelines() -> None:
    """Makes every stage of every WebDataset pipeline in this process log the keys it yields."""
    kind = getattr(sys.modules.get("webdataset"), "DataPipeline", None)
    if kind is None or kind.invoke.__module__ == __name__:
        return
    invoke = kind.invoke

    def followed(pipeline: Any, stage: Any, *inputs: Any, **options: Any) -> Iterator[Any]:
        """Stands in for `DataPipeline.invoke`.

        A stage with no inputs is the source of the shards.
        """
        if not inputs:
            _log.passes[pipeline] += 1
            listed = isinstance(stage, Sized | kind)
            _log.listed &= listed
            _log.resamples |= "Resampled" in type(stage).__name__
            _log.resamples |= not listed and pipeline.repetitions != 1
        return _logged(invoke(pipeline, stage, *inputs, **options), _log.passes[pipeline])

    kind.invoke = followed


def init_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn` for spawned workers, which do not inherit the patch."""
    follow_pipelines()
    if worker_init_fn:
        worker_init_fn(worker)


def take_keys(samples: list[Any]) -> BatchKeys:
    """The keys logged since the last batch. With no pipeline, the samples' own `__key__`."""
    keys = _log.keys
    _log.keys = []
    if _log.passes:
        shards = {short_digest(shard) for shard, _, _ in keys}
        return BatchKeys(list(map(short_digest, keys)), shards, _log.listed, _log.resamples)
    ids = [short_digest(key) for sample in samples for key in _own_keys(sample)]
    return BatchKeys(ids, set(ids), listed=False, resamples=False)


def _logged(items: Iterable[Any], number: int) -> Iterator[Any]:
    """Passes a stage's items on, and logs each one's key.

    That replaces the keys which earlier stages logged while the item was made, since this stage may
    have dropped those samples, or may still hold them.
    """
    mark = len(_log.keys)
    keyed = False
    for item in items:
        if isinstance(item, dict) and isinstance(item.get("__key__"), str) and "__url__" in item:
            _log.keys[mark:] = [(item["__url__"], item["__key__"], number)]
            keyed = True
        yield item
        mark = len(_log.keys)
    if keyed:
        del _log.keys[mark:]


def _own_keys(sample: Any) -> list[tuple[Any, Any]]:
    """One key, or several if the sample is a batch. A key may recur in another shard."""
    if not isinstance(sample, Mapping) or sample.get("__key__") is None:
        return []
    keys = _as_list(sample["__key__"])
    shards = _as_list(sample.get("__url__"))
    return list(zip(cycle(shards), keys))


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list) else [value]
