"""Starts workers that all see the dataset as it was at one moment, however late they join."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import struct
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Any

from ddp_bench.base import _compat, signals
from ddp_bench.base.process import starting
from ddp_bench.base.process.frozen import Frozen
from ddp_bench.base.process.offsets import release_descriptors
from ddp_bench.base.suppression import suppress, suppress_in_script
from ddp_bench.loader.resizable.worker_loop import WorkerSpec, run_worker

_REQUEST = struct.Struct("=2i")  # the worker's id, and the number of workers
_POLL_S = 1.0
_FORK = multiprocessing.get_context("fork")


class PickledTemplate:
    """For `spawn` and `forkserver`: starts each worker from one pickle of the dataset."""

    def __init__(self, spec: WorkerSpec, context: Any) -> None:
        self._spec: Frozen | WorkerSpec = spec
        self._context = context
        # What cannot be frozen still serves the script's own workers, as it does torch's.
        with suppress_in_script(Exception) if spec.own_workers else contextlib.nullcontext():
            self._spec = Frozen(spec, copy_tensors=not spec.own_workers)

    def start(self, worker_id: int, count: int, channel: Connection, late: bool) -> Any:
        if late and not isinstance(self._spec, Frozen):
            raise RuntimeError("no copy of the dataset could be kept for later workers")
        arguments: tuple[Any, ...] = self._spec, worker_id, count, channel, {}
        starting.start(
            process := self._context.Process(None, run_worker, None, arguments, daemon=True)
        )
        return process

    def close(self) -> None:
        del self._spec


class ForkedTemplate:
    """For `fork`: an idle fork of the training process, from which the workers are forked."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(True)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._requests)
            # No signal may run one of the script's handlers in the fork.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            arguments = spec, theirs, self._requests, mask, os.getpid()
            self._process = _FORK.Process(target=_serve, args=arguments, daemon=True)
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                self._process.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            on_error.pop_all()

    def start(self, worker_id: int, count: int, channel: Connection, late: bool) -> Any:
        """It does not wait for the fork."""
        status, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            request = _REQUEST.pack(worker_id, count)
            socket.send_fds(self._requests, [request], [channel.fileno(), theirs.fileno()])
        return _ForkedProcess(status, self._process.pid or 0)

    def close(self) -> None:
        """The template ends after its last worker."""
        with self._requests:
            self._requests.shutdown(socket.SHUT_WR)  # later forks hold copies of this end
        self._process.join(_POLL_S)


class _ForkedProcess:
    """A worker that the template has forked, with the methods of a `multiprocessing.Process`."""

    def __init__(self, status: Connection, template_pid: int) -> None:
        self._status = status  # carries its pid, and later its exit code
        self._pid, self._forked = template_pid, False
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
        while self._exitcode is None and self._status.poll(timeout):
            try:
                number = self._status.recv()
            except EOFError:  # the template has died, and its workers leave
                number, self._forked = 1, True
            if self._forked:
                self._exitcode = number
            else:
                self._pid, self._forked = number, True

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
    spec: WorkerSpec, requests: socket.socket, other_end: socket.socket, mask: Any, rank_pid: int
) -> None:
    """Runs in the template: forks a worker for each request, and reports its pid and its end."""
    gc.freeze()
    other_end.close()
    requests.setblocking(True)
    handlers = signals.script_handlers()
    signals.ignore_script_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _compat.allow_children()
    if not spec.own_workers:
        release_descriptors(keep={requests.fileno(), _compat.resource_tracker_descriptor()})
    workers: dict[Any, Connection] = {}
    listening = [requests]

    def work(worker_id: int, count: int, channel: Connection) -> None:
        requests.close()
        for end in (status, *workers.values()):
            end.close()
        run_worker(spec, worker_id, count, channel, handlers)

    with suppress(OSError):
        while (listening or workers) and os.getppid() == rank_pid:
            ready = connection.wait([*listening, *(each.sentinel for each in workers)], _POLL_S)
            for process in list(workers):
                if process.sentinel in ready or not process.is_alive():
                    process.join()
                    with workers.pop(process) as ended, suppress(OSError):
                        ended.send(process.exitcode)
                    process.close()
            if requests in ready:
                request, descriptors, _, _ = socket.recv_fds(requests, _REQUEST.size, 2)
                if not request:
                    listening.clear()
                    continue
                channel: Connection = Connection(descriptors[0])
                status: Connection = Connection(descriptors[1])
                process = _FORK.Process(
                    None, work, None, (*_REQUEST.unpack(request), channel), daemon=True
                )
                with channel, suppress(OSError):  # the closed channel reports a failure
                    process.start()
                    workers[process] = status
                    status.send(process.pid)
                if process not in workers:
                    status.close()
    os._exit(0)  # multiprocessing would end a worker in the middle of its batch
