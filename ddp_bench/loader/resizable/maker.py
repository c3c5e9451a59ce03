"""Turns tasks into batches, in order, while the workers change and whatever fails on the way.

The maker runs in the training process. The workers' side is in `worker_loop`.

A task is in one of three states (`TaskState`):

    WAITING  --dispatch()-->  SENT  --the worker's receiving thread-->  ANSWERED  --take_first()

The training thread makes every step but the one to ANSWERED, and it alone uses the maker and the
pool. A task goes back to WAITING if its worker dies, or if its error may be the tuner's fault.

What happens when a worker dies depends on whose it is:

- One that the script asked for, while we ask no more of the machine than the script does, is the
  script's own failure. The maker raises the error that torch would raise.
- So is the death of one of the script's workers when there is no template to replace it from.
- Any other death may be our doing, such as a lack of memory. The worker's tasks go to the others,
  and the settings go back to the last ones that asked less. The dead worker may have held a lock
  that the others need, so if one of the next few batches is long overdue, torch's error is raised.

An error in a batch reaches the script, with two exceptions that may be our doing. A batch that
raised in an added worker is made again by worker 0. One that ran out of memory or descriptors in a
deeper queue is made again once the queue is shorter.

If the training process dies, the workers and the template notice within a second, and leave.
"""

import itertools
import multiprocessing.util
import re
import time
from collections import deque
from typing import Any

from ddp_bench.base import signals
from ddp_bench.loader.hooks.recorder import TimedIndices
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.pinning import pin_function
from ddp_bench.loader.resizable.pool import WorkerPool
from ddp_bench.loader.resizable.worker import Task, TaskState, Worker
from ddp_bench.loader.resizable.worker_loop import WorkerSpec

# After a worker's death, a batch is overdue after this time plus ten times the slowest batch's.
LOST_BATCH_S = 5.0
_POLL_S = 0.05
# An error with one of these words means that memory or descriptors ran out.
_EXHAUSTED = re.compile("shared memory|shm|No space left|Too many open files|MemoryError|mmap")
_DIED = "DataLoader worker (pid(s) {}) {}"  # as torch words it


