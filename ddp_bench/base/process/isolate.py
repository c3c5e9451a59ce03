"""Running a function in a forked child, so that it leaves nothing behind in this process."""

import contextlib
import gc
import os
import pickle
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import Pipe, connection
from typing import Any, NoReturn, TypeVar

import cloudpickle
import torch

from ddp_bench.base import _compat
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.process import process_tree
from ddp_bench.base.process.offsets import unshare_positions
from ddp_bench.base.signals import ignore_script_signals
from ddp_bench.base.suppression import suppress_in_script

T = TypeVar("T")

_RETRIES = 2  # for a child that does not start
_START_S = 0.5  # how long a child may take to confirm that it has started


class Child:
    """A fork that runs `main(channel)`, in a process group that ends with this process.

    If another thread holds a lock at the fork, the child can wait for it for ever. So the child
    confirms that it has started, and is replaced if it does not.
    """

    def __init__(self, main: Callable[[Any], None]) -> None:
        for _ in range(_RETRIES):
            self._fork(main)
            with contextlib.ExitStack() as unless_started:
                unless_started.callback(self.close)
                if self._has_started():
                    unless_started.pop_all()
                    return
        self._fork(main, confirm=False)  # perhaps it is only slow

    def _has_started(self) -> bool:
        """Waits for the empty message with which the child confirms its start."""
        with suppress_in_script(EOFError, OSError):
            return self.channel.poll(_START_S) and self.channel.recv_bytes() == b""
        return False

    def _fork(self, main: Callable[[Any], None], confirm: bool = True) -> None:
        """Forks the child. It gets one end of a pipe, the lifeline, and dies when ours is
        closed."""
        self.channel, theirs = Pipe()
        read_end, self._lifeline = os.pipe()
        for stream in (sys.stdout, sys.stderr):  # or the child would print it all again
            with suppress_in_script(Exception):
                stream.flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # DataLoader forks likewise
            self.pid = os.fork()
        if not self.pid:
            self._run_child(main, theirs, read_end, confirm)
        with suppress_in_script(OSError):
            os.setpgid(self.pid, self.pid)
        theirs.close()
        os.close(read_end)

    def _run_child(
        self, main: Callable[[Any], None], channel: Any, lifeline: int, confirm: bool
    ) -> NoReturn:
        """The whole life of the child. It never returns into the parent's code."""
        try:
            ignore_script_signals()
            self.channel.close()
            os.close(self._lifeline)
            process_tree.die_with(lifeline)
            if confirm:
                channel.send_bytes(b"")
            _reset_inherited_state()
            main(channel)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def close(self) -> None:
        """Kills the child and its process group."""
        process_tree.kill(self.pid)
        process_tree.reap(self.pid)
        self.channel.close()
        process_tree.close_lifeline(self._lifeline)


def _reset_inherited_state() -> None:
    """Drops what belongs to the parent, as `multiprocessing` does for a worker."""
    gc.freeze()  # the parent's garbage may have finalizers, which are the parent's to run
    _compat.forget_parent()
    unshare_positions()
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork


def run_isolated(function: Callable[[], T], timeout_s: float) -> T:
    """Returns `function()` from a fork. Any error but a `UserError` becomes a `JobFailure`."""

    def main(channel: Any) -> None:
        try:
            answer = cloudpickle.dumps((function(), None))
        except UserError as error:
            answer = pickle.dumps((None, error))
        except BaseException as error:
            lines = traceback.format_exception(error)
            last = "".join(lines).strip().splitlines()[-1]
            answer = pickle.dumps((None, JobFailure(last, "".join(lines))))
        channel.send_bytes(answer)

    deadline = time.monotonic() + timeout_s
    with contextlib.closing(Child(main)) as child:
        while (
            not connection.wait([child.channel], 0.1) and process_tree.exit_code(child.pid) is None
        ):
            if time.monotonic() > deadline:
                reason = f"Reading the data took over {timeout_s:g} s: raise the timeout."
                raise JobFailure(reason, status="timeout")
        try:
            data = child.channel.recv_bytes() if child.channel.poll() else b""
            value, error = pickle.loads(data)
        except (EOFError, OSError):
            raise JobFailure("The process that was reading the data died.") from None
    if error:
        raise error
    result: T = value
    return result
