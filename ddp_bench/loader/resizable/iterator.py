"""The batches of a tuned loader over a map-style dataset."""

import threading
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
from ddp_bench.loader.safety.live_check import check_dataset
from ddp_bench.loader.safety.loader_rules import OTHER_THREAD
from ddp_bench.loader.safety.state import DatasetState

_CHECKED_BATCHES = 5
_EDITED = "The dataset or the collate function changes in mid-epoch, and workers would miss that."


def resizable_iterator(loader: loaders.Loader, control: LoaderControl) -> Iterator[Any]:
    """An iterator of torch's own base class, whose workers follow `control`."""
    return _compat.new_iterator(loader, lambda base_seed: _Batches(loader, control, base_seed))


class _Batches:
    """Uses the sampler, and starts and ends its workers, when the script's loader would."""

    def __init__(self, loader: loaders.Loader, control: LoaderControl, base_seed: int) -> None:
        self._control, self._own = control, control.given.num_workers
        self._spec = WorkerSpec(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            recorder=control.costs.recorder(loader.collate_fn, None, workers=self._own > 0),
            batched=loader.batch_sampler is not None,
            worker_init_fn=loader.worker_init_fn if self._own else None,
            base_seed=base_seed,
            own_workers=self._own,
            keys=None,
            expected=None,
        )
        control.start_method = loaders.start_method(loader)
        self._maker = BatchMaker(control, self._spec)
        self._indices: IndexStream | None = None
        self._state: DatasetState | None = None  # what added workers see, if the script has none
        self._earlier_batches = 0
        if self._own:
            self._look_at_dataset()
            self._maker.follow_control()

    def begin_epoch(self, sampler: Any, iterator: Iterator[Any]) -> None:
        self._earlier_batches += self._indices.due if self._indices else 0
        self._maker.tasks.clear()
        self._indices, self._issued = IndexStream(sampler, iterator, self._control.costs.drew), 0
        self._control.may_draw_ahead = self._indices.may_draw_ahead
        if self._own:
            for _ in range(self._control.given.queued_batches):
                self._indices.advance()
            self._fill(self._maker.settings.queued_batches)
            self._maker.dispatch()

    def next_batch(self) -> Any:
        control, maker, indices = self._control, self._maker, self._indices
        assert indices
        if indices.is_resized:
            self._put_back(indices)
        if not self._own:
            self._end_workers_if_seen()
            if not maker.tasks or maker.tasks[0].number >= indices.due:
                indices.advance()
            self._fill(1)
        if not maker.tasks:
            if not control.given.persistent_workers:
                maker.close()
            raise StopIteration
        was_ready = maker.tasks[0].answer is not None
        if not (self._own or maker.tasks[0].number):
            self._look_at_dataset()
        control.before_batch()
        if control.check_wanted:
            self._check()
        maker.follow_control()
        self._fill(maker.settings.queued_batches)
        maker.wait_for_first()
        task, get_batch = maker.take_first()
        if self._own:
            indices.advance()
        self._fill(maker.settings.queued_batches)
        maker.dispatch()
        batch = get_batch()
        control.costs.hand_over(task.record_number, task.indices, self._spec.batched, was_ready)
        if not task.number:
            with suppress_in_script(Exception):
                control.batch_tensors = sum(map(torch.is_tensor, leaves(batch)))
        return batch

    def close(self) -> None:
        if self._own:
            self._maker.tasks.clear()
            self._indices = IndexStream((), iter(()), self._control.costs.drew)
        self._maker.close()

    @property
    def processes(self) -> list[Any]:
        pool = self._maker.pool
        return [worker.process for worker in pool.workers] if pool else []

    def _fill(self, depth: int) -> None:
        assert self._indices
        tasks = self._maker.tasks
        while len(tasks) < depth and (drawn := self._indices.take()):
            number, record = self._issued, self._control.costs.new_number()
            tasks.append(Task(number, self._earlier_batches + number, record, drawn[0]))
            self._issued += 1

    def _put_back(self, indices: IndexStream) -> None:
        tasks, early = self._maker.tasks, list[Any]()
        while tasks and tasks[-1].number >= indices.due:
            early.insert(0, tasks.pop().indices)
        self._issued -= len(early)
        indices.put_back(early)

    def _look_at_dataset(self) -> None:
        """A check holds until the script opens or replaces a part of the dataset."""
        control = self._control
        if control.check and control.stateless:
            with suppress_in_script(Exception):
                state = DatasetState(self._spec.dataset, self._spec.collate_fn)
                if state.structure == control.check.structure:
                    self._state = state
                    return
            control.check = None

    def _end_workers_if_seen(self) -> None:
        """A script with no workers may rely on each batch being read when it asks for it."""
        if threading.current_thread() is not threading.main_thread():
            reason = OTHER_THREAD
        elif self._state and self._state.has_changed():
            reason = _EDITED
        else:
            if not self._state and self._issued and self._control.stateless:  # checked by another
                self._look_at_dataset()
            return
        self._state = None
        if not self._control.why_workers_fixed:
            self._control.fix_workers(reason)
        self._maker.close()

    def _check(self) -> None:
        """Nothing reads the dataset while the check does."""
        control, maker = self._control, self._maker
        self._fill(_CHECKED_BATCHES)
        maker.wait_until_idle()
        batches = [task.indices for task in maker.tasks]
        spec = self._spec
        control.check = check_dataset(
            batches,
            spec.batched,
            control.start_method,
            dataset=spec.dataset,
            collate_fn=spec.collate_fn,
            worker_init_fn=spec.worker_init_fn,
            num_workers=self._own,
        )
        control.check_wanted = False
        if not self._own:
            self._look_at_dataset()
