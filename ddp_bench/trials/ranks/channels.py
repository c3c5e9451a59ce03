"""Calling ranks on this machine, each over a socket of its own. Both ends are here."""

from __future__ import annotations

import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.process.heartbeat import Heartbeat, Phase, stacks_of
from ddp_bench.trials.ranks import failures
from ddp_bench.trials.ranks.hang_detector import HangDetector

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

T = TypeVar("T")

POLL_S = 0.1
LAUNCH_S = 120.0  # torch can take that long to import from a cold network mount


@dataclass
class RankChannel:
    """The parent's handle on one rank: its process, its socket and its heartbeat."""

    pid: int
    connection: Connection[Any, Any]
    heartbeat: Heartbeat


class ChannelExecutor(ABC):
    """An `Executor` whose ranks are launched on first use, and again after a failure."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ranks: list[RankChannel] = []
        self._scratch: Path | None = None

    @abstractmethod
    def start(self) -> None:
        """Launches the ranks, unless they are running."""

    @abstractmethod
    def close(self) -> None:
        """Ends every process that `start` launched."""

    @abstractmethod
    def _exit_code(self, pid: int) -> int | None:
        """A rank's exit status, or minus a signal's number; None while it runs."""

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        """Sends the task to every rank, and returns their answers.

        Any failure ends all the ranks.
        """
        payload = cloudpickle.dumps(task)
        try:
            self.start()
            for number, rank in enumerate(self._ranks):
                try:
                    rank.connection.send_bytes(payload)
                except OSError:
                    raise self._disconnection(number) from None
            return self._answers(deadline)
        except BaseException:
            self.close()
            raise

    def _answers(self, deadline: float | None) -> list[Any]:
        """Waits for every rank's answer, and raises if one dies, hangs or runs out of time."""
        answers: dict[int, Any] = {}
        pending = {rank.connection: number for number, rank in enumerate(self._ranks)}
        heartbeats = [rank.heartbeat for rank in self._ranks]
        detector = HangDetector(heartbeats, self._timeout_s, deadline, launch_s=LAUNCH_S)
        while pending:
            ready = wait(list(pending), POLL_S)
            for connection in [connection for connection in pending if connection in ready]:
                number = pending.pop(connection)
                answers[number] = self._receive(connection, number)
            if ready:
                continue
            if died := self._death():
                raise died
            if alarm := detector.poll():
                raise failures.from_alarm(alarm, self._inspect_ranks)
        return [answers[number] for number in range(len(self._ranks))]

    def _receive(self, connection: Connection[Any, Any], number: int) -> Any:
        """Reads one rank's answer, and raises it if it is an error."""
        try:
            answer = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            raise self._disconnection(number) from None
        if not isinstance(answer, failures.Raised):
            return answer
        # If the error is only the effect of another rank's death, that death is the better one.
        error: UserError | JobFailure | None = self._death(1.0) if answer.second_hand else None
        raise error or answer.error

    def _disconnection(self, number: int) -> JobFailure:
        return self._death(2.0) or JobFailure(f"rank {number} closed its connection")

    def _death(self, patience_s: float = 0.0) -> JobFailure | None:
        """The failure of a rank that has ended, or ends within `patience_s`."""
        deadline = time.monotonic() + patience_s
        while True:
            for number, rank in enumerate(self._ranks):
                if (code := self._exit_code(rank.pid)) is not None:
                    crash = Path(str(self._scratch), f"crash-{number}")
                    detail = crash.read_text(errors="replace") if crash.exists() else None
                    return failures.death(f"rank {number}", code, detail or None)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.01)

    def _inspect_ranks(self) -> list[tuple[Phase, str]]:
        """Each rank's phase and stacks, for the report of a hang."""
        file = Path(str(self._scratch), "stacks")
        return [
            (rank.heartbeat.phase, stacks_of(rank.pid, f"rank {number}", file))
            for number, rank in enumerate(self._ranks)
        ]


def serve(parent: Connection[Any, Any], number: int, join: Callable[[], Rank]) -> None:
    """A rank's side: runs one task after another, until one raises or the parent has gone."""
    try:
        rank = join()
        while True:
            task = parent.recv_bytes()
            rank.heartbeat.tick()
            answer = cloudpickle.dumps(pickle.loads(task)(rank))
            rank.heartbeat.tick(Phase.WAITING)
            sys.stdout.flush()
            parent.send_bytes(answer)
    except BaseException as error:
        # Stay alive, or the other ranks would report broken connections before this error.
        sys.stdout.flush()
        parent.send(failures.Raised.of(error, number))
        parent.poll(None)
