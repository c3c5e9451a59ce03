"""What `CommandExecutor` and the processes of the user's command tell each other."""

import os
import pickle
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing


@dataclass(frozen=True)
class Command:
    """The user's launch line, and how to run it."""

    words: tuple[str, ...]
    loader: str | None = None  # as --loader names it
    cuda: bool = False  # for a script that starts no process group: whether ours is NCCL
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # added to ours
    start_script: str = ""  # Python source that each of its Python processes runs first

    @classmethod
    def of(cls, words: str | Sequence[str] | None, loader: str | None) -> "Command | None":
        """Checks the user's command and `--loader`. None if they gave no command."""
        if isinstance(words, str):
            words = shlex.split(words)
        words = [os.fspath(word) for word in words or ()]
        if loader is not None and not words:
            raise UserError("--loader chooses among a command's loaders: add -- and the command.")
        if loader is not None and not re.fullmatch(r".+:[1-9]\d*(#\d+)?", str(loader)):
            raise parsing.refusal("--loader", loader, "give the line that builds it: train.py:88")
        return cls(tuple(words), loader) if words else None

    def __str__(self) -> str:
        return shlex.join(self.words)


@dataclass(frozen=True)
class TakenLoader:
    """A rank's first message, which describes the loader that it has handed over."""

    name: str  # where the script built it, such as train.py:88
    others: tuple[str, ...]  # the script's other loaders so far
    rank: int
    world_size: int
    pid: int
    single_reader: bool  # Accelerate has rank 0 read for all, so only that rank is ours
    backend: str | None  # of the script's process group
    may_train: tuple[str, ...] = ()  # those of `others` that are not known to be for validation

    def other_loaders(self) -> list[str]:
        """A note that names them, if there are any."""
        return [f"--loader can choose another: {', '.join(self.others)}."] if self.others else []


class CommandFolder:
    """The files in the folder that the executor and the command's processes share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = path / "pid"  # of the command's first process
        self.output = path / "output"  # its stdout and stderr
        self.loaders = path / "loaders"  # the names of those built so far
        self.setup_heartbeat = path / "heartbeat-setup"

    def heartbeat(self, rank: int) -> Path:
        return self.path / f"heartbeat-{rank}"

    def save_command(self, command: Command) -> None:
        (self.path / "command").write_bytes(pickle.dumps(command))
        if command.start_script:
            (self.path / "at_start.py").write_text(command.start_script)

    def load_command(self) -> Command:
        command: Command = pickle.loads((self.path / "command").read_bytes())
        return command

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A path to the socket.

        It goes through a descriptor, since an address has at most 108 bytes.
        """
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/socket"
        finally:
            os.close(descriptor)
