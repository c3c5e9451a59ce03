"""The fork that stands in for a live rank, and the real step that it has the rank take."""

import copy
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ddp_bench.data.loaders import Loader
from ddp_bench.executors.failures import Raised
from ddp_bench.measure.rank import Rank
from ddp_bench.process.heartbeat import STACKS_VARIABLE, Heartbeat, offer_stacks
from ddp_bench.process.process_tree import keep_temporaries_in
from ddp_bench.schema.case import Case
from ddp_bench.workloads.paced import PacedStep
from ddp_bench.workloads.step import DeviceUse, Step


class _Relay:
    """A `Group`, by way of the rank."""

    def __init__(self, channel: Any, rank: int, size: int) -> None:
        self._channel, self.rank, self.size = channel, rank, size

    def ask(self, kind: str, value: Any) -> Any:
        self._channel.send_bytes(cloudpickle.dumps((kind, value)))
        return pickle.loads(self._channel.recv_bytes())

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.size == 1 else list(self.ask("meet", value))


class _RelayedStep(Step):
    """The model lives in the rank: CUDA does not survive a fork. It is sent one batch."""

    lockstep = True

    def __init__(self, relay: _Relay) -> None:
        self._relay, self._sent, self._cpu_s = relay, False, 0.0

    def begin(self) -> None:
        self._cpu_s = 0.0

    def __call__(self, batch: Any) -> None:
        self._cpu_s += self._relay.ask("step", None if self._sent else batch)
        self._sent = True

    def end(self) -> DeviceUse:
        return DeviceUse(remote_cpu_s=self._cpu_s)


class RealStep:
    """The rank's side of `_RelayedStep`."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step, self._batch, self.pinned = step, None, False

    def take(self, batch: Any) -> None:
        if batch is not None:
            self._batch = pin_memory(batch) if self.pinned else batch

    def run(self) -> float:
        """Returns the CPU time that it took."""
        began = time.process_time()
        self._step(copy.copy(self._batch))  # a step may take the labels out of its batch
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.process_time() - began


@dataclass(frozen=True)
class ForkedRank:
    loader: Loader
    case: Case
    rank: int
    size: int
    scratch: Path
    heartbeat: Heartbeat

    def __call__(self, channel: Any) -> None:
        os.environ[STACKS_VARIABLE] = str(self.scratch / "stacks")
        offer_stacks()
        keep_temporaries_in(self.scratch)
        relay = _Relay(channel, self.rank, self.size)

        def build_step(case: Case, device: torch.device) -> Step:
            if seconds := case.step.seconds:
                return PacedStep(lambda batch: seconds, lambda ends: max(relay.gather(ends)))
            return _RelayedStep(relay) if case.step.kind == "user" else Step()

        rank = Rank(relay, torch.device("cpu"), self.scratch, self.heartbeat, build_step)
        task = pickle.loads(channel.recv_bytes())
        while True:
            try:
                rank.feed(self.case, lambda: self.loader)
                task = relay.ask("done", pickle.loads(task)(rank))
            except BaseException as error:
                relay.ask("failed", Raised.of(error, self.rank).error)
