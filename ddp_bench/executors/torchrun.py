"""Joining the `torchrun` job that we were started in. Rank 0 gives the orders, through the job's
own store, and ranks that a case does not need sleep on it."""

import gc
import hashlib
import itertools
import os
import pickle
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from ddp_bench.errors import UserError
from ddp_bench.executors.control_group import FOR_EVER_S
from ddp_bench.executors.failures import Raised
from ddp_bench.executors.launcher import Launcher
from ddp_bench.executors.process_group import join
from ddp_bench.executors.watchdog import Watchdog
from ddp_bench.measure.rank import Rank
from ddp_bench.process.heartbeat import STACKS_VARIABLE, Heartbeat, Phase, offer_stacks
from ddp_bench.process.process_tree import ForkTie
from ddp_bench.telemetry.gpus import busy_gpus
from ddp_bench.telemetry.machine import this_machine

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    group: int  # a new number asks for a new process group
    ranks: int
    cuda: bool
    timeout_s: float
    budget_s: float | None
    task: bytes


class RankServer:
    """This process's part in the job."""

    def __init__(self) -> None:
        if dist.is_initialized():
            raise UserError(
                "This makes process groups of its own: call it before init_process_group."
            )
        shared, self.rank, self.size = next(dist.rendezvous("env://"))
        shared.set_timeout(timedelta(seconds=FOR_EVER_S))
        # The store outlives a restart, and the agents' own counts of restarts need not agree.
        prefix = f"ddp_bench/{(shared.add('ddp_bench/joined', 1) - 1) // self.size}"
        self.store = dist.PrefixStore(prefix, shared)
        self._environment = dict(os.environ)
        self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
        os.environ[STACKS_VARIABLE] = str(self._scratch / "stacks")
        offer_stacks()
        if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it only for several ranks a node
            torch.set_num_threads(1)
        self._heartbeat, self._tie = Heartbeat(), ForkTie()
        self.watchdog = Watchdog(prefix, self.rank, self._heartbeat, self._scratch)
        self._group: tuple[int, Rank] | None = None
        first = os.environ["LOCAL_RANK"] == "0"
        node = (this_machine(), busy_gpus(int(os.environ["LOCAL_WORLD_SIZE"]))) if first else None
        self.put(f"node/{self.rank}", node)

    def put(self, key: str, value: object) -> None:
        self.store.set(key, cloudpickle.dumps(value))

    def get(self, key: str) -> Any:
        return pickle.loads(self.store.get(key))

    def serve(self) -> None:
        # A Python handler would not run while we sleep on the store, and only rank 0 has to save.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number in itertools.count():
            if (order := self.get(f"order/{number}")) is None:
                break
            self.obey(number, order)
        self.store.add("left", 1)
        signal.signal(signal.SIGTERM, handler)

    def obey(self, number: int, order: Request) -> None:
        if self._group and self._group[0] != order.group:
            self._leave()
        if self.rank >= order.ranks:
            return
        answer = None
        with self.watchdog.watching(number, order.ranks, order.timeout_s, order.budget_s) as watch:
            try:
                with watch.interruptible():
                    answer = pickle.loads(order.task)(self._join(order))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                watch.report(Raised.of(error, self.rank))
            self._heartbeat.tick(Phase.WAITING)
            if watch.has_failed():
                self._leave()
            self.put(f"answer/{number}/{self.rank}", answer)
            self.store.wait([f"answer/{number}/{rank}" for rank in range(order.ranks)])

    def close(self) -> None:
        self._leave()
        self.watchdog.close()
        self._tie.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        os.environ.pop(STACKS_VARIABLE)
        os.environ.update(self._environment)

    def _join(self, order: Request) -> Rank:
        self._heartbeat.tick()
        if self._group is None:
            os.environ["WORLD_SIZE"] = str(order.ranks)
            store = dist.PrefixStore(f"group/{order.group}", self.store)
            with self.watchdog.noting_links():
                place = self.rank, order.ranks, order.cuda
                self._group = order.group, join(store, *place, self._scratch, self._heartbeat)
        return self._group[1]

    def _leave(self) -> None:
        self._group = None
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()


class TorchrunLauncher(Launcher):
    """Rank 0's side. It is its own `Executor`."""

    def __init__(self, member: RankServer) -> None:
        super().__init__()
        self._member, self.size = member, member.size
        self._orders = self._group = self._ranks = 0
        nodes = {rank: node for rank in range(member.size) if (node := member.get(f"node/{rank}"))}
        self.nodes = tuple(machine for machine, _ in nodes.values()) if len(nodes) > 1 else ()
        self.busy_gpus = {rank: busy for rank, (_, busy) in nodes.items()}
        agent = psutil.Process().parent() or psutil.Process()
        self.restart_key = hashlib.sha256(
            f"{agent.pid} {agent.create_time()}".encode()
        ).hexdigest()[:12]

    def _launch(self, ranks: int, env: str) -> "_Group":
        self._ranks, self._group = ranks, self._group + 1
        return _Group(self.call)

    def call(self, task: Callable[[Rank], T], deadline: float | None = None) -> list[T]:
        member, number = self._member, self._orders
        budget_s = None if deadline is None else deadline - time.monotonic()
        payload = cloudpickle.dumps(task)
        order = Request(self._group, self._ranks, self.cuda, self.timeout_s, budget_s, payload)
        self._orders += 1
        member.put(f"order/{number}", order)
        member.obey(number, order)
        if failure := member.watchdog.failure(number):
            self._group += 1
            raise failure
        for rank in range(self._ranks):  # every rank has seen those of the order before
            member.store.delete_key(f"answer/{number - 1}/{rank}")
        return [member.get(f"answer/{number}/{rank}") for rank in range(self._ranks)]

    def close(self) -> None:
        """The store may live in our agent, so we stay until the others have read the last order."""
        self._member.put(f"order/{self._orders}", None)
        deadline = time.monotonic() + 2.0
        while self._member.store.add("left", 0) < self._member.size - 1:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)


@dataclass
class _Group:
    call: Any

    def close(self) -> None:
        """The next order ends it."""
