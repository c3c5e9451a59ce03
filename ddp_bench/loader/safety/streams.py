"""Checks whether a stream splits its samples among workers."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from ddp_bench.base import _compat
from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.process.process_tree import keep_temporaries_in
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.digest import digest

_SAMPLES = 8  # from each of two workers
_REMEDY = "Split it in __iter__ by torch.utils.data.get_worker_info()."


class _WatchWorkerCount:
    """A worker_init_fn that creates the file `mark` when the dataset asks for `num_workers`."""

    def __init__(self, mark: Path, start: Callable[[int], None] | None) -> None:
        self._mark, self._start = mark, start

    def __call__(self, worker: int) -> None:
        info, mark = get_worker_info(), self._mark

        class Watched:
            def __getattr__(self, name: str) -> Any:
                if name == "num_workers":
                    mark.touch()
                return getattr(info, name)

        _compat.set_worker_info(Watched())
        if self._start:
            self._start(worker)


def isolated_repeats(loader: loaders.Loader, timeout_s: float = 20.0) -> str | None:
    """`stream_repeats` in a fork, for a user's own process. A failed check counts against it."""

    def check() -> str | None:
        keep_temporaries_in(Path(scratch))
        return stream_repeats(loader, Path(scratch))

    with tempfile.TemporaryDirectory(prefix="ddp-bench-") as scratch:
        try:
            return run_isolated(check, timeout_s)
        except (RuntimeError, ValueError) as error:
            return f"It could not be checked that the stream splits itself among workers: {error}"


def stream_repeats(
    loader: loaders.Loader, scratch: Path, tick: Callable[[], object] = lambda: None
) -> str | None:
    """Why several workers would each give the whole stream, if they would. Shuffling and
    augmentation hide repeats, but no stream can split itself without knowing into how many."""
    loader = loaders.with_settings(loader, Settings.of(2, prefetch=1))
    mark = scratch / f"asked-{os.getpid()}"
    mark.unlink(missing_ok=True)
    loader = loaders.altered(
        loaders.with_index_sampler(
            loader, [None if loader.batch_sampler is None else [None]] * 2 * _SAMPLES
        ),
        collate_fn=_tagged,
        worker_init_fn=_WatchWorkerCount(mark, loader.worker_init_fn),
    )
    seen: tuple[list[object], list[object]] = [], []
    for worker, content in itertools.islice(loader, 2 * _SAMPLES):
        tick()
        seen[worker].append(content)
    if not all(seen):
        return None  # one worker has it all, which is slow but right
    if len(set(seen[0])) == _SAMPLES and seen[0] == seen[1]:
        return f"Every worker gives the same samples, so the epoch would repeat them. {_REMEDY}"
    if not mark.exists():
        return f"The stream is not sharded by worker, so each would give all of it. {_REMEDY}"
    return None


def _tagged(samples: Any) -> tuple[int, object]:
    info = get_worker_info()
    return info.id if info else 0, digest(samples)
