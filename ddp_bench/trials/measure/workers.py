"""The worker processes of a timed run: watching them, and ending them."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.process.process_tree import keep_temporaries_in
from ddp_bench.loader.inspection.loaders import Loader, start_method

FAILED_GRACE_S = 0.3  # the time for the healthy workers of a failed trial to finish their batches
_POLL_S = 0.05  # between two calls of the guard
_BLOCKED_S = 0.25  # a loop that has not called the guard for so long is blocked in a read
_END = object()


class TrialWorkers:
    """Follows the iterators that our copy of a loader makes. Iterate it in place of the loader.

    With a `guard` we are in the user's own process, which no worker's death or hang may end. The
    loop calls the guard while it waits for a batch. Once a batch has begun to arrive, though, the
    loop is in a read with no timeout: of the rest of the message, or of a tensor's descriptor. A
    thread then calls the guard for it, and ends that read by ending the workers.

    A fork server's workers are watched in the same way, since no SIGCHLD tells of their death.

    The workers keep their temporary files in `scratch`, so that killing one leaves none elsewhere.
    """

    def __init__(self, loader: Loader, guard: Callable[[], None] | None, scratch: Path) -> None:
        loader.worker_init_fn = partial(_start_worker, scratch, loader.worker_init_fn)
        if not guard and loader.num_workers and start_method(loader) == "forkserver":
            guard = _never_fires
        self._loader = loader
        self._guard = guard
        self._iterators = list[Any]()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._waiting_since: float | None = None  # or since the loop last called the guard
        self._failure: Exception | None = None
        self._watchdog = threading.Thread(target=self._watch, name="trial-workers", daemon=True)
        _compat.on_new_iterator(loader, self._adopt)
        if guard:
            self._watchdog.start()

    def __iter__(self) -> Iterator[Any]:
        if not self._guard:
            return iter(self._loader)
        with self._waiting():
            return self._guarded(iter(self._loader))

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers() if worker.pid]

    def stop(self, grace_s: float) -> None:
        """Ends the workers. Each gets `grace_s` to finish its batch, since a killed one keeps its
        locks.
        """
        self._stopped.set()
        if self._watchdog.is_alive():
            self._watchdog.join()
        while self._iterators:
            _compat.stop_iterator(self._iterators.pop(), grace_s)
        vars(self._loader).clear()  # it and its iterators refer to each other

    def _workers(self) -> list[Any]:
        return _compat.worker_processes(self._iterators[-1]) if self._iterators else []

    def _adopt(self, iterator: Any) -> None:
        """Takes a new iterator, and has torch leave its workers' deaths to us."""
        self._iterators.append(iterator)
        has_stock_workers = _compat.worker_processes(iterator) and not _compat.is_resizable(
            iterator
        )
        if self._guard and has_stock_workers:
            _compat.ignore_worker_deaths(iterator)
            _compat.poll_while_waiting(iterator, self._check, _POLL_S)

    def _guarded(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._waiting():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Marks a wait for the loader.

        If our thread ends the workers meanwhile, this raises why.
        """
        self._waiting_since = time.monotonic()
        try:
            yield
        except Exception as error:
            if not self._failure:
                if "exited unexpectedly" in str(error) and (death := self._death()):
                    raise death from error
                raise
        finally:
            with self._lock:
                self._waiting_since = None
        if self._failure:
            raise self._failure

    def _death(self) -> RuntimeError | None:
        """The error for a worker that has died, or None.

        A death by SIGTERM is torch's own doing.
        """
        for worker in self._workers():
            if (code := worker.exitcode) and code != -signal.SIGTERM:
                how = f"signal: {signal.strsignal(-code)}" if code < 0 else f"status {code}"
                return RuntimeError(
                    f"DataLoader worker (pid {worker.pid}) exited unexpectedly, with {how}"
                )
        return None

    def _check(self) -> None:
        """Called by the loop while it waits: runs the guard, and shows that it is not blocked."""
        with self._lock:
            self._waiting_since = time.monotonic()
            if self._failure:
                raise self._failure
            if self._guard:
                self._guard()

    def _watch(self) -> None:
        """The thread's loop: it stands in for the guard while the loop is blocked in a read."""
        while not (self._failure or self._stopped.wait(_BLOCKED_S)):
            with self._lock:
                since = self._waiting_since
                if since and time.monotonic() - since > _BLOCKED_S and self._workers():
                    self._check_blocked_read()

    def _check_blocked_read(self) -> None:
        """Ends the workers, and with them the read, if one has died or the guard raises."""
        try:
            if death := self._death():
                raise death
            if self._guard:
                self._guard()
        except Exception as error:
            self._failure = error
            _compat.stop_iterator(self._iterators[-1], FAILED_GRACE_S)
            for worker in self._workers():  # torch's own shutdown may be what waits for them
                worker.kill()


def _start_worker(scratch: Path, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    keep_temporaries_in(scratch)
    if worker_init_fn:
        worker_init_fn(worker)


def _never_fires() -> None:
    pass
