"""Watches each task in a job that we have joined, where no parent of ours can watch the ranks.

A thread in every rank shares its heartbeat through the store. When any rank reports a failure
there, each thread frees its own rank: it cuts the process group's links, ends the workers, and
interrupts the task with a signal.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch.distributed as dist

from ddp_bench.base import _compat
from ddp_bench.base.process.heartbeat import Heartbeat, Phase, stacks_of
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks import failures
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.ranks.hang_detector import HangDetector

_INTERRUPT = signal.SIGRTMIN + 4
_POLL_S = 0.25
_RECOVERY_S = 20.0  # a rank that is not free after so long ends its process


class _Stopped(BaseException):
    """Raised in the task, once it has failed on some rank."""


@dataclass
class WatchedTask:
    """One request on this rank. All ranks go by the first failure that is reported."""

    store: dist.Store
    number: int
    ranks: int
    running: bool = False
    older_children: list[psutil.Process] = field(
        default_factory=lambda: psutil.Process().children()
    )
    over: threading.Event = field(default_factory=threading.Event)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets the watchdog's signal raise `_Stopped` inside the block."""

        def stop(*_: object) -> None:
            if self.running:
                self.running = False
                raise _Stopped

        signal.signal(_INTERRUPT, stop)
        self.running = True
        try:
            yield
        finally:
            self.running = False

    def has_failed(self) -> bool:
        return bool(self.store.check([f"failed/{self.number}"]))

    def fail(self, error: Exception) -> None:
        """Reports the error to all ranks, unless another was reported first."""
        data: Any = pickle.dumps(error)
        # compare_set tries to decode what it returns, and a pickle is not text.
        with suppress(UnicodeDecodeError):
            self.store.compare_set(f"failed/{self.number}", "", data)

    def report(self, raised: failures.Raised) -> None:
        """Reports what this rank's task raised. If that only shows another's death, it gives up."""
        if raised.second_hand and not self.has_failed():  # a rank that raises reports first
            _give_up(f"A rank has died ({raised.error})")
        self.fail(raised.error)


class _JobHeartbeat:
    """All ranks' heartbeats as one, through two counters in the store."""

    def __init__(self, own: Heartbeat, store: dist.Store) -> None:
        self._own = own
        self._store = store
        self._own_ticks = 0
        self._setting_up = False
        self.ticks = 0
        self.phase = Phase.SETTING_UP

    def exchange(self) -> None:
        """Adds this rank's ticks to the job's, and reads the job's ticks and phase."""
        ticks = self._own.ticks
        setting_up = self._own.phase is Phase.SETTING_UP
        self.ticks = self._store.add("ticks", ticks - self._own_ticks)
        ranks_setting_up = self._store.add("setting up", int(setting_up) - int(self._setting_up))
        self.phase = Phase.SETTING_UP if ranks_setting_up else Phase.WAITING
        self._own_ticks = ticks
        self._setting_up = setting_up

    def withdraw(self) -> None:
        if self._setting_up:
            self._store.add("setting up", -1)
            self._setting_up = False


