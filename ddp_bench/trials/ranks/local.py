"""Ranks on this machine, under a parent that never imports torch.

They are fresh interpreters, as under `torchrun`. `torch.multiprocessing.spawn` would run the
user's script again in each, and make its workers start by `spawn` too.
"""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from ddp_bench.base.process import process_tree
from ddp_bench.base.process.heartbeat import STACKS_VARIABLE, Heartbeat
from ddp_bench.trials.ranks.channels import ChannelExecutor, RankChannel

# The program that each rank's interpreter runs.
_BOOT = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = {path!r}; "
    "from ddp_bench.trials.ranks.rank_main import main; main(*{arguments!r})"
)


class LocalExecutor(ChannelExecutor):
    """Starts each rank in a process group of its own, which is killed if this process ends."""

    def __init__(
        self,
        world_size: int,
        *,
        cuda: bool = False,
        timeout_s: float = 120.0,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(timeout_s)
        self._size = world_size
        self._cuda = cuda
        self._env = dict(env or {})
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lifelines: list[int] = []  # pipes: a rank and its workers die when theirs closes

    def start(self) -> None:
        """Launches the ranks without waiting for them."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
            for rank in range(self._size):
                self._launch(rank, self._scratch)

    def close(self) -> None:
        for process in self._processes:
            process_tree.kill(process.pid)
        while self._processes:
            process = self._processes.pop()
            process_tree.reap(process.pid)
            process.poll()
        while self._ranks:
            self._ranks.pop().connection.close()
        while self._lifelines:
            process_tree.close_lifeline(self._lifelines.pop())
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _exit_code(self, pid: int) -> int | None:
        return process_tree.exit_code(pid)

    def _launch(self, rank: int, scratch: Path) -> None:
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
        self._processes.append(process)
        self._lifelines.append(lifeline)
        self._ranks.append(RankChannel(process.pid, Connection(ours.detach()), heartbeat))