class BatchMaker:
    """Turns batches of indices into batches, in order, with a pool of workers that may change.

    Creating it starts the workers. Then add to `tasks`, call `dispatch`, and get each batch from
    `take_first`.
    """

    def __init__(
        self, control: LoaderControl, spec: WorkerSpec, start_method: str, keeps_template: bool
    ) -> None:
        self._control = control
        self._script_workers = control.script_settings.num_workers
        self.tasks: deque[Task] = deque()
        self.settings = control.script_settings  # those that the pool runs
        self._tended_at = 0.0
        self._dead_pid = 0
        self._batches_to_watch = 0  # those that must not be overdue, since that worker died
        pin = pin_function() if control.script_settings.pin_memory else None
        self.pool = WorkerPool(spec, start_method, self._script_workers, pin)
        # It runs when the iterator is dropped, or at exit before multiprocessing ends the workers.
        self._finalizer = multiprocessing.util.Finalize(
            self, signals.finalize, (self.pool.close,), exitpriority=10
        )
        if keeps_template:
            self.pool.keep_template()
        self._resize()
        self.pool.begin()

    def follow_control(self) -> bool:
        """Starts or retires workers if the settings have changed. Returns whether it did."""
        wanted = self._control.allowed()
        if wanted is self.settings or not self.pool.can_have(wanted.num_workers):
            return False
        self._resize()
        return True

    def dispatch(self) -> None:
        """Sends the waiting tasks to the workers that have room for them."""
        settings = self.settings
        script_settings = self._control.script_settings
        tasks = itertools.islice(self.tasks, settings.queued_batches)
        in_turn = settings == script_settings
        for worker, task in self.pool.assign(tasks, settings.prefetch_factor or 1, in_turn):
            task.beyond_script = not settings.fits_within(script_settings)
            setups = self._control.costs.worker_setups[worker.setups_sent :]
            worker.send(task, TimedIndices(task.record_number, task.indices, setups))
            worker.setups_sent += len(setups)

    def take_first(self) -> Task:
        """Waits until the first task has its final answer, and removes and returns it."""
        task = self.tasks[0]
        waiting_since = time.monotonic()
        while True:
            self.pool.forget_news()
            if time.monotonic() > self._tended_at + _POLL_S:
                self._tend(waiting_since)
            if task.state is TaskState.ANSWERED and self._accept(task):
                break
            self.dispatch()
            self.pool.await_news(_POLL_S)
        self._batches_to_watch = max(0, self._batches_to_watch - 1)
        return self.tasks.popleft()

    def close(self) -> None:
        """Ends the workers."""
        self._finalizer.cancel()
        self.pool.close()

    def _resize(self) -> None:
        """Gives the pool the allowed settings, or the first fallback whose workers can start."""
        control = self._control
        while self.pool.can_have((wanted := control.allowed()).num_workers):
            try:
                self.pool.resize(wanted.num_workers)
            except Exception as error:
                if wanted == control.script_settings or signals.raised_by_handler(error):
                    raise
                control.fail(f"starting workers failed ({error})")
            else:
                self.settings = wanted
                control.now_running(wanted)
                control.workers_are_starting = self.pool.is_starting
                return

    def _tend(self, waiting_since: float) -> None:
        """Looks after the workers: it ends the retired ones, and deals with those that died."""
        control = self._control
        pool = self.pool
        now = time.monotonic()
        self._tended_at = now
        control.workers_are_starting = pool.is_starting
        if pool.workers and (ready := pool.workers[-1].ready):
            control.worker_start_cpu_s = ready.start_cpu_s
        pool.reap()
        if failed := pool.failed():
            self._recover_from(failed)
        if self._batches_to_watch and all(worker.ready for worker in pool.workers):
            waited_s = now - max(waiting_since, *(worker.busy_since for worker in pool.workers))
            slowest_s = max(worker.slowest_batch_s for worker in pool.workers)
            if waited_s > LOST_BATCH_S + 10 * slowest_s:
                raise RuntimeError(_DIED.format(self._dead_pid, "exited unexpectedly"))

    def _recover_from(self, failed: list[Worker]) -> None:
        """Goes on without workers whose death may be our doing, or else raises torch's error."""
        control = self._control
        pool = self.pool
        worker = min(failed, key=lambda each: each.id)
        death = RuntimeError(_DIED.format(worker.process.pid, worker.problem))
        asked_more = any(task.beyond_script for task in self.tasks)
        if worker.id < self._script_workers and not (asked_more and pool.has_template):
            raise death
        self._dead_pid = worker.process.pid
        self._batches_to_watch = len(self.tasks) + control.script_settings.queued_batches
        pool.remove(failed)
        if worker.id < self.settings.num_workers:
            control.fail(f"a worker {worker.problem}")
        while not pool.can_have(control.allowed().num_workers):
            if control.allowed() == control.script_settings:
                raise death
            control.fail(f"a worker {worker.problem}")
        self._resize()

    def _accept(self, task: Task) -> bool:
        """Whether the answer is final. If the tuner may have spoiled it, the task waits again."""
        control = self._control
        answer = task.answer
        worker = task.worker
        assert answer and worker
        if answer.report:
            control.learn(answer.report)
        if not answer.error:
            if task.added_workers_error:  # the script's own worker could make it
                control.fail(f"an added worker raised {task.added_workers_error}")
            return True
        cause = _last_line(answer.error)
        if worker.id >= self._script_workers:
            task.wait_again()
            task.added_workers_error = cause
            return False
        if task.beyond_script and _EXHAUSTED.search(cause):
            task.wait_again()
            self._shorten_queue(f"a worker raised {cause}")
            return False
        return True

    def _shorten_queue(self, problem: str) -> None:
        """Falls back to smaller settings, and frees the batches that their queue would not hold."""
        if self.settings.fits_within(self._control.script_settings):
            return
        self._control.fail(problem)
        self.follow_control()
        for later in itertools.islice(self.tasks, self.settings.queued_batches, None):
            if later.state is TaskState.ANSWERED:
                later.wait_again()


def _last_line(error: Any) -> str:
    return str(error.exc_msg).strip().splitlines()[-1]
