"""Checks whether a stream splits its samples among workers."""

import itertools
import math
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ddp_bench.base import _compat
from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.process.process_tree import keep_temporaries_in
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.digest import digest

_SAMPLES = 8  # the samples that are compared from each of two workers
_READ_ON_S = 0.7  # a stream that shuffles is read for so long, to see whether the workers overlap
_SAME_SEED = "Shuffle with the same seed in every worker, or only after the split."
_REMEDY = "Split it in __iter__ by torch.utils.data.get_worker_info()."


class _Seen(NamedTuple):
    """What a worker has found out by the time of one of its samples."""

    worker: int
    content: bytes  # a digest of the sample
    shuffles: bool  # it drew from a global generator before its first sample
    state_at_split: bytes | None  # of those generators, if it had drawn before it asked for its id


class _WatchSplit:
    """A `worker_init_fn` and a collate function, which see how a stream splits itself.

    It creates the file `mark` when the dataset asks for `num_workers`.
    """

    def __init__(self, mark: Path, start: Callable[[int], None] | None) -> None:
        self._mark = mark
        self._start = start
        self._asked = False
        self._at_split: bytes | None = None
        self._shuffles: bool | None = None

    def start(self, worker: int) -> None:
        """The `worker_init_fn`. It runs the user's own, and notes the random state after it."""
        info = get_worker_info()
        watch = self

        class Watched:
            """Stands for the `WorkerInfo`, and notices when the stream asks for the number of
            workers."""

            def __getattr__(self, name: str) -> Any:
                if name == "num_workers":
                    watch._note_split()
                return getattr(info, name)

        self._worker = worker
        self._seeded = _random_state()
        _compat.set_worker_info(Watched())
        if self._start:
            self._start(worker)
        self._seeded = _random_state()
        self._at_split = None

    def _note_split(self) -> None:
        """Called whenever the stream asks for the number of workers."""
        self._mark.touch()
        if not self._asked and _random_state() != self._seeded:
            self._at_split = _random_state()
        self._asked = True

    def collate(self, samples: Any) -> _Seen:
        """The collate function. In place of the batch, it returns what has been seen."""
        if self._shuffles is None:
            self._shuffles = _random_state() != self._seeded
        return _Seen(self._worker, digest(samples), self._shuffles, self._at_split)


def _random_state() -> bytes:
    return digest((hash(random.getstate()[1]), np.random.get_state(), torch.get_rng_state()))


def isolated_repeats(loader: loaders.Loader, timeout_s: float = 20.0) -> str | None:
    """Runs `stream_repeats` in a fork, to spare the user's process.

    A failed check is an objection.
    """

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
    """Why several workers would repeat some of the stream's samples, or None if they would not.

    Two real workers read it, seeded as torch seeds them. Shuffling and augmentation hide repeats,
    but no stream can split itself without knowing into how many parts, nor shuffle differently in
    each worker before it does.
    """
    loader = loaders.with_settings(loader, Settings.of(2, prefetch=4))
    mark = scratch / f"asked-{os.getpid()}"
    mark.unlink(missing_ok=True)
    watch = _WatchSplit(mark, loader.worker_init_fn)
    one_sample = None if loader.batch_sampler is None else [None]
    loader = loaders.altered(
        loaders.with_index_sampler(loader, itertools.repeat(one_sample)),
        collate_fn=watch.collate,
        worker_init_fn=watch.start,
    )
    contents: tuple[list[bytes], list[bytes]] = [], []
    latest: dict[int, _Seen] = {}
    read_on_until = math.inf
    for count, seen in enumerate(loader, 1):
        tick()
        contents[seen.worker].append(seen.content)
        latest[seen.worker] = seen
        read_on_until = min(read_on_until, time.monotonic() + _READ_ON_S)
        if count >= 2 * _SAMPLES and not (seen.shuffles and time.monotonic() < read_on_until):
            break
    if not all(contents):
        return None  # one worker has it all, which is slow but right
    first, second = (own[:_SAMPLES] for own in contents)
    if len(set(first)) == _SAMPLES and first == second:
        return f"Every worker gives the same samples, so the epoch would repeat them. {_REMEDY}"
    if not mark.exists():
        return f"The stream is not sharded by worker, so each would give all of it. {_REMEDY}"
    are_distinct = all(len(set(own)) == len(own) for own in contents)
    shared = set(contents[0]) & set(contents[1])
    if are_distinct and len(shared) > 1:
        return f"Two workers both gave {len(shared):,} of the same samples. {_SAME_SEED}"
    if latest[0].state_at_split != latest[1].state_at_split:
        return (
            "The stream draws random numbers before it splits itself among the workers, which "
            f"torch seeds apart. So they may repeat some samples and miss others. {_SAME_SEED}"
        )
    return None
