"""Where a command's ranks come from: this machine, or the `torchrun` job that it runs in."""

import os
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ddp_bench.executors.executor import Executor
from ddp_bench.executors.local import LocalExecutor
from ddp_bench.schema.case import Case
from ddp_bench.schema.machine import Machine


class Launcher:
    """Keeps one job at a time, for as long as the cases can share it."""

    size: int | None = None  # the ranks that there are, where we start none
    nodes: tuple[Machine, ...] = ()  # where there are several
    restart_key: str | None = None  # the same after `torchrun` has restarted the job

    def __init__(self) -> None:
        self.cuda, self.timeout_s = False, 120.0
        self.busy_gpus: dict[int, list[str]] = {}  # of a joined job, by each node's first rank
        self._job: tuple[tuple[int, str], Executor] | None = None

    def job(self, case: Case) -> Executor:
        key = 1 if case.variant.parallel == "dp" else case.world_size, case.variant.env or ""
        if self._job is None or self._job[0] != key:
            self.end_job()
            self._job = key, self._launch(*key)
        return self._job[1]

    def end_job(self) -> None:
        if self._job:
            self._job[1].close()
            self._job = None

    def close(self) -> None:
        self.end_job()

    def _launch(self, ranks: int, env: str) -> Executor:
        variables = dict(pair.split("=", 1) for pair in shlex.split(env))
        job = LocalExecutor(ranks, cuda=self.cuda, timeout_s=self.timeout_s, env=variables)
        job.start()
        return job


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


@contextmanager
def open_launcher() -> Iterator[Launcher | None]:
    """Under `torchrun`, the other ranks serve rank 0 until it is done, and then get None."""
    if not under_torchrun():
        with closing(Launcher()) as launcher:
            yield launcher
        return
    from ddp_bench.executors.torchrun import RankServer, TorchrunLauncher

    with closing(RankServer()) as member:
        if member.rank:
            member.serve()
            yield None
        else:
            with closing(TorchrunLauncher(member)) as launcher:
                yield launcher
