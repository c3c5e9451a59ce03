"""What a command asks of its ranks. The command has no torch, so each imports it on the rank."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import TYPE_CHECKING, Any

from ddp_bench.schema.case import Case
from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.run import Breakdown
from ddp_bench.schema.trace import Trace, Window

if TYPE_CHECKING:
    from ddp_bench.measure.rank import Rank

_FILES_LISTED, _FILES_WEIGHED = 20_000, 100


def describe(rank: Rank, case: Case) -> LoaderSpec:
    from ddp_bench.data.describe import describe

    return describe(rank.feed(case).loader, rank.feed(case).is_users)


def observe(rank: Rank, case: Case, plan: Window, used_up: bool) -> Trace:
    """A stream that reading uses up is built again for the next run."""
    from ddp_bench.measure.observe import observe

    trace = observe(rank, case, plan)
    if used_up:
        rank.forget()
    return trace


def replay(rank: Rank, case: Case, seconds: float, used_up: bool) -> Trace:
    from ddp_bench.measure.observe import replay

    trace = replay(rank, case, seconds)
    if used_up:
        rank.forget()
    return trace


def repeats(rank: Rank, case: Case) -> str | None:
    from ddp_bench.measure.streams import repeats

    return repeats(rank, case)


def sample_batch(rank: Rank, case: Case) -> Any:
    """Rank 0's first batch."""
    from ddp_bench.measure.observe import one_batch

    batch, _ = one_batch(rank, case, pin=False)
    return None if rank.rank else batch


def pinning_pays(rank: Rank, case: Case) -> bool:
    from ddp_bench.measure.observe import one_batch
    from ddp_bench.workloads.pinning import pinning_pays

    return bool(pinning_pays(one_batch(rank, case, pin=False)[0], rank.device))


def checksum(rank: Rank, case: Case) -> str | None:
    return rank.step(case).checksum()


def break_down(rank: Rank, case: Case, seconds: float, on_rank: int) -> Breakdown | None:
    from ddp_bench.diagnosis.breakdown import break_down
    from ddp_bench.process.isolate import run_isolated

    if rank.rank != on_rank:
        return None
    loader = rank.feed(case).in_process
    with contextlib.suppress(RuntimeError, ValueError):  # the figures stand without it
        return run_isolated(lambda: break_down(loader, seconds, rank.tick), seconds + 1.5)
    return None


def file_bytes(rank: Rank, case: Case) -> int | None:
    """Roughly, the size of the dataset's files, where it names them."""
    from ddp_bench.data.attributes import files_of

    if rank.rank:
        return None
    dataset = rank.loader(case).dataset
    files = list(dict.fromkeys(itertools.islice(files_of(dataset), _FILES_LISTED)))
    some = files[:: len(files) // _FILES_WEIGHED + 1]
    if not (sizes := [os.path.getsize(file) for file in some if os.path.isfile(file)]):
        return None
    more = len(files) == _FILES_LISTED and hasattr(dataset, "__len__")
    return sum(sizes) * (len(dataset) if more else len(files)) // len(sizes)  # type: ignore[arg-type]
