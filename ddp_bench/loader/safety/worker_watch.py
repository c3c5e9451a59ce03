"""Watches the dataset in a worker of a live job, as that worker makes the script's own batches.

The number of workers may change only if a batch does not depend on which worker makes it. No
sample is read for this check. It looks for three signs: the dataset or the collate function
changes (it counts, draws from a generator of its own or fills a cache), `worker_init_fn` changes
them, or they ask which worker they are in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.peak_memory import OwnPeak
from ddp_bench.loader.safety.loader_rules import why_own_generator
from ddp_bench.loader.safety.state import DatasetState

_ASKS_FOR_WORKER = (
    "The dataset or the collate function asks get_worker_info() which worker it is in, so a batch "
    "may depend on the number of workers."
)
_CHANGED_BY_INIT = (
    "worker_init_fn changes the dataset ({}), so a batch may depend on which worker makes it."
)
_CHANGES_ITSELF = (
    "The dataset or the collate function changes as it is read ({}). It may count, or fill a cache "
    "that new workers would lack."
)
_CANNOT_WATCH = "The dataset's attributes could not be looked into."


class WorkerReport(NamedTuple):
    """What a worker has seen so far."""

    why_workers_fixed: str | None  # a sentence, or None if it has seen no reason
    peak_bytes: int  # of the memory that it does not share; 0 if it was not read


class WorkerWatch:
    """Compares the dataset as it was after the worker's first batch with how it is later.

    The first batch is left out, since many datasets open their files in it. The comparison is made
    after batches 2, 4, 8 and so on, so that it costs a long epoch next to nothing.
    """

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], is_on: bool, peak_is_known: bool
    ) -> None:
        self._peak = OwnPeak(peak_is_known)
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._is_on = is_on
        self._batches = 0
        self._state: DatasetState | None = None
        self._reason: str | None = None
        self._asked_for_worker = False

    def worker_info(self, worker_id: int, count: int, seed: int) -> Any:
        """What `get_worker_info()` is to return. It tells us when one of its numbers is read."""

        def note() -> None:
            self._asked_for_worker = True

        return _compat.observed_worker_info(worker_id, count, seed, self._dataset, note)

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """Call `worker_init_fn` inside this. It is free to use the worker's id for seeds."""
        before = self._look() if self._is_on else None
        yield
        self._asked_for_worker = False
        if before and (change := before.first_change()):
            self._reason = _CHANGED_BY_INIT.format(change)

    def after_batch(self) -> WorkerReport | None:
        """Call it after each batch. It returns a report after a few of them."""
        if not self._is_on:
            return None
        self._batches += 1
        is_power_of_two = self._batches.bit_count() == 1
        if self._asked_for_worker:
            self._reason = _ASKS_FOR_WORKER
        elif self._batches == 1:
            self._state = self._look()
            if self._state:
                self._reason = self._reason or why_own_generator(self._state.objects)
        elif is_power_of_two and self._state and (change := self._state.first_change()):
            self._reason = _CHANGES_ITSELF.format(change)
        if not (self._reason or (is_power_of_two and self._batches > 1)):
            return None
        self._is_on = not self._reason
        return WorkerReport(self._reason, self._peak.read())

    def _look(self) -> DatasetState | None:
        """Notes the dataset's present state.

        A dataset that cannot be looked into keeps its workers.
        """
        with suppress(Exception):
            return DatasetState(self._dataset, self._collate_fn)
        self._reason = _CANNOT_WATCH
        return None
