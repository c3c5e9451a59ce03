"""Runs a user's command as if nothing stood between it and the shell."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

from ddp_bench.errors import UserError

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_BROADCAST_S = 0.1  # Slurm signals a job's processes one after another


@contextlib.contextmanager
def foreground(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts the command with our descriptors, in our process group, and passes signals on to it.

    Ctrl-C, or a signal to the whole job, reaches the command by itself and must not reach it twice.
    An idle `cat` in the same group tells the two kinds apart: such a signal ends it too.
    """
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UserError(
            f"Cannot start {command[0]}: {error.strerror}. After --, give the line that starts "
            "the job, such as python train.py."
        ) from error
    witness = _start_witness()

    def forward(number: int, frame: FrameType | None) -> None:
        nonlocal witness
        with contextlib.suppress(subprocess.TimeoutExpired, ProcessLookupError):
            witness.wait(_BROADCAST_S)
            witness = _start_witness()
            if os.getpgid(child.pid) == os.getpgrp():
                return
        child.send_signal(number)

    numbers = [signal.Signals[name] for name in _FORWARDED]
    handled = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        yield child
    finally:
        child.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
        witness.communicate()


def _start_witness() -> "subprocess.Popen[bytes]":
    quiet = subprocess.DEVNULL
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/")
