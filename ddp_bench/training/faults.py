"""Keeps a fault in our code from reaching the user's training."""

import contextlib
import itertools
import logging
import sys
import traceback

_LOG = logging.getLogger(__name__)


def report_fault(error: Exception, what: str) -> None:
    """Writes one line to stderr. An error that one of the job's signal handlers raised inside our
    code, such as torch's for a dead worker, is the job's own, and is raised again."""
    if _from_signal_handler(error):
        raise error
    _LOG.debug("The fault was:", exc_info=error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    with contextlib.suppress(Exception):
        sys.stderr.write(f"ddp-bench: stopped watching {what} ({cause}). Training goes on.\n")


def _from_signal_handler(error: Exception) -> bool:
    """A handler is recognized by its argument: the frame that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        argument is caller
        for caller, frame in itertools.pairwise(frames)
        for value in frame.f_locals.values()
        for argument in (value if type(value) is tuple else (value,))
    )
