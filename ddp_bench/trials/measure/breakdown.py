"""Where a sample's time goes, found by loading samples in this process as a worker would."""

import gc
import heapq
import operator
import reprlib
import signal
import statistics
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ddp_bench.analysis.diagnosis.stages import images_of, making_stages
from ddp_bench.base.records.run import Breakdown, SlowSample, Stage
from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.scheduler import cpu_s_with_children, scheduler_seconds
from ddp_bench.loader.hooks.stack_sampler import StackSampler
from ddp_bench.loader.inspection.as_worker import acting_as_worker
from ddp_bench.trials.measure.sample_reader import Reads, SampleReader, SampleTimeout

_MOST_SLOWEST = 5  # the slowest samples that are named
_INTERVAL_S = 0.002  # nothing is timed meanwhile, so sampling may cost more than in a job
_GRACE_S = 0.5  # the sample in hand gets this much longer when time is up


def break_down(
    loader: DataLoader[Any], seconds: float, tick: Callable[[], None] = lambda: None
) -> Breakdown:
    """Reads for about `seconds`, and at least one sample. A later sample that outlasts that is cut
    short, and counts with the time that it had taken. Call this on the main thread of a disposable
    process: it consumes the dataset.
    """
    deadline = perf_counter() + seconds
    sampler = StackSampler(interval_s=_INTERVAL_S)
    with _worker_conditions(loader):
        reader = SampleReader(loader, tick)
        # The first sample pays for lazy imports and opens, so it stands only if it is alone.
        reads, stages = _sampled(sampler, partial(reader.read, 0.0))
        if (left_s := deadline - perf_counter()) > 0:
            with _cut_short_after(left_s + _GRACE_S):
                later = _sampled(sampler, partial(reader.read, deadline))
            if later[0].samples:
                reads, stages = later
    if not reads.samples:
        return Breakdown()
    slowest = heapq.nlargest(_MOST_SLOWEST, range(len(reads.keys)), reads.times_s.__getitem__)
    return Breakdown(
        stages=tuple(stages),
        slowest=tuple(
            SlowSample(sample=_sample_name(loader.dataset, reads.keys[i]), seconds=reads.times_s[i])
            for i in slowest
        ),
        median_sample_s=statistics.median(reads.times_s) if reads.times_s else None,
        images=images_of(sampler.times),
        approximate=sampler.approximate,
    )


def _sampled(sampler: StackSampler, read: Callable[[], Reads]) -> tuple[Reads, list[Stage]]:
    """Calls `read` while sampling stacks, and divides its time into stages."""

    def clocks() -> tuple[float, float, float]:
        """This thread's CPU time and idle time, and the CPU time of other threads and children."""
        cpu_s = time.thread_time()
        idle_s = perf_counter() - cpu_s - scheduler_seconds().queued_s
        return cpu_s, idle_s, cpu_s_with_children() - cpu_s

    sampler.times = StackTimes(batches=1)
    sampler.since = time.monotonic()
    began = clocks()
    sampler.start()
    try:
        reads = read()
    finally:
        sampler.stop()
    cpu_s, idle_s, others_s = (
        max(0.0, after - before) for before, after in zip(began, clocks(), strict=True)
    )
    helped_s = min(idle_s, others_s)
    samples = max(1, reads.samples)
    return reads, making_stages(sampler.times, cpu_s, idle_s - helped_s, samples, helped_s)


@contextmanager
def _cut_short_after(seconds: float) -> Iterator[None]:
    """Raises `SampleTimeout` inside the block once the seconds have passed."""

    def cut_short(number: int, frame: object) -> None:
        raise SampleTimeout

    previous = signal.signal(signal.SIGALRM, cut_short)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)


@contextmanager
def _worker_conditions(loader: DataLoader[Any]) -> Iterator[None]:
    """Makes this process like a worker: one thread, a frozen heap, and `worker_init_fn` run."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        gc.freeze()  # or a collection of the inherited heap is charged to some sample
        stack.callback(gc.unfreeze)
        if loader.num_workers and loader.worker_init_fn:  # the dataset may not work without it
            stack.enter_context(acting_as_worker(loader))
        yield


def _sample_name(dataset: Any, key: Any) -> str:
    """Names a sample for people: by its file if that is known, or else by its index."""
    try:
        index = operator.index(key)
    except TypeError:
        return key if isinstance(key, str) else reprlib.repr(key)
    return _path_of(dataset, index) or str(index)


def _path_of(dataset: Any, index: int) -> str | None:
    """The file that a sample is read from, for the kinds of dataset that we know."""
    if isinstance(dataset, Subset):
        return _path_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _path_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    # By class, since any other dataset's attributes need not be in the order of its indices.
    classes = {f"{base.__module__}.{base.__name__}" for base in type(dataset).__mro__}
    if "ddp_bench.trials.datasets.image_folder.ImageFolder" in classes:
        return str(dataset.path_of(index))
    if "torchvision.datasets.folder.DatasetFolder" in classes:
        with suppress(LookupError, TypeError):  # a subclass may index it in its own way
            return str(dataset.samples[index][0])
    return None
