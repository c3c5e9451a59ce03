"""Where a sample's time goes, found by loading samples in this process as a worker would."""

import gc
import heapq
import operator
import reprlib
import statistics
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ddp_bench import _compat
from ddp_bench.data.attributes import nested_datasets
from ddp_bench.diagnosis.function_names import blame
from ddp_bench.diagnosis.sample_reader import Reads, SampleReader
from ddp_bench.diagnosis.stages import timed_stages
from ddp_bench.diagnosis.stopwatch import OTHER, Stopwatch
from ddp_bench.schema.run import Breakdown, SlowSample, Stage

_MOST_STAGES, _MOST_SLOWEST = 24, 5
_GRACE_S = 0.5  # for the sample in hand when time is up


def break_down(
    loader: DataLoader[Any], seconds: float, tick: Callable[[], None] = lambda: None
) -> Breakdown:
    """Reads for about `seconds`, and at least one sample. A later sample that outlasts that is cut
    short, and counts with the time that it had taken. Call this on the main thread of a disposable
    process: it consumes the dataset.
    """
    deadline = perf_counter() + seconds
    packages = {type(part).__module__.partition(".")[0] for part in nested_datasets(loader.dataset)}
    watch = Stopwatch(partial(blame, own_packages=packages - {"torch", "torchvision"}))
    with _as_worker(loader), timed_stages(watch), watch.sampling():
        reader = SampleReader(loader, watch, tick)
        # The first sample pays for lazy imports and opens, so it stands only if it is alone.
        reads = reader.read(deadline=0.0)
        if perf_counter() < deadline:
            watch.cutoff = deadline + _GRACE_S
            later = reader.read(deadline)
            reads = later if later.samples else reads
    return _summarize(reads, loader.dataset)


@contextmanager
def _as_worker(loader: DataLoader[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        gc.freeze()  # or a collection of the inherited heap is charged to some sample
        stack.callback(gc.unfreeze)
        if loader.num_workers and loader.worker_init_fn:  # the dataset may not work without it
            info = SimpleNamespace(id=0, num_workers=1, seed=0, dataset=loader.dataset)
            stack.callback(_compat.set_worker_info, _compat.set_worker_info(info))
            loader.worker_init_fn(0)
        yield


def _summarize(reads: Reads, dataset: Any) -> Breakdown:
    if not reads.samples:
        return Breakdown()
    total_s = sum(reads.stages_s.values())
    named = heapq.nlargest(
        _MOST_STAGES, reads.stages_s.keys() - {OTHER}, reads.stages_s.__getitem__
    )
    groups = {name: [name] for name in named}
    if rest := reads.stages_s.keys() - named:
        groups[OTHER] = list(rest)

    def stage(name: str) -> Stage:
        wall_s = sum(reads.stages_s[part] for part in groups[name])
        cpu_s = sum(reads.stages_cpu_s.get(part, 0.0) for part in groups[name])
        return Stage(
            name=name,
            seconds_per_sample=wall_s / reads.samples,
            cpu_seconds_per_sample=cpu_s / reads.samples,
            share=wall_s / total_s,
        )

    slowest = heapq.nlargest(_MOST_SLOWEST, range(len(reads.keys)), reads.times_s.__getitem__)
    return Breakdown(
        stages=tuple(sorted(map(stage, groups), key=lambda found: -found.share)),
        slowest=tuple(
            SlowSample(sample=_sample_name(dataset, reads.keys[i]), seconds=reads.times_s[i])
            for i in slowest
        ),
        median_sample_s=statistics.median(reads.times_s) if reads.times_s else None,
    )


def _sample_name(dataset: Any, key: Any) -> str:
    try:
        index = operator.index(key)
    except TypeError:
        return key if isinstance(key, str) else reprlib.repr(key)
    return _path_of(dataset, index) or str(index)


def _path_of(dataset: Any, index: int) -> str | None:
    if isinstance(dataset, Subset):
        return _path_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _path_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    # By class, since any other dataset's attributes need not be in the order of its indices.
    classes = {f"{base.__module__}.{base.__name__}" for base in type(dataset).__mro__}
    if "ddp_bench.datasets.image_folder.ImageFolder" in classes:
        return str(dataset.path_of(index))
    if "torchvision.datasets.folder.DatasetFolder" in classes:
        with suppress(LookupError, TypeError):  # a subclass may index it in its own way
            return str(dataset.samples[index][0])
    return None
