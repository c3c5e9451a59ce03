"""Keeps a fault in our code from reaching the user's training."""

import logging
import sys

from ddp_bench.base.signals import raised_by_handler
from ddp_bench.base.suppression import suppress_in_script

_LOG = logging.getLogger(__name__)


def report_fault(error: Exception, what: str) -> None:
    """Writes one line to stderr. An error that one of the job's signal handlers raised inside our
    code, such as torch's for a dead worker, is the job's own, and is raised again."""
    if raised_by_handler(error):
        raise error
    _LOG.debug("The fault was:", exc_info=error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    with suppress_in_script(Exception):
        sys.stderr.write(f"ddp-bench: stopped watching {what} ({cause}). Training goes on.\n")
