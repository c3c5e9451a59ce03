"""Our own traffic between ranks: a gloo group that the user's job knows nothing of."""

import contextlib
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from ddp_bench.errors import JobFailure, UserError

T = TypeVar("T")
U = TypeVar("U")

FOR_EVER_S = 7 * 86400.0  # where a watcher, and not the group, is what notices a hang


class ControlGroup:
    """It is not registered with `torch.distributed`, so the job's later groups keep their names,
    and ranks outside it need not take part in making it."""

    def __init__(
        self, store: dist.Store | None, rank: int, size: int, timeout_s: float = FOR_EVER_S
    ) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._group: Any = None
        self._latest: Any = None
        if store is not None and size > 1:
            self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout_s))

    @classmethod
    def join(cls, group: dist.ProcessGroup | None, timeout_s: float, name: str) -> "ControlGroup":
        """The ranks of the job that this process is in. All of them must call it."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, 1)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        prefix = f"ddp_bench/{name}/{hash(tuple(members))}"
        shared = dist.distributed_c10d._get_default_store()
        # Counted in the store, which may outlive this process when torchrun restarts the job.
        calls = shared.add(f"{prefix}/calls/{dist.get_rank()}", 1)
        store = dist.PrefixStore(f"{prefix}/{calls}", shared)
        if len(members) > 1:
            _call_roll(store, members, timeout_s, name)
        return cls(store, members.index(dist.get_rank()), len(members), timeout_s)

    def gather(self, value: T, timeout_s: float | None = None) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        data = b"" if value is None else cloudpickle.dumps(value)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)]), timeout_s)]
        if not any(sizes):
            return [value] * self.size
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = zip(self._all_gather(padded, timeout_s), sizes, strict=True)
        values: list[Any] = [
            pickle.loads(part.numpy().data) if size else None for part, size in parts
        ]
        return values

    def agree(
        self, check: Callable[[], T], tell: Callable[[T], U], timeout_s: float
    ) -> tuple[T, list[U]]:
        """What `check` gives here, and what `tell` makes of it on each rank. If they raise on one
        rank, this raises on all."""
        try:
            mine = check()
            told = tell(mine)
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                self.gather(UserError(f"On rank {self.rank}: {error}"), timeout_s)
            raise
        everyone = self.gather(told, timeout_s)
        if refusal := next((one for one in everyone if isinstance(one, UserError)), None):
            raise refusal
        return mine, everyone

    def close(self) -> None:
        self._group = None
        self._latest = None

    def _all_gather(self, mine: torch.Tensor, timeout_s: float | None) -> list[torch.Tensor]:
        everyone = [torch.empty_like(mine, device="cpu") for _ in range(self.size)]
        options = AllgatherOptions()
        options.timeout = timedelta(seconds=max(0.05, timeout_s or self.timeout_s))
        work = self._group.allgather([everyone], [mine.cpu()], options)
        work.wait()
        # Kept, or gloo's thread would enter Python to free the tensors just as we go on to fork.
        # Before Python 3.12, a child forked at that moment can deadlock.
        self._latest = work
        return everyone


def _call_roll(store: dist.Store, members: list[int], timeout_s: float, name: str) -> None:
    """gloo's own meeting would not say who is missing. The first rank to decide does so for all,
    so that a latecomer gets the same error at once."""
    store.set(f"here/{dist.get_rank()}", "")
    store.add("present", 1)
    deadline = time.monotonic() + timeout_s
    while store.add("present", 0) < len(members) and time.monotonic() < deadline:
        time.sleep(0.002)
    absent = ", ".join(f"rank {rank}" for rank in members if not store.check([f"here/{rank}"]))
    verdict: Any = store.compare_set("absent", "", absent or "nobody")
    if verdict != b"nobody":
        raise JobFailure(
            f"{verdict.decode()} did not call {name}() within {timeout_s:.3g} s of the others. "
            "Call it on every rank, or pass the group of ranks that do as group=.",
            status="timeout",
        )
