"""Starts workers that all see the dataset as it was at `iter(loader)`, however late they join."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import struct
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.process import starting
from ddp_bench.base.process.frozen import Frozen
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.resizable.worker_loop import WorkerSpec, run_worker

_REQUEST = struct.Struct("=2i")  # a request for a worker: its id, and the number of workers
_POLL_S = 1.0
_FORK = multiprocessing.get_context("fork")


def start_now(context: Any, *arguments: Any) -> Any:
    """Starts a worker from this process, as torch does. The arguments are `run_worker`'s."""
    if context.get_start_method() == "fork":
        return _fork(_run_unblocked, *arguments)
    process = context.Process(target=run_worker, args=arguments, daemon=True)
    starting.start(process)
    return process


def _fork(target: Callable[..., None], *arguments: Any) -> Any:
    """Forks with all signals blocked, and calls `target(script_mask, *arguments)` in the child.

    Python drops an exception that a signal handler raises during a fork.
    """
    script_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    process = _FORK.Process(target=target, args=(script_mask, *arguments), daemon=True)
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, script_mask)
    return process


def _run_unblocked(script_mask: Any, *arguments: Any) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, script_mask)
    run_worker(*arguments)


class PickledTemplate:
    """One pickle of the dataset, from which `spawn` or `forkserver` starts each worker."""

    def __init__(self, spec: WorkerSpec, context: Any) -> None:
        self._spec = Frozen(spec)
        self._context = context

    def start(self, worker_id: int, count: int, channel: Connection) -> Any:
        return start_now(self._context, self._spec, worker_id, count, channel)

    def close(self) -> None:
        del self._spec


class ForkedTemplate:
    """An idle fork of the training process, from which later workers are forked.

    It blocks all signals, so it never runs one of the script's handlers. Its workers unblock them,
    and so have the script's handlers, as torch's workers do.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(True)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(theirs)
            on_error.enter_context(self._requests)
            self._process = _fork(_serve, spec, theirs, self._requests, os.getpid())
            theirs.close()
            on_error.pop_all()

    def start(self, worker_id: int, count: int, channel: Connection) -> Any:
        """Asks for a worker, and does not wait for the fork."""
        status, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            request = _REQUEST.pack(worker_id, count)
            socket.send_fds(self._requests, [request], [channel.fileno(), theirs.fileno()])
        return _ForkedProcess(status, self._process.pid or 0)

    def close(self) -> None:
        """Ends the template, and any worker of its that is still there.

        The pool has ended those that it knows. It has lost track of one if a signal handler raised
        while that was starting, and the script would then wait for it at exit.
        """
        with self._requests:
            self._requests.shutdown(socket.SHUT_WR)  # later forks hold copies of this end
        self._process.join(_POLL_S)
        if not self._process.is_alive():
            self._process.close()  # a finalizer would do it, and drop a signal handler's exception


class _ForkedProcess:
    """A worker that the template has forked, with the methods of a `multiprocessing.Process`."""

    def __init__(self, status: Connection, template_pid: int) -> None:
        self._status = status  # carries its pid, and later its exit code
        self._pid = template_pid
        self._forked = False
        self._exitcode: int | None = None

    @property
    def pid(self) -> int:
        """The template's, until the fork has happened."""
        self.join(0.0)
        return self._pid

    @property
    def exitcode(self) -> int | None:
        self.join(0.0)
        return self._exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        """Reads what the template has reported: first the worker's pid, and then its exit code."""
        while self._exitcode is None and self._status.poll(timeout):
            try:
                number = self._status.recv()
            except EOFError:  # the template has died, and its workers leave
                number = 1
                self._forked = True
            if self._forked:
                self._exitcode = number
            else:
                self._pid = number
                self._forked = True

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def close(self) -> None:
        self._status.close()

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.is_alive():
                os.kill(self._pid, number)


def _serve(
    script_mask: Any,
    spec: WorkerSpec,
    requests: socket.socket,
    other_end: socket.socket,
    rank_pid: int,
) -> None:
    """Runs in the template: forks a worker for each request, and reports its pid and its end."""
    gc.freeze()
    other_end.close()
    requests.setblocking(True)
    _compat.allow_children()
    workers: dict[Any, Connection] = {}  # each process, and the pipe on which we report on it
    listening = [requests]

    def work(worker_id: int, count: int, channel: Connection) -> None:
        """Runs in the new worker, which first closes the template's own descriptors."""
        requests.close()
        for end in (status, *workers.values()):
            end.close()
        _run_unblocked(script_mask, spec, worker_id, count, channel)

    with suppress(OSError):
        while (listening or workers) and os.getppid() == rank_pid:
            ready = connection.wait([*listening, *(each.sentinel for each in workers)], _POLL_S)
            # Report the workers that have ended.
            for process in list(workers):
                if process.sentinel in ready or not process.is_alive():
                    process.join()
                    with workers.pop(process) as ended, suppress(OSError):
                        ended.send(process.exitcode)
                    process.close()
            # Fork a worker for a new request. An empty one means that the pool has closed.
            if requests in ready:
                request, descriptors, _, _ = socket.recv_fds(requests, _REQUEST.size, 2)
                if not request:
                    listening.clear()
                    for process in workers:
                        process.kill()
                    continue
                channel: Connection = Connection(descriptors[0])
                status: Connection = Connection(descriptors[1])
                arguments = *_REQUEST.unpack(request), channel
                process = _FORK.Process(target=work, args=arguments, daemon=True)
                with channel, suppress(OSError):  # the closed channel reports a failure
                    process.start()
                    workers[process] = status
                    status.send(process.pid)
                if process not in workers:
                    status.close()
    os._exit(0)  # multiprocessing would end a worker in the middle of its batch