class Watchdog:
    """Notices that a task has failed on any rank, and frees this rank from it."""

    def __init__(self, prefix: str, rank: int, heartbeat: Heartbeat, scratch: Path) -> None:
        self._rank = rank
        self._heartbeat = heartbeat
        self._stacks = scratch / "stacks"
        # A connection of its own, since the main thread holds the other while it waits.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        own = dist.TCPStore(*address, timeout=timedelta(seconds=60), wait_for_workers=False)
        self._store: Any = dist.PrefixStore(prefix, own)
        self._job_heartbeat = _JobHeartbeat(heartbeat, self._store)
        self._task: WatchedTask | None = None
        self._control: tuple[ControlGroup, dist.Store] | None = None
        self._links: set[tuple[int, object, object]] = set()  # the process group's connections
        self._disconnecting = threading.Lock()
        _compat.install_sigchld_handler()
        self._torchs_handler: Any = signal.signal(signal.SIGCHLD, self._on_child)

    def close(self) -> None:
        signal.signal(signal.SIGCHLD, self._torchs_handler)

    @contextlib.contextmanager
    def watching(
        self, number: int, ranks: int, timeout_s: float, budget_s: float | None
    ) -> Iterator[WatchedTask]:
        """Runs the watching thread for as long as the block runs one request."""
        deadline = None if budget_s is None else time.monotonic() + budget_s
        detector = HangDetector([self._job_heartbeat], timeout_s, deadline)
        task = WatchedTask(self._store, number, ranks)
        self._task = task
        thread = threading.Thread(target=self._watch, args=(task, detector), daemon=True)
        thread.start()
        try:
            yield task
        finally:
            task.over.set()
            thread.join()
            self._job_heartbeat.withdraw()

    @contextlib.contextmanager
    def joining(self, control: ControlGroup, prefix: str) -> Iterator[None]:
        """Goes around the making of a process group, so that `disconnect` knows what to cut."""
        self._control = control, dist.PrefixStore(prefix, self._store)
        self._links = set()
        before = _connections()
        yield
        self._links = _connections() - before

    def disconnect(self) -> None:
        """Frees this rank from a collective that will never end. gloo has no call for that, so
        its sockets are shut. NCCL's communicators are aborted, once."""
        with self._disconnecting:
            if self._control:
                self._control[0].interrupt(self._control[1])
            with suppress(Exception):  # there is no group, or no longer
                if dist.get_backend() == "nccl":
                    self._links = set()
                    _compat.abort_process_groups()
            for descriptor, *_ in self._links & _connections():
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                    link.shutdown(socket.SHUT_RDWR)

    def failure(self, number: int) -> Exception | None:
        """The error that was reported for a request, if any."""
        key = f"failed/{number}"
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else None

    def _on_child(self, *details: object) -> None:
        """Handles SIGCHLD as torch does, but lets a worker's death be raised only inside a task."""
        try:
            self._torchs_handler(*details)
        except RuntimeError:
            if self._task and self._task.running:
                raise

    def _watch(self, task: WatchedTask, detector: HangDetector) -> None:
        while not task.over.wait(_POLL_S):
            self._job_heartbeat.exchange()
            if alarm := detector.poll():
                task.fail(failures.from_alarm(alarm, lambda: self._inspect_ranks(task)))
            if task.has_failed():
                self._stop(task)
                return

    def _inspect_ranks(self, task: WatchedTask) -> list[tuple[Phase, str]]:
        """Each rank's phase and stacks. All ranks see a hang together, and so all come here."""
        stacks = stacks_of(os.getpid(), f"rank {self._rank}", self._stacks)
        keys = [f"stuck/{task.number}/{rank}" for rank in range(task.ranks)]
        self._store.set(keys[self._rank], pickle.dumps((self._heartbeat.phase, stacks)))
        try:
            self._store.wait(keys, timedelta(seconds=_RECOVERY_S))
        except RuntimeError:
            _give_up("A rank has stopped answering")
        return [pickle.loads(self._store.get(key)) for key in keys]

    def _stop(self, task: WatchedTask) -> None:
        """Frees this rank from a task that has failed, and goes on trying until it has ended."""
        reason = f"The job could not recover ({self.failure(task.number)})"
        last_resort = threading.Timer(_RECOVERY_S, _give_up, [reason])  # NCCL's abort can hang
        last_resort.start()
        try:
            self.disconnect()
            for child in psutil.Process().children():
                with suppress(psutil.Error):  # a loader waits 5 s for each that hangs
                    if child not in task.older_children:
                        child.kill()
            while not task.over.wait(0.5):
                if task.running:
                    signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                    self.disconnect()  # it may have begun to wait only since
        finally:
            last_resort.cancel()
            last_resort.join()


def _connections() -> set[tuple[int, object, object]]:
    """This process's TCP connections, each as its descriptor and its two addresses."""
    links = psutil.Process().net_connections("tcp")
    return {(link.fd, link.laddr, link.raddr) for link in links if link.raddr}


def _give_up(reason: str) -> NoReturn:
    sys.stderr.write(
        f"error: {reason}. The finished trials are stored: go on with --resume, or have torchrun "
        "do so with --max-restarts.\n"
    )
    os._exit(1)
