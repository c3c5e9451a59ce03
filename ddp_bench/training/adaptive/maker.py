"""Turns tasks into batches, with workers or without, whatever fails on the way."""

import itertools
import re
import time
from collections import deque
from typing import Any

from ddp_bench import _compat
from ddp_bench.schema.settings import Settings
from ddp_bench.training.adaptive.checks import dataset_snapshot
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.pinning import pin_function
from ddp_bench.training.adaptive.pool import WorkerPool
from ddp_bench.training.adaptive.worker import Pin, Task, Worker

_POLL_S = 0.05
_MOST_FAILURES = 3  # of one batch, at the user's own settings
_EXHAUSTED = re.compile("shared memory|shm|No space left|Too many open files|MemoryError|mmap")


class BatchMaker:
    """Add to `tasks` and call `dispatch`; `finish_first` then returns their batches in order."""

    def __init__(self, control: LoaderControl, base_seed: int) -> None:
        loader, self._control, self._base_seed = control.loader, control, base_seed
        self.tasks: deque[Task] = deque()
        self.settings = control.given
        self.pool: WorkerPool | None = None
        self._collate = control.costs.collate(loader)
        batched = loader.batch_sampler is not None
        self._fetch = _compat.map_fetcher(loader.dataset, batched, self._collate)
        self._seeded, self._own = control.seeded, control.given.num_workers
        self._wanted: Settings | None = None
        self._pin: Pin | None = None
        self._tended_at = 0.0

    def follow_control(self) -> bool:
        """Starts or retires workers if the settings have changed, and says whether they had."""
        control = self._control
        if control.settings is self._wanted:
            return False
        while control.settings is not self._wanted:
            wanted = self._wanted = control.settings
            try:
                self._apply(wanted)
            except Exception as error:
                if wanted == control.given:
                    raise
                control.fail(f"starting workers failed ({error})")
                if control.settings is wanted:
                    control.settings = control.given
        control.now_running(self.settings)
        control.starting = bool(self.pool and self.pool.starting)
        return True

    def dispatch(self) -> None:
        if self.pool and self.pool.workers:
            tasks = itertools.islice(self.tasks, self.settings.queued_batches)
            prefetch, in_turn = self.settings.prefetch_factor or 1, not self._control.stateless
            self.pool.dispatch(tasks, prefetch, in_turn, self._own)

    def finish_first(self) -> tuple[Any, Any]:
        """The first task's batch, or else the wrapped exception that making it raised."""
        task, pool, began = self.tasks[0], self.pool, time.monotonic()
        while pool:
            pool.news.clear()
            if time.monotonic() > self._tended_at + _POLL_S:
                self._tend(pool)
            if task.result and self._is_final(task):
                return task.result[:2]
            if not task.worker and not (self._own if task.suspect else self.settings.num_workers):
                break
            self.dispatch()
            if 0 < (timeout_s := self._control.loader.timeout) < time.monotonic() - began:
                if self.settings == self._control.given:
                    raise RuntimeError(f"DataLoader timed out after {timeout_s} seconds")
                self._control.settings, began = self._control.given, time.monotonic()
                self._control.on_failure(self.settings, "the loader's timeout was reached")
                self._fall_back(None, [task.worker] if task.worker else [])
            pool.news.wait(_POLL_S)
        try:
            batch = self._seeded(task.seed, lambda: self._fetch(_unpickled(task.indices)))
        except Exception as error:
            return None, error
        if task.suspect:
            self._fall_back(task.suspect)
        return self._pin(batch) if self._pin else batch, None

    def give_up_workers(self) -> None:
        """The script has edited the dataset, so what workers have made ahead is out of date."""
        self._control.edited_in_epoch = True
        if self._control.settings.num_workers:
            self._fall_back("the script changes the dataset in mid-epoch")
        self._control.stateless = False

    def release_pool(self) -> WorkerPool | None:
        pool, self.pool, self._wanted = self.pool, None, None
        return pool

    def close(self) -> None:
        self.tasks.clear()
        if pool := self.release_pool():
            pool.close()

    def _apply(self, wanted: Settings) -> None:
        control, may_start = self._control, True
        self._pin = pin_function() if wanted.pin_memory else None
        emptied = self.pool is not None and not self.pool.workers
        if wanted.num_workers and not self.pool:
            self.pool = control.take_pool(self._base_seed, self._collate)
        if wanted.num_workers and self.pool and not self.pool.workers:
            control.confirm_check()
            if emptied:
                self.pool.dataset = dataset_snapshot(control.loader)
        elif self.pool and wanted.num_workers > len(self.pool.workers):
            # New workers would see the script's change to the dataset, and the old ones do not.
            may_start = self.pool.dataset == dataset_snapshot(control.loader)
        if self.pool:
            self.pool.resize(wanted.num_workers, self._pin, may_start)
            if wanted.num_workers and not self.pool.workers:
                self.pool.resize(wanted.num_workers, self._pin)
            wanted = wanted.model_copy(update={"num_workers": len(self.pool.workers)})
        self.settings = wanted

    def _tend(self, pool: WorkerPool) -> None:
        self._tended_at, self._control.starting = time.monotonic(), pool.starting
        pool.reap()
        if self._control.stateless:
            pool.relieve_newcomers()
        if not (failed := pool.failed(self._own)):
            return
        problem = f"DataLoader {failed[0].problem}"
        for worker in failed:
            for task in list(worker.unfinished.values())[:1]:
                task.failures += self.settings.num_workers <= self._own
                if task.failures >= _MOST_FAILURES:
                    raise RuntimeError(problem)
        self._control.poll_check(wait=True)
        if not self._control.stateless:  # its state died with it
            raise RuntimeError(problem)
        in_use = any(worker in pool.workers for worker in failed)
        self._fall_back(f"a {failed[0].problem}" if in_use else None, failed)

    def _is_final(self, task: Task) -> bool:
        """An error that our change may have caused is not final: the batch is made again."""
        assert task.result
        _, error, worker = task.result
        if not error:
            if task.suspect:
                self._fall_back(task.suspect)
            return True
        given, cause = self._control.given, error.exc_msg.strip().splitlines()[-1]
        deeper = self.settings.queued_batches > given.queued_batches
        exhausted = _EXHAUSTED.search(cause) and (deeper or not task.failures)
        if not (self._control.stateless and (exhausted or worker.id >= self._own)):
            return True
        task.result = task.worker = None
        if exhausted and deeper:
            self._fall_back(f"a worker raised {cause}")
        elif exhausted:  # perhaps while the queue was still deeper
            task.failures += 1
        else:
            task.suspect = f"an added worker raised {cause}"
        return False

    def _fall_back(self, problem: str | None, failed: list[Worker] | None = None) -> None:
        control = self._control
        if problem:
            control.fail(problem)
        if pool := self.pool:
            extra = [worker for worker in pool.workers if worker.id >= control.settings.num_workers]
            pool.remove(list({*extra, *(failed or ())}))
        for place, task in enumerate(self.tasks):  # frees the memory of the deeper queue
            beyond = problem and place >= control.settings.queued_batches and control.stateless
            if task.result and (beyond or (problem and task.result[1])):
                task.result = task.worker = None
            task.suspect = None
        self._wanted = None
        self.follow_control()


def _unpickled(indices: Any) -> Any:
    """What a worker would receive; unpickling starts the batch's clocks."""
    function, arguments = indices.__reduce__()
    return function(*arguments)
