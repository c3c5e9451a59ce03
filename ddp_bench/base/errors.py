"""The errors that we raise on purpose."""

from typing import Literal


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


class JobFailure(RuntimeError):
    """A rank or one of its workers raised, died or hung.

    `reason` is one line; `detail` holds the traceback, or every process's stack after a hang.
    """

    def __init__(
        self,
        reason: str,
        detail: str | None = None,
        status: Literal["failed", "timeout", "skipped", "unsafe"] = "failed",
    ) -> None:
        super().__init__(reason, detail, status)
        self.reason = reason
        self.detail = detail
        self.status = status

    def __str__(self) -> str:
        return self.reason
