"""A set of workers that can grow and shrink while it is making batches."""

import multiprocessing
import queue
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.resizable.pinning import Pin
from ddp_bench.loader.resizable.template import ForkedTemplate, PickledTemplate, start_now
from ddp_bench.loader.resizable.worker import Task, TaskState, Worker
from ddp_bench.loader.resizable.worker_loop import WorkerSpec

_EXIT_S = 5.0  # what torch allows each of the script's workers to leave in
_SILENT_S = 1.0  # a busy worker that is silent for so long is checked for being alive


class WorkerPool:
    """The workers of one iterator.

    The first `resize`, at `iter(loader)`, starts workers from the training process, as torch does.
    After `begin`, new ones can come only from the template, since the dataset may have changed.

    Workers that stay keep their queues, so a change of size costs no stall, and they are still
    there if the new ones fail. None is ended for being slow, since it may hold a lock.
    """

    def __init__(
        self, spec: WorkerSpec, start_method: str, script_workers: int, pin: Pin | None
    ) -> None:
        self._spec: WorkerSpec | None = spec  # None after `begin`
        self._seed_keys = spec.seed_keys  # its shared memory must outlive the workers
        self._has_init_fn = spec.worker_init_fn is not None
        self._context: Any = multiprocessing.get_context(start_method)
        self._forks = start_method == "fork"
        self._script_workers = script_workers
        self._pin = pin
        self._template: ForkedTemplate | PickledTemplate | None = None
        self.workers: list[Worker] = []  # those that get tasks, in the order of their ids
        self._retired: list[Worker] = []  # those that only finish what they were sent
        self._stopping: list[Worker] = []  # those that were asked to leave
        # It gets an item when a batch arrives, or a worker starts or fails. An Event would stay
        # locked if one of the script's signal handlers raised at the wrong moment.
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()

    def keep_template(self) -> None:
        """Keeps the dataset as it is now, if that can be done, for workers that start later."""
        assert self._spec
        with suppress_in_script(Exception):
            if self._forks:
                self._template = ForkedTemplate(self._spec)
            else:
                self._template = PickledTemplate(self._spec, self._context)

    def begin(self) -> None:
        """Starts to receive. No thread was started earlier, so that none ran during a fork."""
        self._spec = None
        for worker in self._running():
            worker.start_receiving()

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def can_have(self, count: int) -> bool:
        """Whether each of the first `count` workers is running or can be started."""
        can_start = self._spec is not None or self.has_template
        return can_start or set(range(count)) <= {worker.id for worker in self._running()}

    def resize(self, count: int) -> None:
        """Makes the workers with ids below `count` the ones that get tasks.

        Raises whatever starting a process raises.
        """
        running = sorted(self._running(), key=lambda worker: worker.id)
        self.workers = [worker for worker in running if worker.id < count]
        self._retired = [worker for worker in running if worker.id >= count]
        for worker_id in sorted(set(range(count)) - {worker.id for worker in self.workers}):
            self.workers.insert(worker_id, self._new_worker(worker_id, count))

    def assign(
        self, tasks: Iterable[Task], prefetch: int, in_turn: bool
    ) -> Iterator[tuple[Worker, Task]]:
        """Chooses a worker for each waiting task.

        `in_turn` deals the tasks out as a DataLoader does. Otherwise the least busy worker gets
        each, so that one slow batch does not hold up those behind it.
        """
        for task in tasks:
            if task.state is not TaskState.WAITING or not self.workers:
                continue
            if task.added_workers_error:
                yield self.workers[0], task
            elif in_turn:
                yield self.workers[task.number % len(self.workers)], task
            else:
                worker = min(filter(self._can_work, self.workers), key=_workload, default=None)
                if not worker or len(worker.unfinished) >= prefetch:
                    return
                yield worker, task

    def forget_news(self) -> None:
        """Call it before looking at the tasks, so that `await_news` ends only for what is newer."""
        while not self._news.empty():
            self._news.get()

    def await_news(self, timeout_s: float) -> None:
        with suppress_in_script(queue.Empty):
            self._news.get(timeout=timeout_s)

    def failed(self) -> list[Worker]:
        """The workers that have died, or whose messages can no longer be read."""
        for worker in self._running():
            # A death usually closes the socket, but a child of the worker may hold it open.
            is_silent = worker.unfinished and time.monotonic() > worker.busy_since + _SILENT_S
            if is_silent and not worker.problem and not worker.process.is_alive():
                worker.problem = "exited unexpectedly"
        return [worker for worker in self._running() if worker.problem]

    def remove(self, failed: list[Worker]) -> None:
        """Takes out workers that have failed. Their tasks wait for other workers."""
        self.workers = [worker for worker in self.workers if worker not in failed]
        self._retired = [worker for worker in self._retired if worker not in failed]
        self._stopping += failed
        for worker in failed:
            worker.ask_to_stop()
            for task in list(worker.unfinished.values()):
                if task.worker is worker and task.state is TaskState.SENT:
                    task.wait_again()

    def reap(self) -> None:
        """Ends the retired workers whose batches are in. It never waits."""
        for worker in list(self._retired):
            if not worker.unfinished and not self._must_stay(worker):
                self._retired.remove(worker)
                self._stopping.append(worker)
                worker.ask_to_stop()
        for worker in list(self._stopping):
            if not worker.process.is_alive():
                self._stopping.remove(worker)
                worker.close(grace_s=0.0)

    def close(self) -> None:
        """Ends all workers, and allows them as long as torch would allow the script's."""
        everyone = [*self._running(), *self._stopping]
        template = self._template
        deadline = time.monotonic() + _EXIT_S * self._script_workers
        try:
            self.workers = []
            self._retired = []
            self._stopping = []
            self._spec = self._template = None
            for worker in everyone:
                worker.ask_to_stop()
            while everyone:
                everyone[-1].close(grace_s=max(0.0, deadline - time.monotonic()))
                everyone.pop()
        finally:  # some are left if one of the script's signal handlers has raised
            for worker in everyone:
                worker.close(grace_s=0.0)
            if template:
                template.close()

    @property
    def is_starting(self) -> bool:
        """Whether the job's rate says nothing yet about this number of workers."""
        return any(
            not worker.ready or _makes_its_first_batch(worker)
            for worker in self.workers
            if worker.joined_late or not self._forks
        )

    def _running(self) -> list[Worker]:
        return [*self.workers, *self._retired]

    def _new_worker(self, worker_id: int, count: int) -> Worker:
        """Starts a worker: from this process at `iter(loader)`, and later from the template."""
        spec = self._spec
        template = self._template

        def start(channel: Connection) -> Any:
            if template and not (spec and self._forks):
                return template.start(worker_id, count, channel)
            return start_now(self._context, spec, worker_id, count, channel)

        worker = Worker(worker_id, start, self._pin, self._news, joined_late=spec is None)
        if worker.joined_late:
            worker.start_receiving()
        return worker

    def _can_work(self, worker: Worker) -> bool:
        """Whether a worker may get a task yet.

        One that is still starting slowly would hold it up.
        """
        starts_slowly = self._has_init_fn or not self._forks
        return bool(worker.ready) or not (worker.joined_late and starts_slowly)

    def _must_stay(self, worker: Worker) -> bool:
        """Whether an idle worker must be kept, because the script would notice its restart."""
        return worker.id < self._script_workers and (self._has_init_fn or not self.has_template)


def _makes_its_first_batch(worker: Worker) -> bool:
    return worker.joined_late and bool(worker.unfinished) and not worker.has_answered


def _workload(worker: Worker) -> tuple[bool, int, float]:
    """Sorts the least busy worker first."""
    return _makes_its_first_batch(worker), len(worker.unfinished), worker.last_sent_at
