"""The fork of a user's rank that runs tasks in its place, where no real step is needed."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ddp_bench.base.process.heartbeat import STACKS_VARIABLE, Heartbeat, enable_stack_dumps
from ddp_bench.base.process.process_tree import keep_temporaries_in
from ddp_bench.base.records.case import Case
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks.failures import Raised
from ddp_bench.trials.steps.paced import PacedStep
from ddp_bench.trials.steps.step import Step


@dataclass
class GatherForwarder:
    """Forwards a task's gather calls to the code that speaks for this rank."""

    rank: int
    size: int
    forward: Callable[[Any], list[Any]]

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.size == 1 else self.forward(value)


def paced_step(case: Case, relay: GatherForwarder) -> Step:
    """An emulated step that needs no process group."""
    if not (seconds := case.step.seconds):
        return Step()
    cpu_s = case.step.cpu_seconds or 0.0
    return PacedStep(lambda batch: seconds, lambda ends: max(relay.gather(ends)), cpu_s)


@dataclass(frozen=True)
class ForkedRank:
    """The main function of a fork of the user's rank. It runs the tasks that its parent sends.

    The parent sends the first task. From then on the fork speaks first, and waits for a reply:

        ("gather", value)    the reply is the list of all ranks' values
        ("done", result)     the reply is the next task, whenever there is one
        ("failed", error)    there is no reply, since the parent then kills the fork

    A task is a function of a `Rank`. It arrives pickled a second time, so that a failure to
    unpickle it is reported like any other.
    """

    loader: Loader
    case: Case
    rank: int
    size: int
    scratch: Path
    heartbeat: Heartbeat

    def __call__(self, channel: Any) -> None:
        os.environ[STACKS_VARIABLE] = str(self.scratch / "stacks")
        enable_stack_dumps()
        keep_temporaries_in(self.scratch)

        def send(kind: str, value: Any) -> Any:
            """Sends the parent one of those pairs, and returns its reply."""
            channel.send_bytes(cloudpickle.dumps((kind, value)))
            return pickle.loads(channel.recv_bytes())

        relay = GatherForwarder(self.rank, self.size, lambda value: send("gather", value))
        cpu = torch.device("cpu")
        rank = Rank(
            relay, cpu, self.scratch, self.heartbeat, lambda case, _: paced_step(case, relay)
        )
        task = pickle.loads(channel.recv_bytes())
        while True:
            try:
                rank.state(self.case, lambda: self.loader)  # so that the task finds this loader
                task = send("done", pickle.loads(task)(rank))
            except BaseException as error:
                send("failed", Raised.of(error, self.rank).error)
