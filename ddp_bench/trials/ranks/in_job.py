"""Runs tasks on the ranks of the user's own running job. Rank 0 leads, and the others serve it.

This is how `autotune` measures. A task is a function of a `Rank`. It runs in the rank itself, or in
a fork that leaves nothing behind. Each rank owns its forks, and only its calling thread speaks.

The ranks go in lockstep: every exchange is one `gather`, to which each rank gives a pair of a kind
and a value. So all ranks are always in the same one of two states.

    Between tasks   Only rank 0's pair counts. ("rank" | "fork" | "reader", task) starts that task
                    in that place on all ranks. ("end", outcome) makes `lead` return or raise.
    In a task       ("gather", value) is the task's own exchange between ranks, and it goes on.
                    ("done", answer) from all ranks ends the task with their answers.
                    ("failed", error) from any rank ends the task with that error on all of them.

A fork cannot reach the other ranks. It sends its pair to its parent, which gathers on its behalf.

If a fork dies or hangs, its parent says "failed", every rank ends its forks, and the tuning goes on
with the next trial. If the user's step raises, that rank says "aborted". If a rank itself dies or
stays silent, the others' `gather` fails. In both of those cases all raise `TuningAborted`.
"""

import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import cloudpickle

from ddp_bench.base.errors import JobFailure
from ddp_bench.base.process import process_tree
from ddp_bench.base.process.heartbeat import Heartbeat, stacks_of
from ddp_bench.base.process.isolate import Child
from ddp_bench.base.records.case import Case
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks import failures
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.ranks.forked_rank import ForkedRank
from ddp_bench.trials.ranks.hang_detector import Alarm, HangDetector
from ddp_bench.trials.ranks.own_rank import OwnRank
from ddp_bench.trials.steps.borrowed import StepError

T = TypeVar("T")
Place = Literal["rank", "fork", "reader"]

_POLL_S = 0.05


class TuningAborted(RuntimeError):
    """The ranks cannot go on together. It ends the tuning on all of them."""


@dataclass(frozen=True)
class _InJobExecutor:
    """An `Executor` that runs its tasks in one of the three places that `InJob` offers."""

    job: "InJob"
    place: Place

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        return self.job.call(self.place, task)

    def close(self) -> None:
        """`InJob` ends its own children."""


