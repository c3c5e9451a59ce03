"""Ranks on this machine, under a parent that never imports torch.

They are fresh interpreters, as under `torchrun`. `torch.multiprocessing.spawn` would run the
user's script again in each, and make its workers start by `spawn` too.
"""

from __future__ import annotations

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from ddp_bench.errors import JobFailure, UserError
from ddp_bench.executors import failures
from ddp_bench.process import process_tree
from ddp_bench.process.hang_detector import HangDetector
from ddp_bench.process.heartbeat import STACKS_VARIABLE, Heartbeat, Phase, stacks_of

if TYPE_CHECKING:
    from ddp_bench.measure.rank import Rank

T = TypeVar("T")

_BOOT = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = {path!r}; "
    "from ddp_bench.executors.rank_main import main; main(*{arguments!r})"
)
_POLL_S = 0.1
_LAUNCH_S = 120.0  # torch can take that long to import from a cold network mount


@dataclass
class _RankProcess:
    process: subprocess.Popen[bytes]
    channel: Connection[Any, Any]
    lifeline: int  # a pipe: the rank and its workers are killed when it closes
    heartbeat: Heartbeat


class LocalExecutor:
    """An `Executor` whose ranks are launched on first use, and again after a failure."""

    def __init__(
        self,
        world_size: int,
        *,
        cuda: bool = False,
        timeout_s: float = 120.0,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._size, self._cuda, self._timeout_s = world_size, cuda, timeout_s
        self._env = dict(env or {})
        self._children: list[_RankProcess] = []
        self._scratch: Path | None = None

    def start(self) -> None:
        """Launches the ranks without waiting for them."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
            for rank in range(self._size):
                self._children.append(self._launch(rank, self._scratch))

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        payload = cloudpickle.dumps(task)
        try:
            self.start()
            for rank, child in enumerate(self._children):
                try:
                    child.channel.send_bytes(payload)
                except OSError:
                    raise self._death(2.0) or JobFailure(
                        f"rank {rank} closed its connection"
                    ) from None
            return self._answers(deadline)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        children, self._children = self._children, []
        for child in children:
            process_tree.kill(child.process.pid)
        for child in children:
            process_tree.reap(child.process.pid)
            child.process.poll()
            child.channel.close()
            os.close(child.lifeline)
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _launch(self, rank: int, scratch: Path) -> _RankProcess:
        ours, theirs = socket.socketpair()
        read_end, lifeline = os.pipe()
        env = {
            "OMP_NUM_THREADS": "1",  # as torchrun, but for one rank too, so that counts compare
            **os.environ,
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self._size)),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
            "GROUP_RANK": "0",
            STACKS_VARIABLE: str(scratch / "stacks"),
            **self._env,
        }
        arguments = str(scratch), theirs.fileno(), read_end, self._cuda
        boot = _BOOT.format(path=[os.fspath(entry) for entry in sys.path], arguments=arguments)
        heartbeat = Heartbeat(scratch / f"heartbeat-{rank}")
        with theirs, os.fdopen(read_end):
            process = subprocess.Popen(
                [sys.executable, "-c", boot],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for our results
                pass_fds=(theirs.fileno(), read_end),
            )
        return _RankProcess(process, Connection(ours.detach()), lifeline, heartbeat)

    def _answers(self, deadline: float | None) -> list[Any]:
        answers: dict[int, Any] = {}
        pending = {child.channel: rank for rank, child in enumerate(self._children)}
        heartbeats = [child.heartbeat for child in self._children]
        detector = HangDetector(heartbeats, self._timeout_s, deadline, launch_s=_LAUNCH_S)
        while pending:
            ready = wait(list(pending), _POLL_S)
            for channel in [channel for channel in pending if channel in ready]:
                rank = pending.pop(channel)
                answers[rank] = self._receive(channel, rank)
            if ready:
                continue
            if died := self._death():
                raise died
            if alarm := detector.poll():
                raise failures.from_alarm(alarm, self._inspect_ranks)
        return [answers[rank] for rank in range(self._size)]

    def _receive(self, channel: Connection[Any, Any], rank: int) -> Any:
        try:
            answer = pickle.loads(channel.recv_bytes())
        except (EOFError, OSError):
            raise self._disconnected(rank) from None
        if not isinstance(answer, failures.Raised):
            return answer
        error: UserError | JobFailure | None = self._death(1.0) if answer.second_hand else None
        raise error or answer.error

    def _disconnected(self, rank: int) -> JobFailure:
        return self._death(2.0) or JobFailure(f"rank {rank} closed its connection")

    def _death(self, patience_s: float = 0.0) -> JobFailure | None:
        """The failure of a rank that has ended, or ends within `patience_s`."""
        deadline = time.monotonic() + patience_s
        while True:
            for rank, child in enumerate(self._children):
                if (code := process_tree.exit_code(child.process.pid)) is not None:
                    crash = Path(str(self._scratch), f"crash-{rank}")
                    detail = crash.read_text(errors="replace") if crash.exists() else None
                    return failures.death(f"rank {rank}", code, detail or None)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.01)

    def _inspect_ranks(self) -> list[tuple[Phase, str]]:
        file = Path(str(self._scratch), "stacks")
        return [
            (child.heartbeat.phase, stacks_of(child.process.pid, f"rank {rank}", file))
            for rank, child in enumerate(self._children)
        ]
