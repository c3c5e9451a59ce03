"""The ranks of the user's own running job, lent to us for a few seconds.

Every task runs in a fork of the rank, so nothing that it does to the dataset, the samplers or the
random state is left behind. The rank itself only relays: its child's meetings with the other
ranks' children, and its calls of the real step. Rank 0 gives the orders.
"""

import contextlib
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ddp_bench.data.loaders import Loader
from ddp_bench.errors import JobFailure
from ddp_bench.executors import failures
from ddp_bench.executors.control_group import ControlGroup
from ddp_bench.executors.forked_rank import ForkedRank, RealStep
from ddp_bench.measure.rank import Rank
from ddp_bench.process import process_tree
from ddp_bench.process.heartbeat import Heartbeat, Phase, stacks_of
from ddp_bench.process.isolate import Child
from ddp_bench.schema.case import Case
from ddp_bench.telemetry.usage import MemoryWatch

T = TypeVar("T")

_LOOK_S = 0.05
_GRACE_S = 1.0  # past the deadline, for the ranks to agree that it has passed


class Broken(RuntimeError):
    """The ranks cannot go on together. It ends the tuning on all of them."""


@dataclass
class Lane:
    """A `Executor`."""

    call: Any

    def close(self) -> None:
        """`InJobExecutor` ends its children."""


class InJobExecutor:
    """It has two children. One reads the dataset itself; the other leaves that to workers, which
    so inherit no file that was opened lazily, and no warm cache that real ones would lack."""

    def __init__(
        self,
        peers: ControlGroup,
        loader: Loader,
        case: Case,
        step: RealStep | None,
        deadline: float,
    ) -> None:
        self._peers, self._step, self.deadline = peers, step, deadline
        self._patience_s = max(1.0, (deadline - time.monotonic()) / 2)
        self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
        self._heartbeat = Heartbeat()
        self._main = ForkedRank(
            loader, case, peers.rank, peers.size, self._scratch, self._heartbeat
        )
        self._children: dict[str, Child] = {}
        self.reading, self.delegating = (Lane(partial(self._call, n)) for n in ("read", "delegate"))

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work while the others serve it. All return its result, or raise."""
        outcome: Any = None
        if self._peers.rank == 0:
            try:
                outcome = work()
            except (ValueError, JobFailure) as error:
                outcome = failures.Raised.of(error)
        while (order := self._gather(("end", outcome))[0])[0] != "end":
            with contextlib.suppress(ValueError, JobFailure):  # rank 0 has the same error
                self._run(*order)
        if isinstance(order[1], failures.Raised):
            raise order[1].error
        result: T = order[1]
        return result

    def close(self) -> None:
        self._end_children()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _call(self, lane: str, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        if time.monotonic() > self.deadline:
            raise failures.OutOfTime()
        return self._run(*self._gather((lane, cloudpickle.dumps(task)))[0])

    def _run(self, lane: str, task: bytes) -> list[Any]:
        if lane not in self._children:
            self._children[lane] = Child(self._main)
        child, memory = self._children[lane], MemoryWatch()
        reply: Any = task
        while True:
            with contextlib.suppress(OSError):  # a dead child is noticed below
                child.channel.send_bytes(pickle.dumps(reply))
            kind, value = self._next(child, memory)
            if kind == "step":
                assert self._step is not None
                self._step.take(value)
                value = None
            said = self._gather((kind, value))
            kinds, reply = {kind for kind, _ in said}, [value for _, value in said]
            if kinds == {"done"}:
                return list(reply)
            if kinds == {"step"}:
                reply = self._take_step()
            elif kinds != {"meet"}:
                self._end_children()
                raise self._blame(said)

    def _next(self, child: Child, memory: MemoryWatch) -> tuple[str, Any]:
        ticks, moved_at = self._heartbeat.ticks, time.monotonic()
        while (now := time.monotonic()) < self.deadline:
            with contextlib.suppress(EOFError, OSError):
                if child.channel.poll(_LOOK_S):
                    message: tuple[str, Any] = pickle.loads(child.channel.recv_bytes())
                    return message
            if (code := process_tree.exit_code(child.pid)) is not None:
                return "failed", failures.death(f"rank {self._peers.rank}'s trial process", code)
            if alarm := memory.alarm():
                return "failed", JobFailure(alarm)
            if ticks != (ticks := self._heartbeat.ticks):
                moved_at = now
            if now - moved_at > self._patience_s:
                name = f"rank {self._peers.rank}"
                return "stuck", stacks_of(child.pid, name, self._scratch / "stacks", most_s=0.5)
        return "late", None

    def _take_step(self) -> float:
        assert self._step is not None
        try:
            return self._step.run()
        except Exception as error:
            reason = f"step raised {type(error).__name__} on rank {self._peers.rank}: {error}"
            with contextlib.suppress(Broken):
                self._gather(("broken", reason), _GRACE_S)
            raise Broken(reason) from error

    def _blame(self, said: list[tuple[str, Any]]) -> Exception:
        if errors := [value for kind, value in said if kind == "failed"]:
            error: Exception = errors[0]
            return error
        stacks = [value for kind, value in said if kind == "stuck"]
        if not stacks:
            return failures.OutOfTime()
        phases = [Phase.LOADING if kind in ("stuck", "late") else Phase.WAITING for kind, _ in said]
        hang = failures.hang(round(self._patience_s, 1), phases, "\n".join(stacks), "the budget")
        return Broken(f"{hang.reason}\n{hang.detail}") if Phase.WAITING in phases else hang

    def _gather(self, value: Any, timeout_s: float | None = None) -> list[Any]:
        timeout_s = timeout_s or max(0.0, self.deadline - time.monotonic()) + _GRACE_S
        try:
            said = self._peers.gather(value, timeout_s)
        except RuntimeError as error:
            raise Broken(
                "Another rank failed, hung or left while autotune was running: see its own error."
            ) from error
        if reasons := [reason for kind, reason in said if kind == "broken"]:
            raise Broken(reasons[0])
        return said

    def _end_children(self) -> None:
        while self._children:
            self._children.popitem()[1].close()
