"""One version of a pipeline in a live comparison, on ranks of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.comparison import Reading
from ddp_bench.base.records.options import Options
from ddp_bench.checks.compare.one_setting import case_of, reading_of, settings_for
from ddp_bench.checks.compare.source_tree import SourceTree
from ddp_bench.trials.engine.cases import use_cuda
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.ranks.command import CommandExecutor, taken_loader
from ddp_bench.trials.ranks.command_spec import Command, TakenLoader
from ddp_bench.trials.ranks.local import LocalExecutor

Role = Literal["base", "new"]

_WARM_UP_S = 0.15


@dataclass(frozen=True)
class Version:
    source: str | Command  # a `--dataset` name, or the user's launch line
    options: Options
    tree: SourceTree | None = None


class VersionFailed(Exception):
    def __init__(self, role: Role, reason: str) -> None:
        self.role, self.reason = role, reason


class VersionRunner:
    """Call `prepare` once, then `read` for each turn."""

    def __init__(self, role: Role, version: Version, ranks: int) -> None:
        """A factory's ranks begin to launch at once, so that both versions launch together. A
        command waits for `prepare`: two set-ups at a time could download into one folder."""
        self._role, self._version, self._ranks = role, version, ranks
        source, options = version.source, version.options
        self.taken: TakenLoader | None = None
        self._executor: CommandExecutor | LocalExecutor
        with self._blamed():
            cuda = use_cuda(options)
        if isinstance(source, Command):
            self._executor = CommandExecutor(replace(source, cuda=cuda), timeout_s=options.timeout)
        else:
            self._executor = LocalExecutor(ranks, cuda=cuda, timeout_s=options.timeout)
            self._executor.start()

    def prepare(self) -> None:
        """Builds the loader, and runs it once so that it is warm."""
        with self._blamed():
            self.case, make = self._open()
            self._runner = TrialRunner(self._executor, self.case, make)
            self.spec = self._runner.specs[0]
            self.settings = settings_for(self._version.options, self.spec.own_settings)
            self._runner.observe(self.settings, _WARM_UP_S)

    def read(self, seconds: float) -> Reading:
        with self._blamed():
            return reading_of(self._runner.observe(self.settings, seconds))

    def close(self) -> None:
        self._executor.close()

    def _open(self) -> tuple[Case, Callable[[], Any] | None]:
        name, options, tree = str(self._version.source), self._version.options, self._version.tree
        if isinstance(self._executor, LocalExecutor):
            if tree:
                self._executor.call(lambda rank: tree.enter())
            return case_of(name, self._ranks, options), None
        self._executor.start()
        self.taken = self._executor.taken
        case = case_of(self.taken.name, self.taken.world_size, options)
        _check_step(case, self.taken)
        return case, taken_loader

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Turns a failure into `VersionFailed`, unless it is bad input that the user can mend."""
        try:
            yield
        except JobFailure as failure:
            raise VersionFailed(self._role, failure.reason) from failure
        except UserError as error:
            tree = self._version.tree
            if tree is None or tree.folder == tree.repository:
                raise
            reason = str(error).replace(f"{tree.folder}/", "")  # that folder is temporary
            raise VersionFailed(self._role, reason) from error


def _check_step(case: Case, taken: TakenLoader) -> None:
    if taken.single_reader and case.step.kind != "none":
        raise UserError(
            "Accelerate has rank 0 read for all ranks, so only that rank is measured, and it "
            "cannot take a step alone: drop the step's flags."
        )
    if case.step.kind == "emulated" and taken.backend == "nccl":
        raise UserError(
            "The emulated step runs on the CPU, and the script's process group is NCCL: use "
            "--model or --step, or no step."
        )
