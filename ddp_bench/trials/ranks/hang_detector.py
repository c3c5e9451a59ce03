"""Deciding when a running task has to be stopped."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ddp_bench.base.process.heartbeat import Phase
from ddp_bench.base.telemetry.usage import MemoryWatch

SETUP_S = 30.0  # the time allowed for imports and a model's first DDP wrap, which cannot tick


class HeartbeatReader(Protocol):
    """What the detector reads of a `Heartbeat`."""

    @property
    def ticks(self) -> int: ...

    @property
    def phase(self) -> Phase: ...


@dataclass(frozen=True)
class Alarm:
    """The reason for which a running task must be stopped."""

    kind: Literal["memory", "deadline", "hang"]
    message: str
    limit_s: float = 0.0  # of a hang: how long no heartbeat has ticked


class HangDetector:
    """Watches one task for low memory, its deadline and a hang. Poll it a few times a second.

    A hang is `timeout_s` in which no heartbeat ticks. A rank that is setting up is allowed
    `setup_s`, and one that has never ticked `launch_s`, where those are longer.
    """

    def __init__(
        self,
        heartbeats: Sequence[HeartbeatReader],
        timeout_s: float,
        deadline: float | None = None,  # by `time.monotonic()`
        *,
        setup_s: float = SETUP_S,
        launch_s: float = 0.0,
    ) -> None:
        self._heartbeats = heartbeats
        self._deadline = deadline
        self._timeout_s = timeout_s
        self._setup_s = setup_s
        self._launch_s = launch_s
        self._memory = MemoryWatch()
        self._ticks: list[int] = []
        self._ticked_at = time.monotonic()

    def poll(self) -> Alarm | None:
        """The reason to stop the task now, or None."""
        now = time.monotonic()
        if message := self._memory.alarm():
            return Alarm("memory", message)
        if self._deadline is not None and now > self._deadline:
            return Alarm("deadline", "The budget ran out.")
        ticks = [heartbeat.ticks for heartbeat in self._heartbeats]
        if ticks != self._ticks:
            self._ticks = ticks
            self._ticked_at = now
        if now - self._ticked_at > (limit_s := self._limit_s()):
            return Alarm("hang", f"No progress for {limit_s:g} s.", limit_s)
        return None

    def _limit_s(self) -> float:
        """How long the ranks may go without a tick, in the phase that they are in."""
        setting_up = min(heartbeat.phase for heartbeat in self._heartbeats) is Phase.SETTING_UP
        return max(
            self._timeout_s,
            self._setup_s if setting_up else 0.0,
            0.0 if all(self._ticks) else self._launch_s,
        )
