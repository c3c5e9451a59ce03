"""Turns tasks into batches, with workers or without, whatever fails on the way."""

import itertools
import multiprocessing
import multiprocessing.util
import re
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from ddp_bench.base import _compat, signals
from ddp_bench.loader.hooks.recorder import TimedIndices, start_batch
from ddp_bench.loader.resizable.control import LoaderControl, asks_less
from ddp_bench.loader.resizable.pinning import pin_function
from ddp_bench.loader.resizable.pool import WorkerPool
from ddp_bench.loader.resizable.seeds import KEYS_BYTES, RankDraws
from ddp_bench.loader.resizable.worker import Pin, Task
from ddp_bench.loader.resizable.worker_loop import WorkerSpec
from ddp_bench.loader.safety.state import DatasetState

LOST_BATCH_S = 5.0  # and ten times the longest batch: the longest wait just after a worker's death
_POLL_S = 0.05
_EXHAUSTED = re.compile("shared memory|shm|No space left|Too many open files|MemoryError|mmap")
_DIED = "DataLoader worker (pid(s) {}) {}"  # as torch words it
_OWN_STATE = "The dataset or the collate function changes its own attributes as it is read."


class BatchMaker:
    """Add to `tasks` and call `dispatch`. Then `wait_for_first` and `take_first` give the batches
    in order."""

    def __init__(self, control: LoaderControl, spec: WorkerSpec) -> None:
        self._control, self._spec, self._own = control, spec, spec.own_workers
        self.tasks: deque[Task] = deque()
        self.settings = control.given
        self.pool: WorkerPool | None = None
        self._draws = None if self._own else RankDraws()
        self._followed: tuple[object, bool] = None, False
        self._pin: Pin | None = None
        self._tended_at = 0.0
        self._dead_pid = self._in_doubt = 0  # batches that must come soon, since that worker died
        self._per_process: set[object] = set()  # changes that only a new process makes
        self._late = False  # a worker that starts now joins a running epoch

    def follow_control(self) -> None:
        """Starts or retires workers if the settings have changed."""
        control = self._control
        while control.settings is not self._followed[0] or control.stateless != self._followed[1]:
            followed, wanted = (control.settings, control.stateless), control.allowed()
            try:
                self._pin = pin_function() if wanted.pin_memory else None
                if wanted.num_workers and not self.pool:
                    self._open_pool()
                if self.pool:
                    slow = not self._own and control.start_method != "fork"
                    self.pool.resize(wanted.num_workers, self._pin, self._late or slow)
            except Exception as error:
                if wanted == control.given or signals.raised_by_handler(error):
                    raise
                control.fail(f"starting workers failed ({error})")
            else:
                self.settings, self._followed = wanted, followed
                control.now_running(wanted)
                control.starting = bool(self.pool and self.pool.starting)

    def dispatch(self) -> None:
        """With no workers in the script, the training process makes an epoch's first batch."""
        if not self.pool:
            return
        first = int(not (self._own or self._late))
        tasks = itertools.islice(self.tasks, first, first + self.settings.queued_batches)
        given, in_turn = self._control.given, not self._control.stateless
        beyond_script = self.settings != given and not asks_less(self.settings, given)
        for worker, task in self.pool.assign(tasks, self.settings.prefetch_factor or 1, in_turn):
            task.beyond_script = beyond_script
            setups = self._control.costs.worker_setups[worker.setups_sent :]
            worker.send(
                task,
                TimedIndices(task.record_number, task.indices, setups),
                self._control.reuses_memory,
            )
            worker.setups_sent += len(setups)

    def wait_for_first(self) -> None:
        """Returns when the first task has its final answer, or is for this process to make."""
        task, began = self.tasks[0], time.monotonic()
        while pool := self.pool:
            pool.news.clear()
            if time.monotonic() > self._tended_at + _POLL_S:
                self._tend(pool, began)
            if task.answer and self._is_final(task):
                break
            self.dispatch()
            if not (self._own or task.worker):
                break
            pool.news.wait(_POLL_S)

    def take_first(self) -> tuple[Task, Any]:
        """Removes the first task, and returns it with a function that gives its batch."""
        task, self._late = self.tasks.popleft(), True
        self._in_doubt = max(0, self._in_doubt - 1)
        return task, partial(self._received if task.answer else self._make_here, task)

    def wait_until_idle(self) -> None:
        began = time.monotonic()
        while (pool := self.pool) and not pool.idle:
            self._tend(pool, began)
            time.sleep(_POLL_S / 10)

    def close(self) -> None:
        """Ends the workers, and forgets what they made."""
        pool, self.pool, self._followed = self.pool, None, (None, False)
        for task in self.tasks:
            task.reset()
        if pool:
            self._finalizer.cancel()
            pool.close()

    def _open_pool(self) -> None:
        keys, spec, expected = multiprocessing.RawArray("B", KEYS_BYTES + 1), self._spec, None
        if self._draws:
            keys[:] = self._draws.at_start.keys + b"\1"
            if self._control.start_method != "fork":
                expected = DatasetState(spec.dataset, spec.collate_fn).unpickled
        recorder = self._control.costs.recorder(spec.collate_fn, None, workers=True)
        spec = replace(spec, keys=keys, expected=expected, recorder=recorder)
        self.pool = WorkerPool(spec, self._control.start_method)
        # It runs when the iterator is dropped, or at exit before multiprocessing ends the workers.
        self._finalizer = multiprocessing.util.Finalize(
            self, signals.finalize, (self.pool.close,), exitpriority=10
        )

    def _received(self, task: Task) -> Any:
        assert task.answer
        if task.pin_error and not self._control.given.pin_memory:
            self._control.fail(f"pinning a batch raised {_last_line(task.pin_error)}")
        elif error := task.answer.error or task.pin_error:
            error.reraise()
        return task.answer.batch

    def _make_here(self, task: Task) -> Any:
        assert self._draws
        spec, recorded = self._spec, not self.settings.num_workers
        fetch = _compat.map_fetcher(
            spec.dataset, spec.batched, spec.recorder if recorded else spec.collate_fn
        )
        read = partial(fetch, task.indices)
        if recorded:
            start_batch(task.record_number, None)
        on_main = threading.current_thread() is threading.main_thread()
        # On another thread, restoring the generators would undo the step's draws.
        batch = self._draws.make(task.seed_number, read) if on_main else read()
        if task.suspect:
            self._control.fail(task.suspect)
        if self._pin:
            try:
                return self._pin(batch)
            except Exception as error:
                if self._control.given.pin_memory or signals.raised_by_handler(error):
                    raise
                self._control.fail(f"pinning a batch raised {error!r}")
        return batch

    def _tend(self, pool: WorkerPool, waiting_since: float) -> None:
        control, now = self._control, time.monotonic()
        self._tended_at, control.starting = now, pool.starting
        if pool.workers and (ready := pool.workers[-1].ready):
            control.start_cpu_s = ready.cpu_s
        pool.reap()
        if failed := pool.failed():
            worker, beyond = failed[0], any(task.beyond_script for task in self.tasks)
            if self._own and worker.id < self._own and not (beyond and control.stateless):
                raise RuntimeError(_DIED.format(worker.process.pid, worker.problem))
            self._dead_pid = worker.process.pid
            self._in_doubt = len(self.tasks) + control.given.queued_batches if self._own else 0
            pool.remove(failed)
            if worker.ready and worker.ready.problem:
                control.fix_workers(f"A worker {worker.problem}.")
            elif worker.id < self.settings.num_workers:
                control.fail(f"a worker {worker.problem}")
            self._followed = None, False
            self.follow_control()
        # The dead worker may have held a lock that the others now wait for.
        if self._in_doubt and pool.ready:
            waited_s = now - max(waiting_since, *(worker.busy_since for worker in pool.workers))
            longest_s = max((worker.longest_s for worker in pool.workers), default=0.0)
            if waited_s > LOST_BATCH_S + 10 * longest_s:
                raise RuntimeError(_DIED.format(self._dead_pid, "exited unexpectedly"))

    def _is_final(self, task: Task) -> bool:
        """An answer that our change may have spoiled is not final: the batch is made again."""
        control, answer = self._control, task.answer
        assert answer and task.worker
        changed = answer.changes != ()
        if changed and self._draws and answer.is_first:
            # A new process may only have reopened a file. Any other change shows here too.
            changed = False
            if answer.changes is None or answer.changes not in self._per_process:
                self._per_process.add(answer.changes)
                task.answer = task.pin_error = None
                return True
        if changed and not control.why_workers_fixed:
            control.fix_workers(_OWN_STATE)
        if self._draws and changed:  # the script is to see that change
            self.close()
            self.follow_control()
            return False
        if self._draws and not (answer.error or answer.drew <= self._draws.seeded):
            task.answer = task.pin_error = None  # it is the epoch's first to draw from a generator
            return True
        if not answer.error:
            if task.suspect:
                control.fail(task.suspect)
            return True
        cause, added = _last_line(answer.error), task.worker.id >= self._own
        if not (added or (task.beyond_script and control.stateless and _EXHAUSTED.search(cause))):
            return True
        task.reset()
        if added:
            task.suspect = f"an added worker raised {cause}"
        elif self.settings != control.given:
            control.fail(f"a worker raised {cause}")
            self.follow_control()
            for later in itertools.islice(self.tasks, self.settings.queued_batches, None):
                if later.answer:  # frees the memory of the deeper queue
                    later.reset()
        return False


def _last_line(error: Any) -> str:
    return str(error.exc_msg).strip().splitlines()[-1]
