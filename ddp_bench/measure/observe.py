"""One rank's part in one fresh run of a loader."""

import copy
import dataclasses
import os
import time
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from ddp_bench.data import loaders
from ddp_bench.data.batches import batch_bytes, count_samples, leaves
from ddp_bench.data.page_cache import drop_files
from ddp_bench.errors import UserError
from ddp_bench.measure.cursor import TruncatedSampler
from ddp_bench.measure.loop import timed_epoch
from ddp_bench.measure.rank import Rank
from ddp_bench.measure.recorder import Recorder
from ddp_bench.process.offsets import moved_since, read_positions
from ddp_bench.schema.case import Case
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Trace, Window
from ddp_bench.telemetry.usage import host_cpu_s, process_tree_cpu_s, reset_peak_memory
from ddp_bench.workloads.step import Step


def observe(rank: Rank, case: Case, plan: Window) -> Trace:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # on purpose
    feed, workers = rank.feed(case), plan.settings.num_workers
    step = rank.step(case) if plan.stepped else Step()
    loader = loaders.with_settings(feed.loader if workers else feed.in_process, plan.settings)
    if rank.device.type != "cuda":  # nothing to pin for; and a fork of a live rank cannot pin
        loader = loaders.altered(loader, pin_memory=False)
    _refuse_detached(loader)
    positions = read_positions() if workers else {}
    stream, batched = loaders.is_stream(loader), loader.batch_sampler is not None

    cut = TruncatedSampler(to_workers=workers > 0)
    rows = rank.scratch / f"made-{os.getpid()}"
    recorder = Recorder(loader.collate_fn, rows, loader.batch_size if stream else None)
    loader = loaders.altered(loaders.with_index_sampler(loader, cut), collate_fn=recorder)
    if plan.fork and plan.settings.persistent_workers:
        loader = loaders.forking(loader)
    counts: list[int] = []
    try:
        feed.cursor.seek(plan.position)
        if plan.settings.persistent_workers:  # the one-off start is not part of the figure
            recorder.clear()
            cut.load(iter(feed.cursor), workers)
            timed_epoch(loader, Step(), rank.heartbeat)
        if case.page_cache == "cold":
            _drop_files(rank, case)
        recorder.clear()
        cut.load(feed.cursor.epoch() if plan.whole else iter(feed.cursor), plan.batches)
        look = None if batched else lambda batch: counts.append(count_samples(batch))
        trace, began, spare = _run(rank, loader, step, plan, stream, look)
        made = recorder.rows(began)
    finally:
        loaders.stop_workers(loader)

    batches = len(trace.arrived_s)
    if not batched:
        samples = sum(counts)
    elif stream:
        samples = batches * (loader.batch_size or 1) - int(made["short_by"].sum())
    else:
        samples = cut.indices
    if not workers and batches == 1 and feed.sample_batch is None:
        feed.sample_batch = spare, samples
    return dataclasses.replace(
        trace,
        samples=samples,
        batch_bytes=batch_bytes(spare),
        shared_bytes=batch_bytes([leaf for leaf in leaves(spare) if torch.is_tensor(leaf)]),
        sampler_s=0.0 if plan.whole else feed.cursor.start_s,
        made=made,
        shared_file=moved_since(positions),
    )


def one_batch(rank: Rank, case: Case, pin: bool) -> tuple[Any, int]:
    """A batch and the samples in it. The first run's is used again, as reading may be slow."""
    feed = rank.feed(case)
    if feed.sample_batch is None:
        observe(rank, case, Window(Settings(), 1, position=0, stepped=False))
    assert feed.sample_batch is not None
    batch, samples = feed.sample_batch
    return pin_memory(batch) if pin else batch, samples


def replay(rank: Rank, case: Case, seconds: float) -> Trace:
    """Feeds one batch to the step again and again: the rate that no loader can pass. It warms
    the step up, too."""
    step, on_gpu = rank.step(case), rank.device.type == "cuda"
    batch, samples = one_batch(rank, case, pin=on_gpu)

    def run(steps: int) -> Trace:
        plan = Window(Settings(), steps, position=0)
        trace = _run(rank, (copy.copy(batch) for _ in range(steps)), step, plan)[0]
        return dataclasses.replace(trace, samples=steps * samples)

    run(3 if on_gpu else 1)  # cuDNN picks its kernels and DDP rebuilds its buckets
    once = run(1)
    steps = min(1000, int(seconds / max(rank.gather(once.ended_s))))
    return run(steps) if steps > 1 else once


def _run(
    rank: Rank,
    batches: Iterable[Any],
    step: Step,
    plan: Window,
    stream: bool = False,
    look: Any = None,
) -> tuple[Trace, float, Any]:
    reset_peak_memory()
    cpu_s, host_s, outset = process_tree_cpu_s(), host_cpu_s(), time.monotonic()
    rank.gather(None)
    step.begin()
    trace, began, spare = timed_epoch(batches, step, rank.heartbeat, plan.sample_memory_at, look)
    cpu_s = process_tree_cpu_s() - cpu_s - trace.weighing_s
    done = len(trace.arrived_s)
    if not done:
        raise UserError(
            f"The loader gives no batches on rank {rank.rank}: the dataset is empty, or smaller "
            "than one batch with drop_last. Check its source, or use a smaller batch size."
        )
    # A stream may end sooner here than elsewhere. Keep stepping, so that no rank waits for ever.
    for _ in range(plan.batches - done if stream and step.lockstep and rank.world_size > 1 else 0):
        step(copy.copy(spare))
        rank.tick()
    step.drain()
    use = step.end()
    host_s, elapsed_s = host_cpu_s() - host_s - trace.weighing_s, time.monotonic() - outset
    rank.gather(None)  # tidying up must not take cores from a rank that is still timed
    trace = dataclasses.replace(
        trace,
        cpu_s=cpu_s + use.remote_cpu_s,
        step_cpu_s=trace.step_cpu_s + use.remote_cpu_s,
        host_cpu_s=host_s,
        host_s=elapsed_s,
        busy_s=None if use.busy_s is None else np.array(use.busy_s[:done]),
        gpu_memory_bytes=use.gpu_memory_bytes,
        nvml_utilization=use.nvml_utilization,
        all_reduce_s=use.all_reduce_s,
    )
    return trace, began, spare


def _refuse_detached(loader: loaders.Loader) -> None:
    """A subclass may read from an iterator that it made once, whatever its settings say now."""
    if type(loader).__iter__ is not DataLoader.__iter__ and any(
        isinstance(part, DataLoader | _BaseDataLoaderIter) for part in vars(loader).values()
    ):
        raise UserError(
            f"{type(loader).__name__} reads from an iterator or loader of its own, so its "
            "settings cannot be changed: pass the plain DataLoader, or the Dataset."
        )


def _drop_files(rank: Rank, case: Case) -> None:
    files = rank.feed(case).files
    if not files:
        raise UserError(
            f"--page-cache cold found no files in {case.dataset}: give the dataset a files() "
            "method that returns their paths, or drop the flag."
        )
    rank.gather(None)
    drop_files(files, rank.tick)
