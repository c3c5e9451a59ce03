"""How the ranks that tune one loader agree on its settings, through the `mailbox`.

Rank 0's bulletin holds a `Plan` for each loader. The letters of the first few other ranks hold a
`RankReading` for each. No rank ever waits for another.
"""

import collections
import enum
import functools
import pickle
import time
from dataclasses import dataclass
from typing import Any

from ddp_bench.base.records.settings import Settings
from ddp_bench.job.in_rank.mailbox import Mailbox, mailbox
from ddp_bench.job.in_rank.messages import Suggestion
from ddp_bench.job.in_rank.periods import Period
from ddp_bench.job.tuner.limits import RankLimits

_MOST_LOADERS = 16  # a message covers only the latest so many loaders
# The time between two exchanges: while a tuner measures, once all have settled, and when there is
# a new message to send.
_MEASURING_PAUSE_S = 0.05
_SETTLED_PAUSE_S = 0.5
_NEWS_PAUSE_S = 0.01
_LEADERLESS_S = 5.0  # a rank that has had no plan for so long concludes that rank 0 will make none
# How many loaders of each description have been tuned. All ranks count alike, so keys match.
_USES: collections.Counter[str] = collections.Counter()


class TunerPhase(enum.Enum):
    """Whether the deciding rank is still trying settings, or has settled on one."""

    MEASURING = enum.auto()
    SETTLED = enum.auto()


@dataclass(frozen=True)
class Plan:
    """The settings that the deciding rank tells all ranks to use, and what it has found so far."""

    settings: Settings
    reason: str
    number: int = 0
    phase: TunerPhase = TunerPhase.MEASURING
    notes: tuple[str, ...] = ()
    recommended: Settings | None = None
    gain: float | None = None
    suggestions: tuple[Suggestion, ...] = ()


@dataclass(frozen=True)
class Failure:
    """Settings that a rank could not run, and those that it has gone back to."""

    failed: Settings
    fallback: Settings
    problem: str


@dataclass(frozen=True)
class RankReading:
    """What one rank has measured under one plan, for the deciding rank."""

    plan_number: int
    limits: RankLimits
    periods: list[Period]
    wait: float  # the share of the time in which it waited for data
    failure: Failure | None = None


class Team:
    """The ranks that use one loader, as one of them sees them.

    Rank 0 decides for all. A rank decides for itself where there is no process group, or where
    rank 0 does not use this loader, as in pipeline parallelism.
    """

    def __init__(self, description: str) -> None:
        _USES[description] += 1
        self._key = f"{description} #{_USES[description]}"
        self._board = _board()
        self._first_asked_at: float | None = None

    @property
    def decides(self) -> bool:
        """Whether this rank makes the plans for the loader."""
        if self._board.box.rank == 0:
            return True
        self._first_asked_at = self._first_asked_at or time.monotonic()
        waited_s = time.monotonic() - self._first_asked_at
        return self.plan() is None and waited_s > _LEADERLESS_S + 2 * self.delay_s

    @property
    def delay_s(self) -> float:
        """About how long a plan may take to reach every rank, beyond the time of a step."""
        box = self._board.box
        return box.least_pause_s if box.world_size > 1 else 0.0

    @property
    def expected_readings(self) -> int:
        """The number of other ranks that this one may hear from."""
        box = self._board.box
        return min(box.world_size, self._board.most_writers) - 1 if box.rank == 0 else 0

    def plan(self) -> Plan | None:
        """Rank 0's latest plan, on another rank."""
        return self._board.plans.get(self._key)

    def readings(self) -> list[RankReading]:
        """The other ranks' latest readings, on rank 0."""
        letters = list(self._board.letters.values())
        return [letter[self._key] for letter in letters if self._key in letter]

    def post_plan(self, plan: Plan) -> None:
        if self._board.box.rank == 0:
            self._board.post(self._key, plan)

    def post_reading(self, reading: RankReading | None) -> None:
        """Sends this rank's reading.

        None withdraws it, so that rank 0 need not keep fetching it.
        """
        self._board.post(self._key, reading)

    def set_phase(self, phase: TunerPhase) -> None:
        """Has the mailbox exchange more often for the next second, if the tuner is measuring."""
        if phase is TunerPhase.MEASURING:
            self._board.measured_at = time.monotonic()


class _Board:
    """The mailbox's topic for all the tuners of this process.

    The two threads share no lock. Each replaces a whole dict, and never changes one in place.
    """

    name = "tuner"
    most_writers = 64  # a reading says how many ranks share its node, so these stand for all

    def __init__(self, box: Mailbox) -> None:
        self.box = box
        # The mailbox's thread writes these.
        self.plans: dict[str, Plan] = {}
        self.letters: dict[int, dict[str, RankReading]] = {}
        self._pickled: tuple[dict[str, Any], bytes] = {}, pickle.dumps({})  # the last sent
        # The training thread writes these.
        self._outgoing: dict[str, Any] = self._pickled[0]  # plans on rank 0, or else readings
        self.measured_at = 0.0  # when a tuner last said that it is measuring

    def post(self, key: str, message: Plan | RankReading | None) -> None:
        """Replaces the message about one loader, or withdraws it if `message` is None."""
        messages = [(other, each) for other, each in self._outgoing.items() if other != key]
        if message:
            messages.append((key, message))
        self._outgoing = dict(messages[-_MOST_LOADERS:])
        self.box.wake()

    def pause_s(self) -> float:
        if self._outgoing is not self._pickled[0] and self.box.rank < self.most_writers:
            return _NEWS_PAUSE_S
        is_measuring = time.monotonic() < self.measured_at + 1.0
        return _MEASURING_PAUSE_S if is_measuring else _SETTLED_PAUSE_S

    def bulletin(self) -> bytes:
        if (outgoing := self._outgoing) is not self._pickled[0]:
            self._pickled = outgoing, pickle.dumps(outgoing)
        return self._pickled[1]

    def letter(self, is_last: bool) -> bytes:
        return self.bulletin()

    def read_bulletin(self, bulletin: bytes) -> None:
        self.plans = pickle.loads(bulletin)

    def read_letters(self, letters: dict[int, bytes]) -> None:
        self.letters = self.letters | {rank: pickle.loads(data) for rank, data in letters.items()}

    def awaits_letters(self) -> bool:
        return False

    def flush(self) -> None:
        pass


@functools.cache
def _board() -> _Board:
    board = _Board(mailbox())
    board.box.subscribe(board)
    return board
