"""A set of workers that can grow and shrink while it is making batches."""

import multiprocessing
import threading
import time
from collections.abc import Iterable, Iterator

from ddp_bench.base.process.deadlock import waits_for_own_threads
from ddp_bench.loader.resizable.template import ForkedTemplate, PickledTemplate
from ddp_bench.loader.resizable.worker import Pin, Task, Worker
from ddp_bench.loader.resizable.worker_loop import WorkerSpec

DEADLOCK_S = 5.0
_EXIT_S = 5.0  # what torch allows each of the script's workers


class WorkerPool:
    """Workers that stay keep their queues, so a change of size costs no stall, and they are still
    there if the new ones fail. None is ended for being slow: it may hold a lock."""

    def __init__(self, spec: WorkerSpec, start_method: str) -> None:
        self._own, self._forks = spec.own_workers, start_method == "fork"
        self._slow_to_start = not self._forks or bool(spec.worker_init_fn)
        self._keys = spec.keys  # its memory must outlive the workers
        self.workers: list[Worker] = []  # by id
        self._retiring: list[Worker] = []  # finishing what they were sent
        self._stopping: list[Worker] = []
        self.news = threading.Event()  # set when a batch arrives or a worker starts or fails
        self._suspected: set[Worker] = set()
        self._template: ForkedTemplate | PickledTemplate | None = (
            ForkedTemplate(spec)
            if self._forks
            else PickledTemplate(spec, multiprocessing.get_context(start_method))
        )

    def resize(self, count: int, pin: Pin | None, late: bool) -> None:
        """Raises whatever starting a process raises."""
        assert self._template
        self._retiring += [worker for worker in self.workers if worker.id >= count]
        self.workers = [worker for worker in self.workers if worker.id < count]
        for worker_id in sorted(set(range(count)) - {worker.id for worker in self.workers}):
            worker = Worker(self._template, worker_id, count, late, self.news)
            self.workers.insert(worker_id, worker)
        for worker in (*self.workers, *self._retiring):
            worker.pin = pin

    def assign(
        self, tasks: Iterable[Task], prefetch: int, in_turn: bool
    ) -> Iterator[tuple[Worker, Task]]:
        """A worker for each waiting task: `in_turn` as a DataLoader has it, or else the least busy
        one. A task that raised in an added worker goes to one that the script asked for."""
        started = [w for w in self.workers if w.ready or not (w.late and self._slow_to_start)]
        for task in tasks:
            if task.worker or not self.workers:
                continue
            if in_turn:
                yield self.workers[task.number % len(self.workers)], task
            elif task.suspect:
                yield from ((worker, task) for worker in self.workers[: min(1, self._own)])
            elif started:
                worker = min(started, key=_workload)
                if len(worker.unfinished) >= prefetch:
                    return
                yield worker, task

    def failed(self) -> list[Worker]:
        """Those that have died, and added ones that have deadlocked in the fork."""
        everyone, suspected, self._suspected = self._busy_workers(), self._suspected, set()
        for worker in everyone:
            stuck = time.monotonic() - worker.busy_since > DEADLOCK_S
            if not (stuck and worker.unfinished) or worker.problem:
                continue
            reader = worker.ready.reader_thread if worker.ready else None
            if not worker.process.is_alive():  # a child of its own holds the pipe open
                worker.problem = "exited unexpectedly"
            elif worker.id >= self._own and waits_for_own_threads(worker.process.pid, reader):
                self._suspected.add(worker)
                if worker in suspected:
                    worker.problem = "deadlocked in the fork"
                    worker.process.kill()
        return [worker for worker in everyone if worker.problem]

    def remove(self, workers: list[Worker]) -> None:
        """For workers that have failed. Their tasks wait for others."""
        self.workers = [worker for worker in self.workers if worker not in workers]
        self._retiring = [worker for worker in self._retiring if worker not in workers]
        self._stopping += workers
        for worker in workers:
            worker.ask_to_stop()
            for task in list(worker.unfinished.values()):
                if task.worker is worker and not task.answer:
                    task.reset()

    def reap(self) -> None:
        """Ends the workers that were given back, once their batches are in. It never waits."""
        for worker in list(self._retiring):
            if not worker.unfinished:
                self._stopping.append(worker)
                self._retiring.remove(worker)
                worker.ask_to_stop()
        for worker in list(self._stopping):
            if not worker.process.is_alive():
                self._stopping.remove(worker)
                worker.close(None)

    def close(self) -> None:
        """A script with workers allows them what torch does. One without is waited for, since its
        own reads are never cut short."""
        everyone, template = [*self._busy_workers(), *self._stopping], self._template
        self.workers, self._retiring, self._stopping, self._template = [], [], [], None
        deadline = time.monotonic() + _EXIT_S * self._own
        try:
            for worker in everyone:
                worker.ask_to_stop()
            while everyone:
                everyone[-1].close(max(0.0, deadline - time.monotonic()) if self._own else None)
                everyone.pop()
        finally:  # after a signal handler's exception
            for worker in everyone:
                worker.close(0.0)
            if template:
                template.close()

    @property
    def idle(self) -> bool:
        return not any(worker.unfinished for worker in self._busy_workers())

    @property
    def ready(self) -> bool:
        return all(worker.ready for worker in self.workers)

    @property
    def starting(self) -> bool:
        """Whether the job's rate says nothing yet about this number of workers."""
        return any(
            not worker.ready or (worker.late and worker.unfinished and not worker.answered)
            for worker in self.workers
            if worker.late or not self._forks
        )

    def _busy_workers(self) -> list[Worker]:
        return [*self.workers, *self._retiring]


def _workload(worker: Worker) -> tuple[bool, int, float]:
    starting = worker.late and not worker.answered and len(worker.unfinished) > 0
    return starting, len(worker.unfinished), worker.last_sent_at
