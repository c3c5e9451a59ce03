"""Sends the package's log to stderr, for `--verbose` and inside a job that a command launched."""

import logging
import os

_VERBOSE = "DDP_BENCH_VERBOSE"  # the processes that we start inherit it
_LOGGER = logging.getLogger("ddp_bench")


def log_verbosely() -> None:
    """Logs each trial, decision and ignored error, here and in the processes that we start."""
    os.environ[_VERBOSE] = "1"
    log_to_stderr()


def log_to_stderr() -> None:
    """Writes our log to stderr, and keeps it out of the handlers and files of the user's script."""
    is_verbose = _VERBOSE in os.environ
    handler = logging.StreamHandler()
    if is_verbose:
        handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(name)s: %(message)s"))
    _LOGGER.handlers = [handler]
    _LOGGER.propagate = False
    _LOGGER.setLevel(logging.DEBUG if is_verbose else logging.WARNING)