class InJob:
    """One rank's part in a tuning that runs inside the user's job.

    It offers three executors. `in_rank` runs a task in the user's process. `forked` runs it in a
    fork. `reader` is a second fork for reading without workers, so that workers inherit no file
    that was opened lazily, and no warm cache that real ones would lack.
    """

    def __init__(
        self,
        group: ControlGroup,
        loader: Loader,
        case: Case,
        step: Callable[[Any], Any] | None,
        deadline: float,
    ) -> None:
        self._group = group
        self.deadline = deadline
        self._patience_s = max(1.0, (deadline - time.monotonic()) / 2)
        self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
        self._heartbeat = Heartbeat()
        shared = loader, case, group.rank, group.size, self._scratch, self._heartbeat
        self._fork_main = ForkedRank(*shared)
        self._own = OwnRank(*shared, step, lambda value: self._exchange("gather", value))
        self._children: dict[Place, Child] = {}
        self.in_rank = _InJobExecutor(self, "rank")
        self.forked = _InJobExecutor(self, "fork")
        self.reader = _InJobExecutor(self, "reader")

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work while the others run its tasks. All return its result, or raise."""
        outcome: Any = None
        if self._group.rank == 0:
            try:
                outcome = work()
            except (ValueError, JobFailure) as error:
                outcome = failures.Raised.of(error)
        while True:
            kind, value = self._gather(("end", outcome))[0]
            if kind == "end":
                break
            with suppress(ValueError, JobFailure):  # rank 0 has the same error
                self._run(kind, value)
        if isinstance(value, failures.Raised):
            raise value.error
        result: T = value
        return result

    def call(self, place: Place, task: Callable[[Rank], T]) -> list[T]:
        """On rank 0: has every rank run the task in that place, and returns their answers."""
        if time.monotonic() > self.deadline:
            raise failures.OutOfTime()
        return self._run(*self._gather((place, cloudpickle.dumps(task)))[0])

    def close(self) -> None:
        self._end_children()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _run(self, place: Place, task: bytes) -> list[Any]:
        """Runs this rank's share of a task.

        For a fork, it gathers each pair on that one's behalf.
        """
        detector = HangDetector([self._heartbeat], self._patience_s, self.deadline, setup_s=0.0)
        if place == "rank":
            return self._run_in_rank(task, detector)
        if place not in self._children:
            self._children[place] = Child(self._fork_main)
        child = self._children[place]
        reply = task
        while True:
            with suppress(OSError):  # a dead child is noticed below
                child.channel.send_bytes(pickle.dumps(reply))
            kind, value = self._next_message(child, detector)
            reply = self._exchange(kind, value)  # type: ignore[assignment]
            if kind == "done":
                return list(reply)

    def _run_in_rank(self, task: bytes, detector: HangDetector) -> list[Any]:
        """Runs a task in the user's own process. If the user's step raises, the tuning is over."""

        def guard() -> None:
            if alarm := detector.poll():
                raise self._failure(alarm)

        try:
            answer = self._own.run(pickle.loads(task), guard)
        except StepError as error:
            reason = f"step raised on rank {self._group.rank}: {error}"
            with suppress(TuningAborted):
                self._gather(("aborted", reason), timeout_s=1.0)
            raise TuningAborted(reason) from error.__cause__
        except (_Shared, TuningAborted) as error:
            raise getattr(error, "failure", error) from None
        except Exception as error:
            return self._exchange("failed", failures.Raised.of(error, self._group.rank).error)
        return self._exchange("done", answer)

    def _next_message(self, child: Child, detector: HangDetector) -> tuple[str, Any]:
        """The fork's next pair, or a "failed" one if it has died or hangs."""
        while True:
            with suppress(EOFError, OSError):
                if child.channel.poll(_POLL_S):
                    message: tuple[str, Any] = pickle.loads(child.channel.recv_bytes())
                    return message
            if (code := process_tree.exit_code(child.pid)) is not None:
                return "failed", failures.death(f"rank {self._group.rank}'s trial process", code)
            if alarm := detector.poll():
                return "failed", self._failure(alarm, child)

    def _failure(self, alarm: Alarm, child: Child | None = None) -> JobFailure:
        if alarm.kind != "hang":
            return failures.OutOfTime() if alarm.kind == "deadline" else JobFailure(alarm.message)
        name = f"rank {self._group.rank}"
        stacks = stacks_of(child.pid, name, self._scratch / "stacks", 0.5) if child else None
        reason = f"No progress for {alarm.limit_s:.3g} s: {name} is stuck loading data."
        return JobFailure(f"{reason} If it is only slow, raise the budget.", stacks, "timeout")

    def _exchange(self, kind: str, value: Any) -> list[Any]:
        """Every rank's value. If any rank has failed, raises its error on all of them."""
        messages = self._gather((kind, value))
        if errors := [value for kind, value in messages if kind == "failed"]:
            self._end_children()
            # A real failure says more than another rank's running out of time.
            error = min(errors, key=lambda error: isinstance(error, failures.OutOfTime))
            raise _Shared(error) if self._own.is_running else error
        return [value for _, value in messages]

    def _gather(self, message: Any, timeout_s: float | None = None) -> list[Any]:
        """Every rank's pair. It waits past the deadline, since a late rank must not end the job."""
        try:
            messages = self._group.gather(message, timeout_s)
        except RuntimeError as error:
            raise TuningAborted(
                "Another rank failed, hung or left while autotune was running: see its own error."
            ) from error
        if reasons := [reason for kind, reason in messages if kind == "aborted"]:
            raise TuningAborted(reasons[0])
        return messages

    def _end_children(self) -> None:
        while self._children:
            self._children.popitem()[1].close()


class _Shared(BaseException):
    """Unwinds a task in this rank after another rank's failure, which all already know of."""

    def __init__(self, failure: Exception) -> None:
        self.failure = failure
