"""Results go to stdout, and all else to stderr."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from ddp_bench.base.suppression import suppress
from ddp_bench.results.reports import escape


def show(result: str) -> None:
    """Prints to stdout, spelling out what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "backslashreplace").decode(encoding))


def say(message: str) -> None:
    """Prints one line to stderr. A lost terminal is no reason to lose a run."""
    with suppress(OSError):
        print(escape.line(message), file=sys.stderr, flush=True)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what the user's code prints, here or in a child process, out of the result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # what a C library has printed but not yet written
        os.dup2(saved, 1)
        os.close(saved)
