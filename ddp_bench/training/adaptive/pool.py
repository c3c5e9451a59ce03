"""A set of workers that can grow and shrink while it is making batches."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from ddp_bench.training.adaptive.snapshot import StateDigest
from ddp_bench.training.adaptive.worker import Pin, Task, Worker
from ddp_bench.training.adaptive.worker_loop import WorkerSpec

HANG_S = 10.0  # at the least
_HANG_BATCHES = 20  # times the longest that a batch has taken
_SPAWN_S = 60.0  # more, for the first batch of a worker that is not forked
_EXIT_S, _FAILED_EXIT_S = 5.0, 1.0


class WorkerPool:
    """Workers that stay keep their queues, so a change of size costs no stall, and they are still
    there if the new ones fail."""

    def __init__(
        self, spec: WorkerSpec, context: Any, dataset: StateDigest, batch_s: float
    ) -> None:
        self.dataset = dataset  # as its first workers saw it
        self.spec, self._context, self._pid = spec, context, os.getpid()
        self.workers: list[Worker] = []  # by id
        self._retiring: list[Worker] = []  # finishing what they were sent
        self._stopping: dict[Worker, float] = {}  # and when each is killed
        self._longest_s = batch_s
        self.news = threading.Event()  # set when a batch arrives or a worker fails

    def resize(self, count: int, pin: Pin | None, may_start: bool = True) -> None:
        """Raises whatever starting a process raises."""
        self._retiring += [worker for worker in self.workers if worker.id >= count]
        self.workers = [worker for worker in self.workers if worker.id < count]
        late, new = any(worker.answered for worker in self.workers), []
        missing = set(range(count)) - {worker.id for worker in self.workers}
        try:
            for worker_id in sorted(missing) if may_start else ():
                new.append(Worker(self.spec, worker_id, count, self._context, self.news))
        finally:
            self.workers = sorted(self.workers + new, key=lambda worker: worker.id)
            for worker in self.workers:
                worker.pin = pin
            for worker in new:
                worker.joined_late = late
                worker.listen()

    def dispatch(self, tasks: Iterable[Task], prefetch: int, in_turn: bool, own: int) -> None:
        """Sends out the waiting tasks: `in_turn` as a DataLoader does, or else each to the least
        busy worker. A task that raised in an added worker goes to one of the user's `own`."""
        for task in tasks:
            if task.worker or task.result:
                continue
            if in_turn:
                self.workers[task.number % len(self.workers)].send(task)
            elif candidates := self.workers[:own] if task.suspect else self.workers:
                worker = min(candidates, key=_workload)
                if len(worker.unfinished) >= prefetch and not task.suspect and not task.failures:
                    return
                worker.send(task)

    def relieve_newcomers(self) -> None:
        """Offers to other workers the batches of those that are slow to start."""
        patience_s, now = 0.05 + 2 * self._batch_s(), time.monotonic()
        if any(worker.answered for worker in self.workers):
            for worker in (*self.workers, *self._retiring):
                if worker.joined_late and not worker.answered:
                    for task in list(worker.unfinished.values()):
                        if task.worker is worker and now - task.sent_at > patience_s:
                            task.worker = None

    def failed(self, own: int) -> list[Worker]:
        """Those that have died, and those beyond the user's `own` count that hang."""
        now, everyone = time.monotonic(), (*self.workers, *self._retiring)
        for worker in everyone:
            if worker.id >= own and worker.unfinished and now - worker.busy_since > HANG_S:
                limit_s = max(HANG_S, _HANG_BATCHES * self._batch_s())
                forked = self._context.get_start_method() == "fork"
                limit_s += 0.0 if worker.answered or forked else _SPAWN_S
                if now - worker.busy_since > limit_s:
                    worker.problem = f"worker (pid {worker.pid}) made no batch in {limit_s:.0f} s"
        return [worker for worker in everyone if worker.problem]

    def remove(self, workers: list[Worker]) -> None:
        """Ends these workers now. Their tasks wait for others."""
        self.workers = [worker for worker in self.workers if worker not in workers]
        self._retiring = [worker for worker in self._retiring if worker not in workers]
        tasks = [task for worker in workers for task in list(worker.unfinished.values())]
        _stop(workers, _FAILED_EXIT_S)
        for task in tasks:
            if task.worker in workers:
                task.worker = None

    def reap(self) -> None:
        """Ends the workers that were given back, once their batches are in. It never waits."""
        for worker in list(self._retiring):
            if all(task.result for task in list(worker.unfinished.values())):
                self._retiring.remove(worker)
                self._stopping[worker] = time.monotonic() + _EXIT_S
                worker.ask_to_stop()
        for worker, deadline in list(self._stopping.items()):
            if worker.has_exited() or time.monotonic() > deadline:
                del self._stopping[worker]
                worker.close()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a fork has collected its copy
            return
        everyone = [*self.workers, *self._retiring, *self._stopping]
        self.workers, self._retiring, self._stopping = [], [], {}
        _stop(everyone, _EXIT_S)

    @property
    def starting(self) -> bool:
        return any(w.joined_late and w.unfinished and not w.answered for w in self.workers)

    def _batch_s(self) -> float:
        self._longest_s = max([self._longest_s, *(worker.longest_s for worker in self.workers)])
        return self._longest_s


def _stop(workers: list[Worker], grace_s: float) -> None:
    """A killed worker keeps any lock that the dataset shares, so each may finish its batch."""
    for worker in workers:
        worker.ask_to_stop()
    deadline = time.monotonic() + grace_s
    for worker in workers:
        worker.close(0.0 if worker.problem else max(0.0, deadline - time.monotonic()))


def _workload(worker: Worker) -> tuple[bool, int, float]:
    starting = worker.joined_late and not worker.answered and len(worker.unfinished) > 0
    return starting, len(worker.unfinished), worker.last_sent_at
