"""Ranks the watched jobs in a folder of runs by the time that they lost waiting for data."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.fleet import Fleet, JobWaste, LeftOut
from ddp_bench.base.records.run import Run
from ddp_bench.results.reports import watched
from ddp_bench.results.reports.answer import answer_of
from ddp_bench.results.store.runs import read_run

# Modules that `python -m` runs only to start the user's own script.
_LAUNCHERS = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
)
# Programs to which `-m` means a Python module. To srun, for one, it means something else.
_RUNS_MODULES = ("python", "torchrun", "accelerate")


def read_fleet(folder: Path) -> Fleet:
    """Reads every run below the folder, one at a time. A run that cannot be ranked is listed."""
    jobs = []
    left_out = []
    for path in _run_folders(folder):
        try:
            run = read_run(path)
            if reason := _why_not_ranked(run):
                left_out.append(LeftOut(run_dir=str(path), reason=reason))
            else:
                jobs.append(_waste_of(run, path))
        except UserError as error:
            reason = str(error).replace(f"{path}{os.sep}", "")
            left_out.append(LeftOut(run_dir=str(path), reason=reason))
        except (ArithmeticError, LookupError, ValueError):
            reason = "It is damaged: its figures do not fit together."
            left_out.append(LeftOut(run_dir=str(path), reason=reason))
    if not (jobs or left_out):
        raise UserError(f"{folder} holds no stored run: name the folder that --out was given.")
    jobs.sort(key=lambda job: -job.lost_rank_hours)
    return Fleet(folder=str(folder), jobs=tuple(jobs), left_out=tuple(left_out))


def by_name(jobs: Sequence[JobWaste]) -> list[JobWaste]:
    """Sums the runs of each name, and returns the sums with the most wasteful first.

    `jobs` must be in that order too, since a sum takes its cause and remedy from its first run.
    """
    named = defaultdict[str, list[JobWaste]](list)
    for job in jobs:
        named[job.name].append(job)
    sums = (
        runs[0].model_copy(
            update={
                "runs": len(runs),
                "ranks": max(run.ranks for run in runs),
                "on_gpus": all(run.on_gpus for run in runs),
                "rank_hours": sum(run.rank_hours for run in runs),
                "lost_rank_hours": sum(run.lost_rank_hours for run in runs),
                "remarks": tuple(dict.fromkeys(said for run in runs for said in run.remarks)),
            }
        )
        for runs in named.values()
    )
    return sorted(sums, key=lambda job: -job.lost_rank_hours)


def _run_folders(folder: Path) -> Iterator[Path]:
    """The folders below this one that hold a run."""
    for parent, folders, files in os.walk(folder):
        folders.sort()
        if "run.json" in files:
            folders.clear()
            yield Path(parent)


def _why_not_ranked(run: Run) -> str | None:
    if run.command != "run":
        return f"It is a {run.command}, and not a watched job."
    if any(warning.kind == "part_of_job" for warning in run.warnings):
        return "It is one node's part of a job, which is counted on the node of its rank 0."
    return None if run.loaders else "The job ended before it had any figures."


def _waste_of(run: Run, path: Path) -> JobWaste:
    """Works out the rank-hours that one run spent and lost, with its cause and first remedy."""
    views = watched.loaders_of(run)
    answer = answer_of(run)
    ranks = run.job_ranks or max(trial.world_size for trial in run.trials)
    lost_s = sum(
        watched.lost_share(trial) * seen.seconds
        for view in views
        for trial in view.trials
        for seen in trial.observations
    )
    seconds = run.seconds or sum(view.seconds for view in views)
    diagnosis = answer.subject.diagnosis if answer.subject else None
    remarks = []
    if not run.complete:
        remarks.append("unfinished")
    if run.job_ranks is None:  # earlier releases did not store it
        remarks.append("earlier release")
    # The earliest releases stored no command. The file that built the loader then stands in.
    command = run.options.get("command") or [run.loaders[0].loader.partition(":")[0]]
    used_nvml = any(trial.nvml_utilization is not None for trial in run.trials)
    return JobWaste(
        name=run.slurm_job_name or _script_name(command),
        run_dir=str(path),
        ranks=ranks,
        on_gpus=bool(run.ranks_had_gpus or used_nvml),
        rank_hours=ranks * seconds / 3600,
        lost_rank_hours=ranks * min(lost_s, seconds) / 3600,  # two loaders' waits may overlap
        cause=(diagnosis.cause or diagnosis.bottleneck) if diagnosis else None,
        remedy=str(answer.actions[0]) if answer.actions else None,
        remarks=tuple(remarks),
    )


def _script_name(command: Sequence[object]) -> str:
    """The first Python file or module in a launch line, or else its program."""
    words = " ".join(map(str, command)).split()  # a shell line may be a single word
    runs_modules = False
    for before, word in itertools.pairwise(["", *words]):
        is_module = runs_modules and before == "-m" and word not in _LAUNCHERS
        if is_module or word.endswith(".py"):
            return PurePath(word).name
        runs_modules = runs_modules or PurePath(word).name.startswith(_RUNS_MODULES)
    return PurePath(words[0]).name if words else "unnamed"
