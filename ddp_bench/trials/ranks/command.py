"""An executor whose ranks are the processes of the user's own launch command.

The command runs until each rank asks its training loader for a batch. The rank then connects to
us and runs our tasks (`command_rank.py`). It never returns to the script.
"""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.process import injection, process_tree
from ddp_bench.base.process.heartbeat import Heartbeat
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks.channels import LAUNCH_S, POLL_S, ChannelExecutor, RankChannel
from ddp_bench.trials.ranks.command_spec import Command, CommandFolder, TakenLoader
from ddp_bench.trials.ranks.hang_detector import HangDetector

_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", re.MULTILINE)
TAKEN: list[Any] = []  # in a rank, it holds the loader that was taken over
_OUTPUT_KEPT = 20_000  # the last characters of the command's output, which go into an error
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")  # these must outlive it


def taken_loader() -> Any:
    """In a task on one of the command's ranks: the loader that was taken over."""
    return TAKEN[0]


class CommandExecutor(ChannelExecutor):
    """Launches the user's command, and runs tasks in its ranks once their loader is built."""

    taken: TakenLoader  # rank 0's, after `start`

    def __init__(self, command: Command, *, timeout_s: float = 120.0) -> None:
        super().__init__(timeout_s)
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._sockets: list[Connection[Any, Any] | socket.socket] = []

    def start(self) -> None:
        """Runs the script's set-up, and returns once every rank has handed its loader over."""
        if self._scratch is not None:
            return
        self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
        folder = CommandFolder(self._scratch)
        try:
            # It stays open, so that a process that is in no process group with the first can wait.
            listener = socket.socket(socket.AF_UNIX)
            self._sockets.append(listener)
            with folder.socket_address() as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            self._process = self._launch(folder)
            folder.pid.write_text(str(self._process.pid))
            self._await_ranks(listener, self._process.pid, folder)
            _pause_launchers(self._process.pid, [rank.pid for rank in self._ranks])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._process is not None:
            kill_all(self._process.pid)
            process_tree.reap(self._process.pid)
            self._process.poll()
        for link in self._sockets:
            link.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch = None
        self._process = None
        self._ranks = []
        self._sockets = []

    def _exit_code(self, pid: int) -> int | None:
        """Reads a rank's status from /proc.

        It is not our child, so this works while it is a zombie.
        """
        try:
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return 1
        return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == "Z" else None

    def _launch(self, folder: CommandFolder) -> subprocess.Popen[bytes]:
        command = self._command
        folder.save_command(command)
        env = injection.command_environment("take over", folder.path, {**os.environ, **command.env})
        try:
            with folder.output.open("wb") as output:
                return subprocess.Popen(
                    command.words,
                    cwd=command.cwd,
                    env={**env, "PYTHONUNBUFFERED": "1"},  # its output is its sign of progress
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C must not reach the script's own handlers
                )
        except OSError as error:
            raise UserError(
                f"{command.words[0]} could not be run ({error.strerror}): after --, give the "
                "command as you would type it, such as python train.py."
            ) from error

    def _await_ranks(self, listener: socket.socket, pid: int, folder: CommandFolder) -> None:
        """Accepts each rank's connection.

        Raises if the command ends or falls silent before that.
        """
        progress = Heartbeat(folder.setup_heartbeat)
        output_bytes = -1
        detector = HangDetector([progress], self._timeout_s, setup_s=LAUNCH_S)
        arrived: dict[int, RankChannel] = {}
        while not arrived or len(arrived) < self.taken.world_size:
            if wait([listener], POLL_S):
                connection = Connection(listener.accept()[0].detach())
                self._sockets.append(connection)
                taken: TakenLoader = self._receive(connection, len(arrived))
                if taken.rank in arrived:
                    raise UserError(
                        f"Two processes of `{self._command}` are rank {taken.rank}: give a command "
                        "that starts one job."
                    )
                if not arrived or taken.rank == 0:
                    self.taken = taken
                heartbeat = Heartbeat(folder.heartbeat(taken.rank))
                arrived[taken.rank] = RankChannel(taken.pid, connection, heartbeat)
            elif (status := process_tree.exit_code(pid)) is not None:
                raise UserError(self._why_it_ended(status, folder))
            elif (size := folder.output.stat().st_size) != output_bytes:
                output_bytes = size
                progress.tick()
            elif alarm := detector.poll():
                who = f"only ranks {sorted(arrived)}" if arrived else "no process"
                raise JobFailure(
                    f"{alarm.message} In `{self._command}`, {who} had asked the training loader "
                    "for a batch. If its set-up is slow and silent, raise --timeout.",
                    _output_of(folder),
                    "timeout",
                )
        self._ranks = [arrived[number] for number in sorted(arrived)]

    def _why_it_ended(self, status: int, folder: CommandFolder) -> str:
        """Explains a command that ended before it asked a training loader for a batch."""
        if status:
            return (
                f"`{self._command}` exited with status {status} before its first training batch "
                f"({_error_in(_output_of(folder))}). Make it run on its own first."
            )
        if folder.loaders.exists():
            return (
                f"`{self._command}` ended without training on a loader. Choose one with --loader: "
                f"{folder.loaders.read_text()}."
            )
        return injection.why_no_loader(folder.path)


def _output_of(folder: CommandFolder) -> str:
    return folder.output.read_text(errors="replace")[-_OUTPUT_KEPT:]


def _error_in(output: str) -> str:
    """The last exception that is not a launcher's report of another, or else the last line."""
    errors = [line for line in _ERROR_LINE.findall(output) if not line.startswith("torch.")]
    own = [line for line in errors if not line.startswith("subprocess.")]
    lines = own or errors or output.strip().splitlines() or ["it printed nothing"]
    return str(lines[-1]).strip()[:400]


def _pause_launchers(root: int, ranks: Sequence[int]) -> None:
    """Stops the processes above the ranks, such as the parent under `mp.spawn`, which would go on
    with the script if a rank crashed. torchrun's agent runs on, since it serves the job's store."""
    with suppress(psutil.Error):
        above = {parent for pid in ranks for parent in psutil.Process(pid).parents()}
        agents = {
            psutil.Process(pid).ppid()
            for pid in ranks
            if "TORCHELASTIC_RUN_ID" in psutil.Process(pid).environ()
        }
        for process in above & _processes_of(root):
            if process.pid not in {*ranks, *agents}:
                process.suspend()


def kill_all(root: int) -> None:
    """Kills the command, except for the caller. All its processes are stopped first: one that saw
    another die would handle that, perhaps by saving a checkpoint."""
    stopped: set[psutil.Process] = set()
    while found := _processes_of(root) - stopped:  # again, in case one has just forked
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        stopped |= found
    # Youngest first: the kernel wakes a stopped process group whose parent has died.
    for process in sorted(stopped, key=lambda process: process.create_time(), reverse=True):
        with suppress(psutil.Error):
            process.kill()


def _processes_of(root: int) -> set[psutil.Process]:
    """The members of the session that `root` leads, and their descendants."""
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == root and (process := psutil.Process(pid)) not in found:
                found |= {process, *process.children(recursive=True)}
    return {process for process in found if process.pid != os.getpid() and not _cleans(process)}


def _cleans(process: psutil.Process) -> bool:
    """Whether it is a helper that removes the job's shared memory when the job has gone."""
    with suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    return False
