"""One worker process, as the training process sees it."""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.resizable.handoff import Handoff
from ddp_bench.loader.resizable.template import ForkedTemplate, PickledTemplate
from ddp_bench.loader.resizable.worker_loop import Answer, Ready

Pin = Callable[[Any], Any]

_ONE_WRITE_BYTES = 2**14
_KILLED_S = 2.0  # the kernel may hold a killed process, as it does on a dead network mount


@dataclass(eq=False)
class Task:
    """One batch, from its indices to its result."""

    number: int  # in the epoch
    seed_number: int  # since the script's workers would have started
    record_number: int  # in `BatchCosts`
    indices: Any
    worker: "Worker | None" = None  # None: waiting for one
    answer: Answer | None = None
    pin_error: Any = None  # the answer is then unpinned
    beyond_script: bool = False  # it was sent while we asked more of the machine than the script
    suspect: str | None = None  # what it raised in an added worker, which may be our fault

    def reset(self) -> None:
        self.worker = self.answer = self.pin_error = None


class Worker:
    """Each worker has a pipe and a receiving thread of its own, so that one which dies or hangs
    in the middle of a message blocks nobody. Torch's SIGCHLD handler does not know it."""

    def __init__(
        self,
        template: ForkedTemplate | PickledTemplate,
        worker_id: int,
        count: int,
        late: bool,
        news: threading.Event,
    ) -> None:
        self.id, self.late, self._news = worker_id, late, news  # late: it joins a running epoch
        self.unfinished: dict[int, Task] = {}  # by ticket
        self.pin: Pin | None = None
        self.ready: Ready | None = None
        self.answered = False
        self.setups_sent = 0
        self.longest_s = 0.0  # of its batches
        self.busy_since = self.last_sent_at = time.monotonic()
        self.problem: str | None = None
        self._tickets = 0
        self._channel, theirs = multiprocessing.Pipe()
        with theirs, contextlib.ExitStack() as on_error:
            self._handoff = Handoff(on_error.enter_context(self._channel))
            on_error.enter_context(self._handoff.socket)
            self.process = template.start(worker_id, count, theirs, late)
            self._thread = threading.Thread(target=self._receive, daemon=True)
            self._thread.start()
            on_error.pop_all()

    def send(self, task: Task, indices: Any, reuses_memory: bool) -> None:
        self._tickets += 1
        buffers = tuple(self._handoff.leases.returned()), reuses_memory
        message = ForkingPickler.dumps((self._tickets, task.seed_number, indices, *buffers))
        self.last_sent_at = time.monotonic()
        if not self.unfinished:
            self.busy_since = self.last_sent_at
        try:
            self.unfinished[self._tickets], task.worker = task, self
            with suppress_in_script(OSError):  # the receiving thread reports its death
                self._channel.send_bytes(message)
        except BaseException:  # a signal handler's. The message may or may not have gone.
            self.unfinished.pop(self._tickets, None)
            task.reset()
            if len(message) > _ONE_WRITE_BYTES:
                self.problem = "was sent half a message"
            raise

    def ask_to_stop(self) -> None:
        """It leaves once it has finished the batch that it is making."""
        with suppress_in_script(OSError):
            self._handoff.socket.shutdown(socket.SHUT_WR)

    def close(self, grace_s: float | None) -> None:
        """Waits for its end, for ever if `grace_s` is None, and releases all that it held."""
        self.process.join(grace_s)
        if grace_s is not None and self.process.is_alive():
            self.process.kill()
            self.process.join(_KILLED_S)
        with suppress_in_script(OSError):  # a child of the worker may still hold the other end
            self._handoff.socket.shutdown(socket.SHUT_RDWR)
        if self._thread is not threading.current_thread():
            self._thread.join(_KILLED_S)
        self._handoff.socket.close()
        self._channel.close()
        self._handoff.leases.forget()
        self.unfinished.clear()
        if not self.process.is_alive():
            self.process.close()

    def _receive(self) -> None:
        try:
            ready: Ready = self._handoff.receive()
            self.busy_since, self.problem, self.ready = time.monotonic(), ready.problem, ready
            while not self.problem:
                self._news.set()
                self._deliver(self._handoff.receive())
        except (EOFError, ConnectionError, FileNotFoundError):
            self.problem = self.problem or "exited unexpectedly"
        except Exception as error:
            self.problem = f"could not hand over a batch ({error})"
        self._news.set()

    def _deliver(self, answer: Answer | None) -> None:
        if answer is None:  # it has only given up its buffers
            return
        task, pin = self.unfinished.get(answer.ticket), self.pin
        self.longest_s = max(self.longest_s, time.monotonic() - self.busy_since)
        if task and task.worker is self:
            try:
                if pin and not answer.error:
                    answer = answer._replace(batch=pin(answer.batch))
            except Exception:
                task.pin_error = _compat.wrap_exception(self.id)
            task.answer = answer
        self.answered, self.busy_since = True, time.monotonic()
        self.unfinished.pop(answer.ticket, None)
