"""Ignores an expected error, and leaves a trace of it for `--verbose`.

The package uses these two in place of `contextlib.suppress`, which ruff forbids.
"""

import logging
from types import TracebackType

from ddp_bench.base.signals import raised_by_handler

_log = logging.getLogger(__name__)


class suppress:
    """A context manager that ignores errors of the given kinds, and logs each at level DEBUG."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None or traceback is None or not self._ignores(error):
            return False
        module = traceback.tb_frame.f_globals.get("__name__")
        # The error is formatted only if the line is shown, since its `repr` may be the user's code.
        _log.debug("ignored at %s:%d: %r", module, traceback.tb_lineno, error)
        return True

    def _ignores(self, error: BaseException) -> bool:
        return isinstance(error, self._kinds)


class suppress_in_script(suppress):
    """`suppress` for code that runs in the user's own process.

    Python runs a signal handler in the middle of whatever code is running, so an error that we
    catch may be one that the script's handler raised. That one is let through.
    """

    def _ignores(self, error: BaseException) -> bool:
        return super()._ignores(error) and not raised_by_handler(error)
