"""Notices a script that edits its dataset in mid-epoch. With no workers, such an edit reaches the
very next batch, and workers would miss it."""

import time

from ddp_bench.data import loaders
from ddp_bench.training.adaptive.checks import dataset_snapshot
from ddp_bench.training.adaptive.pool import WorkerPool
from ddp_bench.training.adaptive.snapshot import StateDigest

_FIRST_STEPS = (1, 2)  # step 0 may be only a wrapper that reads ahead
_INTERVAL_S, _TIME_SHARE = 1.0, 0.001


class EditWatch:
    """Compares the dataset across some of the steps, so that its own reading does not count."""

    def __init__(self) -> None:
        self._steps = -1
        self._due_at = time.monotonic() + _INTERVAL_S
        self._before: StateDigest | None = None

    def before_step(self, loader: loaders.Loader, pool: WorkerPool | None) -> None:
        self._steps += 1
        if self._steps in _FIRST_STEPS or time.monotonic() > self._due_at:
            self._before = pool.dataset if pool and pool.workers else dataset_snapshot(loader)

    def edited_in_step(self, loader: loaders.Loader) -> bool:
        before, self._before = self._before, None
        if before is None:
            return False
        began, edited = time.monotonic(), before != dataset_snapshot(loader)
        self._due_at = began + max(_INTERVAL_S, (time.monotonic() - began) / _TIME_SHARE)
        return edited

    def forget(self) -> None:
        """An epoch begins, and the script may have edited the dataset before it."""
        self._before = None
