"""One rank's part in one observation, which is one fresh run of a loader.

It copies the loader with the window's settings, runs the timed loop on it, and returns the times
and the batches' costs as a `Trace`.
"""

import dataclasses
import itertools
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.offsets import moved_since, read_positions
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.trace import Array, Trace, Window
from ddp_bench.base.telemetry import usage
from ddp_bench.loader.hooks.recorder import Recorder
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.batches import batch_bytes, count_samples, leaves
from ddp_bench.loader.inspection.page_cache import drop_files
from ddp_bench.trials.measure.cursor import Cursor, TimedSampler
from ddp_bench.trials.measure.lockstep import run_together
from ddp_bench.trials.measure.loop import TimedLoop
from ddp_bench.trials.measure.rank_state import RankState
from ddp_bench.trials.measure.speed_ups import sped_up
from ddp_bench.trials.measure.workers import FAILED_GRACE_S, TrialWorkers
from ddp_bench.trials.steps.grouped import GroupedStep
from ddp_bench.trials.steps.step import Step


def observe(rank: RankState, case: Case, window: Window, keep_batches: bool = False) -> Trace:
    """Runs the loader once, as the window says, and returns this rank's trace.

    With `keep_batches`, the batches are kept for replaying through a real step.
    """
    loader, sampler, recorder = _timed_loader(rank, case, window)
    state = rank.state(case)
    workers = window.settings.num_workers
    step = rank.step(case) if window.stepped else Step()
    if case.fetch_batches > 1 and window.stepped:
        step = GroupedStep(step, case.fetch_batches)
    stream = loaders.is_stream(loader)
    batched = loader.batch_sampler is not None
    batch_size = loader.batch_size or 1
    counts = list[int]()
    kept = list[Any]()
    if workers:
        rank.prepare_workers(loader)
    positions = read_positions() if workers else {}

    def look(batch: Any) -> None:
        counts.append(0 if batched else count_samples(batch))
        if keep_batches:
            kept.append(batch)

    with sped_up(loader, window), ExitStack() as on_exit:
        processes = TrialWorkers(loader, rank.guard, rank.scratch)
        grace_s = FAILED_GRACE_S
        on_exit.callback(lambda: processes.stop(grace_s))
        # First do all that must not be timed.
        state.cursor.seek(window.position)
        if window.rehearse or window.settings.persistent_workers:
            recorder.clear()
            _read_untimed(rank, window, processes, sampler, _first_epoch(state.cursor, window))
        if case.page_cache == "cold":
            _drop_files(rank, case)
        if loader.pin_memory and state.sample_batches:
            _reserve_pinned(state.sample_batches[0][0], window.settings.queued_batches + 2)
        dealt = state.cursor.deal(1 if window.mixed else window.batches - window.lead)
        source = state.cursor.epoch() if window.whole else dealt
        if window.speed_up == "cache":
            cached = list(itertools.islice(source, window.batches))
            _read_untimed(rank, window, processes, sampler, cached)
            source = iter(cached) if window.whole else itertools.cycle(cached)
        recorder.clear()
        sampler.load(source, window.batches)
        loop = TimedLoop(step, rank.heartbeat, window)
        with _cpu_use() as used:
            trace = run_together(
                rank,
                case,
                loop,
                processes,
                lambda: usage.process_tree_memory(processes.pids if rank.guard else None),
                look if keep_batches or not batched else None,
            )
            made = recorder.rows(loop.origin)
            grace_s = 1.0 + 3 * float((made["end_s"] - made["start_s"]).max(initial=0.0))
            processes.stop(grace_s)

    # Count the samples. A stream's batches are full, but for those that its workers ended on.
    steps = len(trace.arrived_s)
    made = recorder.rows(loop.origin)
    if stream and len(made) >= steps:  # a worker that has run out of data skips its numbers
        made["batch"] = np.arange(len(made))
    sizes: list[int] | Array = counts if not batched else sampler.sizes[:steps]
    if stream and batched:
        sizes = np.full(steps, batch_size)
        sizes[-1] -= made["short_by"][(made["batch"] < steps) | (not trace.cut_short)].sum()
    if keep_batches:
        state.sample_batches = list(zip(kept, map(int, sizes), strict=True))
    return dataclasses.replace(
        trace,
        samples=int(sum(sizes)),
        batch_bytes=batch_bytes(loop.spare_batch),
        shared_bytes=batch_bytes(list(filter(torch.is_tensor, leaves(loop.spare_batch)))),
        slow_batches=1 if window.settings.persistent_workers else window.slow_batches,
        sampler_s=0.0 if window.whole else state.cursor.start_s,
        draws_s=sampler.draws_s * steps / max(steps, len(sampler.sizes)),
        made=made,
        parts=np.array(sampler.parts) if any(sampler.parts) else None,
        shared_file=moved_since(positions),
        cpu_s=used["cpu_s"] - trace.memory_cpu_s,
        host_cpu_s=used["host_cpu_s"] - trace.memory_cpu_s,
        host_s=used["host_s"],
    )


