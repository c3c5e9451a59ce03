"""Resuming a stored sweep, and `recommend`."""

from collections.abc import Sequence
from pathlib import Path

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.parsing import flag_name
from ddp_bench.base.records.run import Notice, Recommendation, Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.telemetry.machine import this_machine
from ddp_bench.results.store.runs import load_run, read_run, runs_in

_PER_COMMAND = ("budget", "timeout", "allow_busy_gpus")  # they do not change what is measured


def options_to_resume(path: str | Path, given: Options) -> Options:
    """The options of the stored sweep at `path`, after checking that it can go on here."""
    run = read_run(path)
    machine = this_machine()
    if run.command != "sweep" or not Path(run.run_dir or "", "run.json").is_file():
        raise UserError(f"{path} is not a sweep's folder, so it cannot be resumed: run it afresh.")
    if run.machine.id != machine.id:
        raise UserError(
            f"{path} was measured on {run.machine.id}, and this is {machine.id}: "
            "resume it there, or start a new sweep."
        )
    stored = Options.model_validate({**run.options, "budget": None})
    asked = given.model_dump(exclude_unset=True)
    for name, value in asked.items():
        if name not in _PER_COMMAND and value != getattr(stored, name):
            raise UserError(
                f"{flag_name(name)} differs from the run being resumed: "
                "drop it, or start a new sweep."
            )
    return stored.model_copy(update=asked)


def recommend(out: str | Path, dataset: Sequence[str] = (), gpus: Sequence[int] = ()) -> Run:
    """For each case that this machine has measured, the newest recommendation."""
    machine = this_machine()
    runs = []
    unread = []
    for folder in runs_in(Path(out).expanduser()):
        try:
            runs.append(load_run(folder))
        except UserError as error:
            unread.append(Notice(kind="unreadable", message=str(error)))
    ours = sorted(
        (run for run in runs if run.machine.id == machine.id),
        key=lambda run: (run.complete, run.created),
    )
    # The runs are sorted, so a case's newest complete run replaces its earlier ones.
    found = {
        _case_of(pick): (run, pick)
        for run in ours
        for pick in run.recommendations
        if (not dataset or pick.dataset in dataset) and (not gpus or pick.world_size in gpus)
    }
    if not found:
        what = "that matches " if ours else ""
        why = f" {unread[0].message}" if unread else ""
        raise UserError(
            f"{out} holds no result {what}for this machine ({machine.id}): run sweep or tune "
            f"first, or name another folder with --out.{why}"
        )
    picked = [
        trial
        for key, (run, pick) in found.items()
        for trial in run.trials
        if _case_of(trial) == key and trial.settings == pick.settings
    ]
    newest = max((run for run, _ in found.values()), key=lambda run: run.created)
    return Run(
        created=newest.created,
        complete=all(run.complete for run, _ in found.values()),
        run_dir=newest.run_dir,
        machine=machine,
        software=newest.software,
        trials=tuple(picked),
        recommendations=tuple(pick for _, pick in found.values()),
        warnings=(*dict.fromkeys(n for run, _ in found.values() for n in run.warnings), *unread),
    )


def _case_of(record: Recommendation | Trial) -> tuple[object, ...]:
    """What tells one case from another across runs."""
    return record.dataset, record.loader, record.world_size, record.batch_size, record.step
