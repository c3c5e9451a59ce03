"""How the ranks that share a loader talk: by notes in the process group's store.

A note is only ever written, or read if it is there, so no rank waits for another.
"""

import collections
import os
import pickle
import re
import socket
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.distributed as dist

from ddp_bench.base import _compat
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.job.in_rank.messages import Suggestion
from ddp_bench.job.in_rank.periods import Period
from ddp_bench.job.tuner.limits import RankLimits

_USES: collections.Counter[str] = collections.Counter()
_MOST_READ = 64  # ranks. Each note says how many ranks share its node.
# Of torchrun, Open MPI, MPICH and Slurm, whose value may be such as "8(x2),4".
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


@dataclass(frozen=True)
class Plan:
    """The setting that the deciding rank tells all ranks to use."""

    settings: Settings
    reason: str
    number: int = 0
    measuring: bool = True  # it wants their notes
    notes: tuple[str, ...] = ()
    recommended: Settings | None = None
    gain: float | None = None
    by_hand: tuple[Suggestion, ...] = ()


@dataclass(frozen=True)
class RankNote:
    """One rank's measurements, for the deciding rank."""

    plan: int  # the number of the plan that it measured
    limits: RankLimits
    periods: list[Period]
    wait: float


@dataclass(frozen=True)
class Failure:
    failed: Settings
    fallback: Settings
    problem: str


class RankReports:
    """The first rank to use a loader decides for all that use it. Without a process group, or
    once its store has gone, a rank decides for itself."""

    def __init__(self, name: str) -> None:
        _USES[name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"ddp_bench/adaptive/{attempt}/{name}/{_USES[name]}/"
        self._joined = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._failures_seen = 0

    @cached_property
    def _member(self) -> int:
        """It joins at its first use, so a short-lived loader leaves nothing in the store."""
        self._call("add", f"node/{socket.gethostname()}", 1)
        return self._call("add", "members", 1) or 1

    def ranks_on_node(self) -> int:
        """Those that have joined so far, or as many as the launcher says."""
        joined = self._member and self._call("add", f"node/{socket.gethostname()}", 0)
        told = (re.match(r"\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
        return max(joined or 1, next((int(found[0]) for found in told if found and found[0]), 1))

    @property
    def decides(self) -> bool:
        return self._member == 1 or not self._joined

    def post_plan(self, plan: Plan) -> None:
        self._write("plan", plan)

    def plan(self) -> Plan | None:
        plan: Plan | None = self._read("plan")
        return plan

    def post_note(self, note: RankNote) -> None:
        self._write(f"note/{self._member}", note)

    def notes(self) -> list[RankNote | None]:
        """The latest of each other rank; None for one that has written none."""
        members = min(self._call("add", "members", 0) or 1, _MOST_READ)
        return [self._read(f"note/{member}") for member in range(2, members + 1)]

    def post_failure(self, failure: Failure) -> None:
        self._write("failure", (self._call("add", "failures", 1), failure))

    def new_failure(self) -> Failure | None:
        count, failure = self._read("failure") or (0, None)
        seen, self._failures_seen = self._failures_seen, count
        return failure if count != seen else None

    def _write(self, key: str, value: object) -> None:
        if self._joined:
            self._call("set", key, pickle.dumps(value))

    def _read(self, key: str) -> Any:
        data = self._call("check", [key]) and self._call("get", key)
        return pickle.loads(data) if data else None

    def _call(self, method: str, key: str | list[str], *arguments: object) -> Any:
        self._joined = self._joined and dist.is_initialized()
        if not self._joined:
            return None
        keys = self._prefix + key if isinstance(key, str) else [self._prefix + key[0]]
        with suppress_in_script(RuntimeError):
            return getattr(_compat.default_store(), method)(keys, *arguments)
        self._joined = False
        return None
