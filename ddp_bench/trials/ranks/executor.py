"""The interface for running a task on all ranks, whether we started them or joined them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

T = TypeVar("T")


class Executor(Protocol):
    """Runs a function on every rank, and returns each rank's result."""

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        """Runs `task` on every rank at once, and returns the answers in rank order.

        The task travels by cloudpickle, so it may be a lambda, and the caller needs no torch.
        Raises the `UserError` of a rank that met bad input, and `JobFailure` when a rank raises,
        dies or hangs, or `time.monotonic()` passes the deadline. The job can be called again
        after either.
        """

    def close(self) -> None:
        """Ends every process that the job started."""
