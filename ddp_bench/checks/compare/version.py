"""One version of a pipeline in a live comparison, on ranks of its own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.comparison import Reading
from ddp_bench.base.records.options import Options
from ddp_bench.checks.compare.one_setting import case_of, reading_of, settings_for
from ddp_bench.checks.compare.readings import EpochReading, Stretch, StretchReading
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
    """How to build one version of a pipeline."""

    source: str | Command  # a `--dataset` name, or the user's launch line
    options: Options
    tree: SourceTree | None = None


class VersionFailed(Exception):
    """One of the two versions could not be built or read."""

    def __init__(self, role: Role, reason: str) -> None:
        self.role = role
        self.reason = reason


class VersionRunner:
    """The ranks of one version. Call `prepare` once, and then its methods that read."""

    def __init__(self, role: Role, version: Version, ranks: int) -> None:
        """Launches a factory's ranks at once, so that both versions start together.

        A command waits for `prepare`, since two set-ups at a time could download into one folder.
        """
        self._role = role
        self._version = version
        self._ranks = ranks
        source = version.source
        options = version.options
        self.taken: TakenLoader | None = None
        self._executor: CommandExecutor | LocalExecutor
        with self._blamed():
            cuda = use_cuda(options)
        # The order of a set, and with it both the data and its cost, depends on the hash seed.
        env = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
        if isinstance(source, Command):
            command = replace(source, cuda=cuda, env={**env, **source.env})
            self._executor = CommandExecutor(command, timeout_s=options.timeout)
        else:
            self._executor = LocalExecutor(ranks, cuda=cuda, timeout_s=options.timeout, env=env)
            self._executor.start()

    def prepare(self) -> None:
        """Builds the loader."""
        with self._blamed():
            self.case, make = self._open()
            self._runner = TrialRunner(self._executor, self.case, make)
            self.spec = self._runner.specs[0]
            self.settings = settings_for(self._version.options, self.spec.own_settings)

    def warm_up(self) -> None:
        """Runs the loader once, which also gives a first idea of a sample's cost."""
        with self._blamed():
            seen = self._runner.observe(self.settings, _WARM_UP_S)
        self.cpu_s_per_sample = seen.cpu_s / seen.samples
        readers = max(1, self.settings.num_workers) * self.case.world_size
        self.sample_s = readers * seen.steady_batch_s * seen.batches / seen.samples

    def read_stretch(self, stretch: Stretch) -> StretchReading:
        reading: StretchReading = self._on_first_rank(
            "read_stretch", self.settings.num_workers, stretch
        )
        return reading

    def read_epoch(self, seconds: float) -> EpochReading:
        reading: EpochReading = self._on_first_rank("read_epoch", self.settings, seconds)
        return reading

    def _on_first_rank(self, function: str, *arguments: Any) -> Any:
        """Calls a function of `reader`, which only the ranks import, since it needs torch."""
        case = self.case

        def call(rank: Any) -> Any:
            from ddp_bench.checks.compare import reader

            return getattr(reader, function)(rank, case, *arguments)

        with self._blamed():
            return self._runner.call(call)[0]

    def read(self, seconds: float) -> Reading:
        """Runs the whole loader for a turn of about this long."""
        with self._blamed():
            return reading_of(self._runner.observe(self.settings, seconds))

    def close(self) -> None:
        self._executor.close()

    def _open(self) -> tuple[Case, Callable[[], Any] | None]:
        """Points the ranks at this version.

        Returns its case, and what builds the data, if needed.
        """
        name = str(self._version.source)
        options = self._version.options
        tree = self._version.tree
        if isinstance(self._executor, LocalExecutor):
            if tree:
                self._executor.call(lambda rank: tree.enter())
            self._executor.call(_seed)  # so that both versions make the same random split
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


def _seed(rank: Any) -> None:
    from ddp_bench.loader.inspection.as_worker import seed_global_generators

    seed_global_generators(0)


def _check_step(case: Case, taken: TakenLoader) -> None:
    """Refuses a step that the script's own ranks could not run."""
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
