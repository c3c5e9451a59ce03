"""Rank 0's side of a torchrun or srun job that we have joined: it sends the ranks their tasks."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cloudpickle
import psutil

from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks.rank_server import GroupSpec, RankServer, Request

T = TypeVar("T")

_LEAVE_S = 2.0  # the time that rank 0 waits for the others to leave


class TorchrunJob:
    """Numbers the requests and the process groups, and runs rank 0's own share of each task."""

    def __init__(self, server: RankServer) -> None:
        self._server = server
        self.size = server.size
        self._requests = 0
        self._groups = 0
        nodes = server.nodes
        self.nodes = tuple(node.machine for node in nodes.values()) if len(nodes) > 1 else ()
        self.busy_gpus = {rank: node.busy_gpus for rank, node in nodes.items()}
        # torchrun's agent stays the same process when it restarts the job.
        agent = psutil.Process().parent() or psutil.Process()
        identity = f"{agent.pid} {agent.create_time()}"
        self.restart_key = hashlib.sha256(identity.encode()).hexdigest()[:12]

    def executor(self, ranks: int, cuda: bool, timeout_s: float) -> "TorchrunExecutor":
        return TorchrunExecutor(self, GroupSpec(self.new_group_id(), ranks, cuda), timeout_s)

    def new_group_id(self) -> int:
        self._groups += 1
        return self._groups

    def send(self, request: Request) -> list[Any]:
        """Has the request's ranks run it, this one included, and returns their answers."""
        server = self._server
        number = self._requests
        ranks = range(request.group.ranks)
        self._requests += 1
        server.put(f"request/{number}", request)
        server.run(number, request)
        if failure := server.watchdog.failure(number):
            raise failure
        for rank in ranks:  # every rank has seen the previous request's
            server.store.delete_key(f"answer/{number - 1}/{rank}")
        return [server.get(f"answer/{number}/{rank}") for rank in ranks]

    def close(self) -> None:
        """Tells the other ranks to leave, and waits for that, since the store may end with us."""
        self._server.put(f"request/{self._requests}", None)
        deadline = time.monotonic() + _LEAVE_S
        while self._server.store.add("left", 0) < self.size - 1 and time.monotonic() < deadline:
            time.sleep(0.01)


@dataclass
class TorchrunExecutor:
    """An `Executor` on the first ranks of the job. After a failure it makes a new process group."""

    job: TorchrunJob
    group: GroupSpec
    timeout_s: float

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        budget_s = None if deadline is None else deadline - time.monotonic()
        request = Request(self.group, self.timeout_s, budget_s, cloudpickle.dumps(task))
        try:
            return self.job.send(request)
        except Exception:
            self.group = replace(self.group, id=self.job.new_group_id())
            raise

    def close(self) -> None:
        """The ranks leave this group when the next request names another."""
