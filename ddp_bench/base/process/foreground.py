"""Runs a user's command as if nothing stood between it and the shell."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence

from ddp_bench.base.errors import UserError
from ddp_bench.base.suppression import suppress

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_ANSWER_S = 5.0  # the time that the witness has to answer
# The program of `_Witness`. It waits 0.1 s for a signal, since Slurm signals a job's processes one
# after another.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(asked, 0.1) else b"n")
"""


@contextlib.contextmanager
def foreground(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts the command with our descriptors, in our process group, and passes signals on to it.
    Leaving the block waits for the command. Whatever may fail is done before it is started."""
    with _Forwarder() as forwarder:
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise UserError(
                f"Cannot start {command[0]}: {error.strerror}. After --, give the line that starts "
                "the job, such as python train.py."
            ) from error
        try:
            forwarder.forward_to(child)
            yield child
        finally:
            child.wait()


class _Forwarder:
    """Catches this process's signals, and passes them on from a thread, one at a time.

    Ctrl-C, or a signal to the whole job, reaches the command by itself and must not reach it twice.
    The thread reads Python's wake-up pipe. A handler would not do: it does not run for a signal
    that comes just as the main thread begins to wait.
    """

    def __init__(self) -> None:
        numbers = (signal.Signals[name] for name in _FORWARDED)
        handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}
        self._previous = {n: each for n, each in handlers.items() if each is not signal.SIG_IGN}
        self._child: queue.SimpleQueue[subprocess.Popen[bytes] | None] = queue.SimpleQueue()
        self._caught, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._thread = threading.Thread(target=self._forward, name="signals", daemon=True)

    def __enter__(self) -> "_Forwarder":
        self._previous_wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        self._thread.start()
        for number in self._previous:
            signal.signal(number, lambda number, frame: None)
        return self

    def __exit__(self, *error: object) -> None:
        signal.set_wakeup_fd(self._previous_wakeup)
        self._child.put(None)
        os.set_blocking(self._wakeup, True)
        os.write(self._wakeup, b"\0")
        self._thread.join()
        os.close(self._wakeup)
        os.close(self._caught)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def forward_to(self, child: "subprocess.Popen[bytes]") -> None:
        self._child.put(child)

    def _forward(self) -> None:
        """The thread's loop: it passes on each caught signal that the command has not had
        itself."""
        if (child := self._child.get()) is None:
            return
        # It is younger than the command, so the command has had any signal that it has had.
        with contextlib.closing(_Witness(self._previous)) as witness:
            while number := os.read(self._caught, 1)[0]:
                if number not in self._previous or child.returncode is not None:
                    continue
                with suppress(OSError):
                    if not (witness.received(number) and os.getpgid(child.pid) == os.getpgrp()):
                        child.send_signal(number)


class _Witness:
    """An idle process in our group, which says whether a signal came to it too.

    Its signals are blocked from its start, so they stay pending until it is asked. If it cannot
    start or answer, every signal is passed on: to get one twice is better than to miss it.
    """

    def __init__(self, numbers: Collection[int]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # of this thread, and so of its child
        with suppress(Exception):
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )

    def received(self, number: int) -> bool:
        if (process := self._process) and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.write(bytes([number]))
                answers = select.poll()
                answers.register(process.stdout, select.POLLIN)
                if answers.poll(_ANSWER_S * 1000):
                    return process.stdout.read(1) == b"y"
            self.close()
        return False

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()
