"""Under `torchrun` no parent of ours watches the ranks, so a thread in each does."""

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
from torch.utils.data._utils import signal_handling

from ddp_bench.errors import JobFailure
from ddp_bench.executors import failures
from ddp_bench.process.heartbeat import Heartbeat, stacks_of
from ddp_bench.telemetry.usage import MemoryWatch

_INTERRUPT = signal.SIGRTMIN + 4
_LOOK_S = 0.25
_TO_LET_GO_S = 20.0


class _Stopped(BaseException):
    """Raised in the task, once it has failed somewhere."""


@dataclass
class Watch:
    """One order. The first failure to be reported is the one that all ranks go by."""

    store: dist.Store
    number: int
    ranks: int
    timeout_s: float
    deadline: float | None
    in_task: bool = False
    older_children: list[psutil.Process] = field(
        default_factory=lambda: psutil.Process().children()
    )
    over: threading.Event = field(default_factory=threading.Event)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            if self.in_task:
                self.in_task = False
                raise _Stopped

        signal.signal(_INTERRUPT, stop)
        self.in_task = True
        try:
            yield
        finally:
            self.in_task = False

    def has_failed(self) -> bool:
        return bool(self.store.check([f"failed/{self.number}"]))

    def fail(self, error: Exception) -> None:
        data: Any = pickle.dumps(error)
        with contextlib.suppress(UnicodeDecodeError):
            self.store.compare_set(f"failed/{self.number}", "", data)

    def report(self, raised: failures.Raised) -> None:
        if raised.second_hand and not self.has_failed():  # a rank that raises reports first
            _give_up("A rank has died")
        self.fail(raised.error)


class Watchdog:
    def __init__(self, prefix: str, rank: int, heartbeat: Heartbeat, scratch: Path) -> None:
        self._rank, self._heartbeat, self._stacks = rank, heartbeat, scratch / "stacks"
        self._links: set[tuple[int, object, object]] = set()
        # A connection of its own, since the main thread holds the other while it waits.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        own = dist.TCPStore(*address, timeout=timedelta(seconds=60), wait_for_workers=False)
        self._store: Any = dist.PrefixStore(f"{prefix}/watch", own)
        self._current: Watch | None = None
        signal_handling._set_SIGCHLD_handler()
        self._torchs_handler: Any = signal.signal(signal.SIGCHLD, self._on_child)

    def close(self) -> None:
        signal.signal(signal.SIGCHLD, self._torchs_handler)

    def _on_child(self, *details: object) -> None:
        """torch raises a worker's death wherever the main thread is. Only a task can take that."""
        try:
            self._torchs_handler(*details)
        except RuntimeError:
            if self._current and self._current.in_task:
                raise

    @contextlib.contextmanager
    def watching(
        self, number: int, ranks: int, timeout_s: float, budget_s: float | None
    ) -> Iterator[Watch]:
        deadline = None if budget_s is None else time.monotonic() + budget_s
        watch = self._current = Watch(self._store, number, ranks, timeout_s, deadline)
        thread = threading.Thread(target=self._watch, args=(watch,), daemon=True)
        thread.start()
        try:
            yield watch
        finally:
            watch.over.set()
            thread.join()

    @contextlib.contextmanager
    def noting_links(self) -> Iterator[None]:
        """Around the making of a process group, so that `_hang_up` knows its connections."""
        self._links, before = set(), _connections()
        yield
        self._links = _connections() - before

    def _hang_up(self) -> None:
        """Frees this rank from a collective that will never end. gloo has no call for that."""
        for descriptor, *_ in self._links & _connections():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                link.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(Exception):
            if dist.get_backend() == "nccl":
                dist.distributed_c10d._abort_process_group()

    def failure(self, number: int) -> Exception | None:
        key = f"failed/{number}"
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else None

    def _watch(self, watch: Watch) -> None:
        memory, ticks, progress = MemoryWatch(), -1, -1
        ticked_at = moved_at = time.monotonic()
        while not watch.over.wait(_LOOK_S):
            now = time.monotonic()
            if ticks != (ticks := self._heartbeat.ticks):
                ticked_at = now
            grace_s = (
                failures.patience_s(watch.timeout_s, [self._heartbeat.phase]) - watch.timeout_s
            )
            if progress != (
                progress := self._store.add("progress", int(now - ticked_at <= grace_s))
            ):
                moved_at = now
            if alarm := memory.alarm():
                watch.fail(JobFailure(alarm))
            elif watch.deadline is not None and now > watch.deadline:
                watch.fail(failures.OutOfTime())
            elif now - moved_at > watch.timeout_s:
                watch.fail(self._hang(watch))
            if watch.has_failed():
                self._stop(watch)
                return

    def _hang(self, watch: Watch) -> JobFailure:
        stacks = stacks_of(os.getpid(), f"rank {self._rank}", self._stacks)
        keys = [f"stuck/{watch.number}/{rank}" for rank in range(watch.ranks)]
        self._store.set(keys[self._rank], pickle.dumps((self._heartbeat.phase, stacks)))
        try:
            self._store.wait(keys, timedelta(seconds=_TO_LET_GO_S))
        except RuntimeError:
            _give_up("A rank has stopped answering")
        phases, texts = zip(*(pickle.loads(self._store.get(key)) for key in keys), strict=True)
        return failures.hang(watch.timeout_s, phases, "\n".join(texts))

    def _stop(self, watch: Watch) -> None:
        self._hang_up()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):  # a loader waits 5 s for each that hangs
                if child not in watch.older_children:
                    child.kill()
        if not watch.over.wait(0.5) and watch.in_task:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
        if not watch.over.wait(_TO_LET_GO_S):
            _give_up(f"The job could not recover ({self.failure(watch.number)})")


def _connections() -> set[tuple[int, object, object]]:
    own = psutil.Process().net_connections("tcp")
    return {(one.fd, one.laddr, one.raddr) for one in own if one.raddr}


def _give_up(reason: str) -> NoReturn:
    sys.stderr.write(
        f"error: {reason}. The finished trials are stored: go on with --resume, or have torchrun "
        "do so with --max-restarts.\n"
    )
    os._exit(1)
