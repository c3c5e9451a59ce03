"""Our own messages between ranks, outside the job's process groups."""

import logging
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from ddp_bench.base import _compat
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks.failures import RankLost
from ddp_bench.trials.ranks.transports import SocketTransport, StoreTransport

T = TypeVar("T")
U = TypeVar("U")

FOR_EVER_S = 7 * 86400.0  # the timeout where a `HangDetector` notices a hang instead
MOST_LATE_S = 600.0  # the longest that a late rank is waited for
_WARN_S = 30.0  # after so long, the first rank logs whom it is waiting for

_log = logging.getLogger("ddp_bench")


class ControlGroup:
    """Gathers Python objects among ranks, and needs only the job's store.

    It is no process group: gloo may be unable to connect nodes that NCCL can, and NCCL would start
    CUDA. So the job's later groups keep their names, and other ranks need not take part.
    """

    def __init__(
        self, store: dist.Store | None, rank: int, size: int, timeout_s: float = FOR_EVER_S
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout_s = timeout_s
        self._transport: StoreTransport | SocketTransport | None = None
        if store is not None and size > 1:
            shared = StoreTransport(store, rank, size)
            # Ranks on one host go on over sockets, and need the store only to find each other.
            local = SocketTransport.connect(lambda data: shared.gather(data, timeout_s), rank)
            if local:
                shared.close(wait=True)
            self._transport = local or shared
        self._failed = False

    @classmethod
    def join(cls, group: dist.ProcessGroup | None, timeout_s: float, name: str) -> "ControlGroup":
        """The ranks of the job that this process is in. All must call it, from the function `name`.

        A late rank is waited for at least `timeout_s`, and up to ten minutes, but for only half of
        the job's own timeout: one that never calls may be waiting for us in a collective. Then
        `JobFailure` names it, on every rank.
        """
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, 1)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if len(members) == 1:
            return cls(None, 0, 1)
        prefix = f"ddp_bench/{name}/{hash(tuple(members))}"
        shared = _compat.default_store()
        patience_s = max(timeout_s, min(MOST_LATE_S, shared.timeout.total_seconds() / 2))
        # Counted in the store, which may outlive this process when torchrun restarts the job.
        calls = shared.add(f"{prefix}/calls/{dist.get_rank()}", 1)
        store = dist.PrefixStore(f"{prefix}/{calls}", shared)
        _wait_for_all(store, members, min(timeout_s, _WARN_S), patience_s, name)
        return cls(store, members.index(dist.get_rank()), len(members), patience_s)

    def gather(self, value: T, timeout_s: float | None = None) -> list[T]:
        """Every rank's value, on every rank. After a `RankLost`, each later call raises one too."""
        if self.size == 1:
            return [value]
        if self._failed or self._transport is None:
            raise RankLost("the ranks have lost contact")
        data = cloudpickle.dumps(value)
        self._failed = True  # unless it returns: a round that was cut short cannot be finished
        values = self._transport.gather(data, max(0.05, timeout_s or self.timeout_s))
        self._failed = False
        return [pickle.loads(each) for each in values]

    def agree(
        self, check: Callable[[], T], tell: Callable[[T], U], timeout_s: float = 0.0
    ) -> tuple[T, list[U]]:
        """Returns this rank's `check()`, and every rank's `tell(check())`. If either raises on one
        rank, this raises on all. It waits for a slow rank at least as long as `join` would."""
        timeout_s = max(timeout_s, self.timeout_s)
        try:
            checked = check()
            told = tell(checked)
        except Exception as error:
            with suppress(RuntimeError):
                self.gather(UserError(f"On rank {self.rank}: {error}"), timeout_s)
            raise
        everyone = self.gather(told, timeout_s)
        if refusal := next((each for each in everyone if isinstance(each, UserError)), None):
            raise refusal
        return checked, everyone

    def interrupt(self, store: dist.Store) -> None:
        """Makes a waiting `gather` raise. For another thread, whose own connection is `store`."""
        if transport := self._transport:
            transport.interrupt(store)

    def close(self) -> None:
        transport = self._transport
        self._transport = None
        if transport:
            with suppress(RuntimeError):  # the store has gone with rank 0
                transport.close(wait=not self._failed)


def _wait_for_all(
    store: dist.Store, members: list[int], warn_s: float, patience_s: float, name: str
) -> None:
    """Waits until every member has called, and otherwise raises a JobFailure that names the rest.

    The first rank to decide who is absent does so for all, so that a rank that comes after the
    others have given up gets the same error at once.
    """

    def absent_after(seconds: float) -> str:
        """Waits up to `seconds` from the start, and lists the ranks that have not come."""
        while store.add("present", 0) < len(members):
            if (waited_s := time.monotonic() - began) > seconds or store.check(["absent"]):
                absent = (rank for rank in members if not store.check([f"here/{rank}"]))
                return ", ".join(f"rank {rank}" for rank in absent)
            time.sleep(min(0.1, 0.002 + waited_s / 50))
        return ""

    began = time.monotonic()
    store.set(f"here/{dist.get_rank()}", "")
    first = store.add("present", 1) == 1
    if first and warn_s < patience_s and (late := absent_after(warn_s)):
        _log.warning(f"ddp_bench is waiting for {late} to call {name}(), up to {patience_s:.0f} s.")
    verdict: Any = store.compare_set("absent", "", absent_after(patience_s) or "nobody")
    if verdict != b"nobody":
        raise JobFailure(
            f"{verdict.decode()} did not call {name}() within {patience_s:.3g} s of the others. "
            "Call it on every rank, or pass the group of ranks that do as group=.",
            status="timeout",
        )
