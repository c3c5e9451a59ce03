"""One worker process, as the training process sees it."""

import contextlib
import hmac  # noqa: F401  # a fork must not find a receiving thread halfway through this import
import socket
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ddp_bench import _compat
from ddp_bench.training.adaptive.handoff import Handoff
from ddp_bench.training.adaptive.worker_loop import STOP, WorkerSpec, run_worker

Pin = Callable[[Any], Any]


@dataclass(eq=False)
class Task:
    """One batch, from its indices to its result."""

    number: int  # in the epoch
    seed: int
    indices: Any
    worker: "Worker | None" = None  # None: waiting for one
    sent_at: float = 0.0
    failures: int = 0
    suspect: str | None = None  # what it raised in an added worker, which may be our fault
    result: tuple[Any, Any, "Worker"] | None = None  # the batch or the error, and who made it


class Worker:
    """Each worker has a pipe and a receiving thread of its own, so that one which dies or hangs
    in the middle of a message blocks nobody. Torch's SIGCHLD handler does not know it."""

    def __init__(
        self, spec: WorkerSpec, worker_id: int, count: int, context: Any, news: threading.Event
    ) -> None:
        self.id, self._news = worker_id, news
        self.unfinished: dict[int, Task] = {}  # by ticket
        self.pin: Pin | None = None
        self.joined_late = False  # while other workers were already delivering
        self.answered = False
        self.longest_s = 0.0  # of its batches after the first
        self.busy_since = self.last_sent_at = time.monotonic()
        self.problem: str | None = None
        self._tickets = 0
        self._channel, theirs = context.Pipe()
        arguments = spec, worker_id, count, theirs
        self._process = context.Process(target=run_worker, args=arguments, daemon=True)
        with theirs, warnings.catch_warnings(), contextlib.ExitStack() as on_error:
            warnings.simplefilter("ignore", DeprecationWarning)  # a DataLoader forks likewise
            self._handoff = Handoff(on_error.enter_context(self._channel))
            on_error.enter_context(self._handoff.socket)
            self._process.start()  # last, so that nothing can fail with the process running
            on_error.pop_all()
        self.pid: int = self._process.pid
        self._thread = threading.Thread(target=self._receive, daemon=True)

    def listen(self) -> None:
        self._thread.start()

    def send(self, task: Task) -> None:
        self._tickets += 1
        task.worker = self
        task.sent_at = self.last_sent_at = time.monotonic()
        if not self.unfinished:
            self.busy_since = task.sent_at
        message = ForkingPickler.dumps((self._tickets, task.seed, task.indices))
        self.unfinished[self._tickets] = task
        with contextlib.suppress(OSError):  # the receiving thread reports its death
            self._channel.send_bytes(message)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.send_bytes(STOP)

    def has_exited(self) -> bool:
        return not self._process.is_alive()

    def close(self, grace_s: float = 0.0) -> None:
        """Kills it if it has not exited after `grace_s`, and releases all that it held."""
        self._process.join(grace_s)
        _compat.kill_worker(self._process)
        # A child of the worker may still hold the other end.
        self._handoff.socket.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1.0)
        self._handoff.socket.close()
        self._channel.close()
        self.unfinished.clear()

    def _receive(self) -> None:
        try:
            while True:
                self._deliver(*self._handoff.receive())
        except (EOFError, ConnectionError, FileNotFoundError):
            self.problem = f"worker (pid {self.pid}) exited unexpectedly"
        except Exception as error:
            self.problem = f"worker (pid {self.pid}) could not hand over a batch ({error})"
        self._news.set()

    def _deliver(self, ticket: int, batch: Any, error: Any) -> None:
        task, now = self.unfinished[ticket], time.monotonic()
        if self.answered:
            self.longest_s = max(self.longest_s, now - self.busy_since)
        if task.result is None:
            pin = self.pin
            task.result = pin(batch) if pin and not error else batch, error, self
        self.answered, self.busy_since = True, time.monotonic()
        del self.unfinished[ticket]
        self._news.set()