def _timed_loader(
    rank: RankState, case: Case, window: Window
) -> tuple[loaders.Loader, TimedSampler, Recorder]:
    """A copy of the rank's loader with the window's settings, whose batches are timed."""
    state = rank.state(case)
    settings = window.settings
    loader = state.loader if settings.num_workers else state.in_process
    loader = loaders.with_settings(loader, settings)
    if window.fork and settings.persistent_workers and not loaders.asks_for_spawn(loader):
        loader = loaders.forking(loader)
    warnings.filterwarnings("ignore", "This DataLoader will create")  # on purpose
    sampler = TimedSampler(to_workers=settings.num_workers > 0)
    full_size = loader.batch_size if loaders.is_stream(loader) else None
    recorder = Recorder(loader.collate_fn, rank.scratch / f"batches-{os.getpid()}", full_size)
    pin = settings.pin_memory and rank.device.type == "cuda"
    loader = loaders.with_index_sampler(loader, sampler)
    return loaders.altered(loader, collate_fn=recorder, pin_memory=pin), sampler, recorder


def _first_epoch(cursor: Cursor, window: Window) -> list[tuple[int, Any]]:
    """The batches to read first, untimed, since the figure is that of an epoch after the first."""
    if window.rehearse:
        return list(itertools.islice(cursor.epoch(), window.batches))
    batches = window.settings.num_workers * window.slow_batches
    return list(itertools.islice(cursor.deal(batches), batches))


def _read_untimed(
    rank: RankState,
    window: Window,
    loader: Iterable[Any],
    sampler: TimedSampler,
    batches: list[tuple[int, Any]],
) -> None:
    """Drains these batches from the loader, with no step."""
    sampler.load(iter(batches), len(batches))
    TimedLoop(Step(), rank.heartbeat, Window(window.settings, len(batches), whole=True)).run(loader)


def _reserve_pinned(batch: Any, count: int) -> None:
    """Has torch cache pinned memory for a full queue, as it has by a job's second epoch.

    Allocating it holds up the step, and a queue that fills slowly would go on doing so through the
    window.
    """
    tensors = filter(torch.is_tensor, leaves(batch))
    sizes = [tensor.nbytes for tensor in tensors if tensor.layout is torch.strided] * count
    blocks = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for size in sizes]
    blocks.clear()


@contextmanager
def _cpu_use() -> Iterator[dict[str, float]]:
    """On leaving, the dict holds what this rank's processes and the whole host used meanwhile."""

    def read() -> dict[str, float]:
        cpu_s = usage.process_tree_cpu_s()
        host_cpu_s = usage.host_cpu_s()
        return {"cpu_s": cpu_s, "host_cpu_s": host_cpu_s, "host_s": time.monotonic()}

    used = read()
    yield used
    used.update({name: value - used[name] for name, value in read().items()})


def _drop_files(rank: RankState, case: Case) -> None:
    """Drops the dataset's files from the page cache, once no rank is reading them."""
    files = rank.state(case).files
    if not files:
        raise UserError(
            f"--page-cache cold found no files in {case.dataset}: give the dataset a files() "
            "method that returns their paths, or drop the flag."
        )
    rank.gather(None)
    drop_files(files, rank.tick)
