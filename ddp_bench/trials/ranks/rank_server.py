"""One rank of a torchrun or srun job that we have joined. It runs the tasks that rank 0 puts in
the job's own store, and sleeps on the store while a case does not need it."""

import gc
import itertools
import os
import pickle
import shutil
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.heartbeat import STACKS_VARIABLE, Heartbeat, Phase, enable_stack_dumps
from ddp_bench.base.process.launchers import ranks_on_node
from ddp_bench.base.process.process_tree import KillForksOnExit
from ddp_bench.base.records.machine import Machine
from ddp_bench.base.telemetry.gpus import busy_gpus
from ddp_bench.base.telemetry.machine import this_machine
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks import network
from ddp_bench.trials.ranks.control_group import FOR_EVER_S, ControlGroup
from ddp_bench.trials.ranks.failures import Raised
from ddp_bench.trials.ranks.process_group import join
from ddp_bench.trials.ranks.watchdog import Watchdog


@dataclass(frozen=True)
class GroupSpec:
    """A process group of the job's first ranks."""

    id: int
    ranks: int
    cuda: bool


@dataclass(frozen=True)
class Request:
    """A task that rank 0 has put in the store, with the ranks that should run it."""

    group: GroupSpec
    timeout_s: float
    budget_s: float | None
    task: bytes


@dataclass(frozen=True)
class NodeInfo:
    """What a node tells rank 0 about itself when the job starts."""

    machine: Machine
    busy_gpus: list[str]
    address: str | None  # from which it reaches the store; None for loopback


class RankServer:
    """Takes requests from the job's store, runs them on this rank, and stores the answers."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """Joins the job's store.

        `variables` are those of torchrun's that the launcher did not set.
        """
        if dist.is_initialized():
            raise UserError(
                "This makes process groups of its own: call it before init_process_group."
            )
        self._environment = dict(os.environ)
        self._scratch = Path(tempfile.mkdtemp(prefix="ddp-bench-"))
        os.environ.update(variables, **{STACKS_VARIABLE: str(self._scratch / "stacks")})
        # torchrun turns it on. torch can abort a failed trial's communicators only with it off.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        shared, self.rank, self.size = next(dist.rendezvous("env://"))
        shared.set_timeout(timedelta(seconds=FOR_EVER_S))
        # The store outlives a restart, and the agents' own counts of restarts need not agree.
        attempt = (shared.add("ddp_bench/joined", 1) - 1) // self.size
        prefix = f"ddp_bench/{attempt}"
        self.store = dist.PrefixStore(prefix, shared)
        enable_stack_dumps()
        if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it only for several ranks a node
            torch.set_num_threads(1)
        self._heartbeat = Heartbeat()
        self._forks = KillForksOnExit()
        self.watchdog = Watchdog(prefix, self.rank, self._heartbeat, self._scratch)
        self._joined: tuple[GroupSpec, Rank] | None = None
        self._control: ControlGroup | None = None
        self.nodes = self._describe_nodes()  # by each node's first rank
        self._choose_gloo_interface()

    def put(self, key: str, value: object) -> None:
        self.store.set(key, cloudpickle.dumps(value))

    def get(self, key: str) -> Any:
        return pickle.loads(self.store.get(key))

    def serve(self) -> None:
        """On a rank other than 0: runs each request in turn, until rank 0 posts None."""
        # A Python handler would not run while we sleep on the store, and only rank 0 has to save.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number in itertools.count():
            if (request := self.get(f"request/{number}")) is None:
                break
            self.run(number, request)
        self.store.add("left", 1)
        signal.signal(signal.SIGTERM, handler)

    def run(self, number: int, request: Request) -> None:
        """Runs this rank's share of a request, and returns when all ranks have finished theirs."""
        if self._joined and self._joined[0] != request.group:
            self._leave()
        if self.rank >= (ranks := request.group.ranks):
            return
        answer = None
        with self.watchdog.watching(number, ranks, request.timeout_s, request.budget_s) as watch:
            try:
                with watch.interruptible():
                    answer = self._answer(request)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                watch.report(Raised.of(error, self.rank))
            self._heartbeat.tick(Phase.WAITING)
            self.put(f"answer/{number}/{self.rank}", answer)
            self.store.wait([f"answer/{number}/{rank}" for rank in range(ranks)])
            if watch.has_failed():
                self.watchdog.disconnect()  # NCCL needs every rank to abort before any goes on
                self._leave()

    def close(self) -> None:
        self._leave()
        self.watchdog.close()
        self._forks.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        os.environ.clear()
        os.environ.update(self._environment)

    def _describe_nodes(self) -> dict[int, NodeInfo]:
        """Has each node's first rank describe its node, and returns them all."""
        node = None
        if os.environ["LOCAL_RANK"] == "0":
            busy = busy_gpus(ranks_on_node() or 1)
            address = network.address_towards(os.environ["MASTER_ADDR"])
            node = NodeInfo(this_machine(), busy, address)
        self.put(f"node/{self.rank}", node)
        found = self.store.multi_get([f"node/{rank}" for rank in range(self.size)])
        return {rank: node for rank, node in enumerate(map(pickle.loads, found)) if node}

    def _choose_gloo_interface(self) -> None:
        """Points gloo at the interface that leads to the store.

        The store's own node may know itself as loopback, so it looks towards the other nodes.
        """
        if len(self.nodes) > 1 and os.environ.get("GLOO_SOCKET_IFNAME", "lo") == "lo":
            others = (node.address for node in self.nodes.values() if node.address)
            if interface := network.interface_towards([os.environ["MASTER_ADDR"], *others]):
                os.environ["GLOO_SOCKET_IFNAME"] = interface

    def _answer(self, request: Request) -> Any:
        rank = self._join(request.group)  # first, or a failure here would leave others waiting
        return pickle.loads(request.task)(rank)

    def _join(self, group: GroupSpec) -> Rank:
        """This process as a rank of the group, which it joins on first use."""
        self._heartbeat.tick()
        if self._joined is None:
            os.environ["WORLD_SIZE"] = str(group.ranks)
            prefix = f"group/{group.id}"
            store = dist.PrefixStore(prefix, self.store)
            control = ControlGroup(store, self.rank, group.ranks)
            self._control = control
            with self.watchdog.joining(control, prefix):
                rank = join(store, control, group.cuda, self._scratch, self._heartbeat)
            self._joined = group, rank
        return self._joined[1]

    def _leave(self) -> None:
        """Leaves the present process group, and frees the model and the loader that used it."""
        if self._control:
            self._control.close()
        self._joined = self._control = None
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
