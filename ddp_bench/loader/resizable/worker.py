"""One worker process and its tasks, as the training process sees them."""

import contextlib
import enum
import multiprocessing
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.resizable.handoff import Handoff
from ddp_bench.loader.resizable.pinning import Pin
from ddp_bench.loader.resizable.worker_loop import BatchAnswer, Ready

_ONE_WRITE_BYTES = 2**14  # `multiprocessing` sends a longer message in two writes
_KILLED_S = 2.0  # the kernel may hold a killed process, as it does on a dead network mount


class TaskState(enum.Enum):
    """How far a task has come. `maker` says what moves it on."""

    WAITING = enum.auto()
    SENT = enum.auto()
    ANSWERED = enum.auto()


@dataclass(eq=False)
class Task:
    """One batch, from its indices to its result."""

    number: int  # its place in the epoch
    seed_number: int  # its place since the script's workers would have started
    record_number: int  # under which `BatchCosts` knows it
    indices: Any
    worker: "Worker | None" = None
    answer: BatchAnswer | None = None
    pin_error: Any = None  # what pinning the answer raised
    beyond_script: bool = False  # it was sent while we asked more of the machine than the script
    added_workers_error: str | None = None  # what it raised in a worker that we had added

    @property
    def state(self) -> TaskState:
        if self.answer:
            return TaskState.ANSWERED
        return TaskState.SENT if self.worker else TaskState.WAITING

    def wait_again(self) -> None:
        """Sets the task back to WAITING."""
        self.worker = self.answer = self.pin_error = None

    def batch(self) -> Any:
        """The answered task's batch. Raises what making it raised."""
        assert self.answer
        if error := self.answer.error or self.pin_error:
            error.reraise()
        return self.answer.batch


class Worker:
    """The training process's end of one worker.

    Each worker has a socket and a receiving thread of its own, so that one which dies or hangs in
    the middle of a message blocks no other. Torch's SIGCHLD handler does not know these workers.

    `start(channel)` starts the process, with the other end of the socket, and returns it.
    """

    def __init__(
        self,
        worker_id: int,
        start: Callable[[Connection], Any],
        pin: Pin | None,
        news: queue.SimpleQueue[None],
        joined_late: bool,
    ) -> None:
        self.id = worker_id
        self.joined_late = joined_late  # it was started after `iter(loader)`
        self._pin = pin
        self._news = news

        # The training thread writes these.
        self.setups_sent = 0
        self.last_sent_at = time.monotonic()
        self._tickets = 0  # each sending of a task has a ticket, which its answer repeats

        # The receiving thread writes these.
        self.ready: Ready | None = None
        self.has_answered = False
        self.slowest_batch_s = 0.0

        # Both write these.
        self.unfinished: dict[int, Task] = {}  # by ticket
        self.busy_since = time.monotonic()  # when it began its present batch
        self.problem: str | None = None  # why it is of no more use, as in "a worker <problem>"

        self._thread = threading.Thread(target=self._receive, daemon=True)
        self._channel, theirs = multiprocessing.Pipe()
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(theirs)
            self._handoff = Handoff(on_error.enter_context(self._channel))
            on_error.enter_context(self._handoff.socket)
            # A signal handler may raise just after the fork, whose copy keeps our end open.
            on_error.callback(self._handoff.socket.shutdown, socket.SHUT_RDWR)
            self.process = start(theirs)
            theirs.close()
            on_error.pop_all()

    def start_receiving(self) -> None:
        self._thread.start()

    def send(self, task: Task, indices: Any) -> None:
        """Sends a task to the worker. `indices` is what it unpickles in place of the task's own."""
        self._tickets += 1
        message = ForkingPickler.dumps((self._tickets, task.seed_number, indices))
        self.last_sent_at = time.monotonic()
        if not self.unfinished:
            self.busy_since = self.last_sent_at
        try:
            self.unfinished[self._tickets] = task
            task.worker = self
            with suppress_in_script(OSError):  # the receiving thread reports its death
                self._channel.send_bytes(message)
        except BaseException:  # a signal handler's, so the message may or may not have gone
            self.unfinished.pop(self._tickets, None)
            task.wait_again()
            if len(message) > _ONE_WRITE_BYTES:
                self.problem = "was sent half a message"
            raise

    def ask_to_stop(self) -> None:
        """Closes our side of the socket.

        The worker leaves once it has finished its present batch.
        """
        with suppress_in_script(OSError):
            self._handoff.socket.shutdown(socket.SHUT_WR)

    def close(self, grace_s: float) -> None:
        """Waits for its end, kills it after `grace_s`, and releases all that it held."""
        self.process.join(grace_s)
        if self.process.is_alive():
            self.process.kill()
            self.process.join(_KILLED_S)
        with suppress_in_script(OSError):  # a child of the worker may still hold the other end
            self._handoff.socket.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_KILLED_S)
        self._handoff.socket.close()
        self._channel.close()
        self.unfinished.clear()
        if not self.process.is_alive():
            self.process.close()

    # The rest runs in the receiving thread.

    def _receive(self) -> None:
        """The thread's loop: it takes the worker's `Ready`, and then its answers until it ends."""
        try:
            ready: Ready = self._handoff.receive()
            self.busy_since = time.monotonic()
            self.ready = ready
            while not self.problem:
                self._news.put(None)
                self._deliver(self._handoff.receive())
        except (EOFError, ConnectionError, FileNotFoundError):
            self.problem = self.problem or "exited unexpectedly"
        except Exception as error:
            self.problem = f"could not hand over a batch ({error})"
        self._news.put(None)

    def _deliver(self, answer: BatchAnswer) -> None:
        """Pins the batch if asked, and puts it into its task, unless that was given to another."""
        task = self.unfinished.get(answer.ticket)
        self.slowest_batch_s = max(self.slowest_batch_s, time.monotonic() - self.busy_since)
        if task and task.worker is self:
            try:
                if self._pin and not answer.error:
                    answer = answer._replace(batch=self._pin(answer.batch))
            except Exception:
                task.pin_error = _compat.wrap_exception(self.id)
            task.answer = answer
        self.has_answered = True
        self.busy_since = time.monotonic()
        self.unfinished.pop(answer.ticket, None)
