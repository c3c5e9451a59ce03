"""The iterator of an adaptive loader over a map-style dataset."""

import time
import weakref
from typing import Any

import torch

from ddp_bench import _compat
from ddp_bench.data import loaders
from ddp_bench.data.batches import leaves
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.indices import IndexStream
from ddp_bench.training.adaptive.maker import BatchMaker
from ddp_bench.training.adaptive.report import global_rank
from ddp_bench.training.adaptive.seeds import batch_seed
from ddp_bench.training.adaptive.worker import Task


class AdaptiveIterator(_compat.Resettable):
    """Uses the sampler and the generators exactly as a DataLoader's iterator with the user's
    workers does, or with one worker if the user has none."""

    def __init__(self, control: LoaderControl) -> None:
        self._control, loader = control, control.loader
        self._sampler, self._rank = loaders.index_sampler(loader), global_rank()
        iter(self._sampler)  # as torch does, before it draws the seed and starts the sampler again
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        self._base_seed, self._epoch = int(seed), -1
        self._maker = BatchMaker(control, self._base_seed)
        weakref.finalize(self, self._maker.close)
        self.restart()

    def restart(self) -> None:
        control = self._control
        self._began, self._start_s = time.monotonic(), 0.0
        self._epoch, self._issued = self._epoch + 1, 0
        self._maker.tasks.clear()
        self._maker.follow_control()  # a sampler's shuffling need not be copied into the workers
        self._indices = IndexStream(control)
        control.edits.forget()
        self._fill()

    def close(self) -> None:
        self._maker.close()

    def __iter__(self) -> "AdaptiveIterator":
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        control, maker = self._control, self._maker
        if not maker.tasks:
            self._finish()
            raise StopIteration
        watched = not (control.given.num_workers or control.edited_in_epoch)
        if watched and control.edits.edited_in_step(control.loader):
            maker.give_up_workers()
        control.costs.was_ready = maker.tasks[0].result is not None
        control.before_batch()
        if maker.follow_control():
            self._fill()
        batch, error = maker.finish_first()
        if not maker.tasks.popleft().number:
            self._start_s = time.monotonic() - self._began
            control.batch_tensors = sum(map(torch.is_tensor, leaves(batch)))
        self._indices.delivered()
        self._fill()
        if watched:
            control.edits.before_step(control.loader, maker.pool)
        if isinstance(error, Exception):
            raise error
        if error:
            error.reraise()
        return batch

    def _fill(self) -> None:
        maker, costs = self._maker, self._control.costs
        while len(maker.tasks) < (maker.settings.queued_batches or 1):
            if not (drawn := self._indices.take()):
                break
            costs.follow(self._indices)
            seed = batch_seed(self._base_seed, self._rank, self._epoch, self._issued)
            maker.tasks.append(Task(self._issued, seed, costs.indices(drawn[0], to_workers=True)))
            self._issued += 1
        maker.dispatch()

    def _finish(self) -> None:
        control = self._control
        if not control.given.persistent_workers and (pool := self._maker.release_pool()):
            control.give_pool(pool, self._start_s / (time.monotonic() - self._began))
