"""Where a command's ranks come from: this machine, or the torchrun or srun job that it runs in."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ddp_bench.base.process.launchers import slurm_rank_variables, slurm_task_count, under_torchrun
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.machine import Machine
from ddp_bench.trials.ranks.executor import Executor
from ddp_bench.trials.ranks.local import LocalExecutor

if TYPE_CHECKING:
    from ddp_bench.trials.ranks.torchrun import TorchrunJob


class Launcher:
    """Starts local ranks for a case, and keeps them for as long as later cases can share them."""

    size: int | None = None  # of the job that we joined; None where we start the ranks
    nodes: tuple[Machine, ...] = ()  # only where there are several
    restart_key: str | None = None  # stays the same when torchrun restarts the job

    def __init__(self) -> None:
        self.cuda = False
        self.timeout_s = 120.0
        self.busy_gpus: dict[int, list[str]] = {}  # of a joined job, by each node's first rank
        self._job: tuple[tuple[int, str], Executor] | None = None

    def job(self, case: Case) -> Executor:
        """The executor for a case. The running ranks are kept if their number and variables fit."""
        ranks = 1 if case.variant.parallel == "dp" else case.world_size
        key = ranks, case.variant.env or ""
        if self._job is None or self._job[0] != key:
            self.end_job()
            self._job = key, self._launch(*key)
        return self._job[1]

    def check_gpus(self, ranks: int) -> None:
        """Raises `UserError` unless so many ranks of a joined job each have a GPU of their own."""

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


class JoinedLauncher(Launcher):
    """Starts no process: each case runs on the first ranks of the job that we were started in."""

    def __init__(self, job: TorchrunJob) -> None:
        super().__init__()
        self._joined = job
        self.size = job.size
        self.restart_key = job.restart_key
        self.nodes = job.nodes
        self.busy_gpus = job.busy_gpus

    def check_gpus(self, ranks: int) -> None:
        self._joined.executor(ranks, True, self.timeout_s).call(lambda rank: None)

    def _launch(self, ranks: int, env: str) -> Executor:
        return self._joined.executor(ranks, self.cuda, self.timeout_s)


@contextmanager
def open_launcher() -> Iterator[Launcher | None]:
    """Yields the launcher. Under torchrun or srun only rank 0 gets one.

    The other ranks serve it until it is done, and then get None.
    """
    if not under_torchrun() and slurm_task_count() == 1:
        with closing(Launcher()) as launcher:
            yield launcher
        return
    from ddp_bench.trials.ranks.rank_server import RankServer
    from ddp_bench.trials.ranks.torchrun import TorchrunJob

    with closing(RankServer({} if under_torchrun() else slurm_rank_variables())) as server:
        if server.rank:
            server.serve()
            yield None
        else:
            with closing(TorchrunJob(server)) as job:
                yield JoinedLauncher(job)
