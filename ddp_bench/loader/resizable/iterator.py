"""The iterator of a tuned loader: it decides when indices are drawn and batches are returned."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.batches import leaves
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.indices import IndexStream
from ddp_bench.loader.resizable.maker import BatchMaker
from ddp_bench.loader.resizable.worker import Task
from ddp_bench.loader.resizable.worker_loop import WorkerSpec

# Keeping a template and watching the dataset cost some 20 ms at each start of the workers. Epochs
# that are shorter than this do without both, and get more workers only at their start.
_SHORT_EPOCH_S = 2.0


def resizable_iterator(loader: loaders.Loader, control: LoaderControl) -> Iterator[Any]:
    """An iterator of torch's own base class, whose workers follow `control`.

    The loader must have workers and a map-style dataset.
    """
    return _compat.new_iterator(loader, lambda base_seed: _Batches(loader, control, base_seed))


class _Batches:
    """The batches behind a resizable iterator, for as long as the script's workers would live.

    That is one epoch, or all of them with `persistent_workers`.
    """

    def __init__(self, loader: loaders.Loader, control: LoaderControl, base_seed: int) -> None:
        self._control = control
        self._batched = loader.batch_sampler is not None
        self._indices = IndexStream((), iter(()), control.costs.drew)
        self._earlier_batches = 0  # in earlier epochs of the same workers
        self._issued = 0  # the tasks of this epoch
        self._epoch_began = time.monotonic()
        short_lived = not loader.persistent_workers and _is_short(control.last_epoch_s)
        is_fixed = bool(control.why_workers_fixed)
        spec = WorkerSpec(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            recorder=control.costs.recorder(loader.collate_fn, None, workers=True),
            batched=self._batched,
            worker_init_fn=loader.worker_init_fn,
            base_seed=base_seed,
            watches_dataset=not is_fixed and not (short_lived and control.dataset_was_watched),
            peak_is_known=control.worker_peak_bytes > 0,
        )
        keeps_template = not (short_lived or is_fixed)
        self._maker = BatchMaker(control, spec, loaders.start_method(loader), keeps_template)

    def begin_epoch(self, sampler: Any, iterator: Iterator[Any]) -> None:
        """Draws as many batches as the script's loader would at `iter`, and sends them out."""
        control = self._control
        self._earlier_batches += self._indices.due
        self._maker.tasks.clear()
        self._indices = IndexStream(sampler, iterator, control.costs.drew)
        self._issued = 0
        control.may_draw_ahead = self._indices.may_draw_ahead
        for _ in range(control.script_settings.queued_batches):
            self._indices.advance()
        self._send_tasks()

    def next_batch(self) -> Any:
        """Lets the tuner act, waits for the next batch in order, and refills the queue."""
        control = self._control
        maker = self._maker
        indices = self._indices
        if indices.batch_size_changed:
            self._withdraw_early_tasks()
        if not maker.tasks:
            if not control.script_settings.persistent_workers:
                maker.close()
            raise StopIteration
        was_ready = maker.tasks[0].answer is not None
        control.before_batch()
        if maker.follow_control():
            self._send_tasks()
        task = maker.take_first()
        indices.advance()
        self._send_tasks()
        control.last_epoch_s = time.monotonic() - self._epoch_began
        batch = task.batch()
        control.costs.hand_over(task.record_number, task.indices, self._batched, was_ready)
        if task.number == 0:
            with suppress_in_script(Exception):
                control.batch_tensors = sum(map(torch.is_tensor, leaves(batch)))
        return batch

    def close(self) -> None:
        self._maker.tasks.clear()
        self._indices = IndexStream((), iter(()), self._control.costs.drew)
        self._maker.close()

    @property
    def processes(self) -> list[Any]:
        return [worker.process for worker in self._maker.pool.workers]

    def _send_tasks(self) -> None:
        """Fills the queue as far as the settings and the sampler allow."""
        tasks = self._maker.tasks
        while len(tasks) < self._maker.settings.queued_batches and (drawn := self._indices.take()):
            task = Task(
                number=self._issued,
                seed_number=self._earlier_batches + self._issued,
                record_number=self._control.costs.new_number(),
                indices=drawn[0],
            )
            tasks.append(task)
            self._issued += 1
        self._maker.dispatch()

    def _withdraw_early_tasks(self) -> None:
        """Drops the tasks that the script's loader would not have drawn yet, to draw them again."""
        tasks = self._maker.tasks
        early = list[Any]()
        while tasks and tasks[-1].number >= self._indices.due:
            early.insert(0, tasks.pop().indices)
        self._issued -= len(early)
        self._indices.put_back(early)


def _is_short(epoch_s: float | None) -> bool:
    return epoch_s is not None and epoch_s < _SHORT_EPOCH_S
