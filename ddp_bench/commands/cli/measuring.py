"""`sweep` and `tune`. Each imports its machinery when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ddp_bench.commands.cli import flags
from ddp_bench.commands.cli.streams import say, show, stdout_to_stderr

if TYPE_CHECKING:
    from ddp_bench.base.records.options import Options
    from ddp_bench.base.records.run import Run


def sweep_command(
    context: typer.Context,
    dataset: flags.Dataset = None,
    batch_size: flags.BatchSize = None,
    global_batch_size: flags.GlobalBatchSize = None,
    num_workers: flags.NumWorkers = None,
    prefetch_factor: flags.PrefetchFactor = None,
    persistent_workers: flags.PersistentWorkers = None,
    pin_memory: flags.PinMemory = None,
    gpus: flags.Gpus = None,
    model: flags.Model = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    step_cpu: flags.StepCpu = None,
    emulate: flags.Emulate = None,
    precision: flags.Precision = None,
    accumulation: flags.Accumulation = None,
    comm_hook: flags.CommHook = None,
    find_unused_parameters: flags.FindUnused = None,
    barrier: flags.Barrier = None,
    parallel: flags.Parallel = None,
    sampler: flags.Sampler = None,
    pipeline: flags.Pipeline = None,
    env: flags.Env = None,
    learning_rate: flags.LearningRate = None,
    budget: flags.Budget = None,
    timeout: flags.Timeout = None,
    page_cache: flags.PageCache = None,
    allow_busy_gpus: flags.AllowBusyGpus = False,
    config: flags.Config = None,
    out: flags.Out = None,
    resume: flags.Resume = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a grid of settings, and recommend one for each GPU count."""
    options, folder = _read(context.params)

    from ddp_bench.base.records.parsing import parse_path
    from ddp_bench.commands.api.sweep import run_sweep
    from ddp_bench.commands.cli.progress import watching

    resume = None if resume is None else parse_path(resume, "--resume")
    with stdout_to_stderr(), watching() as listener:
        run = run_sweep(options, out=folder, resume=resume, listener=listener)
    _finish(run, as_json)


def tune_command(
    context: typer.Context,
    dataset: flags.Dataset = None,
    batch_size: flags.BatchSize = None,
    global_batch_size: flags.GlobalBatchSize = None,
    num_workers: flags.NumWorkers = None,
    prefetch_factor: flags.PrefetchFactor = None,
    persistent_workers: flags.PersistentWorkers = None,
    pin_memory: flags.PinMemory = None,
    gpus: flags.Gpus = None,
    model: flags.Model = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    step_cpu: flags.StepCpu = None,
    emulate: flags.Emulate = None,
    budget: flags.Budget = None,
    timeout: flags.Timeout = None,
    page_cache: flags.PageCache = None,
    allow_busy_gpus: flags.AllowBusyGpus = False,
    config: flags.Config = None,
    out: flags.Out = None,
    as_json: flags.Json = False,
) -> None:
    """Find the best setting without running the grid."""
    options, folder = _read(context.params)

    from ddp_bench.commands.api.tune import run_tune
    from ddp_bench.commands.cli.progress import watching

    with stdout_to_stderr(), watching() as listener:
        run = run_tune(options, out=folder, listener=listener)
    _finish(run, as_json)


def _read(params: dict[str, Any]) -> tuple["Options", str]:
    """The options, and the folder for results."""
    from ddp_bench.base.records.options import Options, split_flags

    # A switch that is off was not given, and so leaves the config's value alone. Text goes in a
    # list, where an empty one (an unset shell variable) is refused and not taken as absent.
    given = {
        name: [value] if isinstance(value, str) else value or None
        for name, value in params.items()
        if name in Options.model_fields
    }
    return split_flags(given | {"config": params["config"], "out": params["out"]})


def _finish(run: "Run | None", as_json: bool) -> None:
    """Prints the answer, and exits with 1 if no trial worked."""
    from ddp_bench.results.reports.json import render_json
    from ddp_bench.results.reports.text import render_brief

    if run is None:  # under torchrun, only rank 0 speaks
        return
    show(render_json(run) if as_json else render_brief(run))
    if run.run_dir:
        page = Path(run.run_dir, "report.html")
        say(f"Details and plots: {page}" if page.is_file() else f"Stored in {run.run_dir}")
    if not any(trial.status == "ok" for trial in run.trials):
        reason = next((trial.reason for trial in run.trials if trial.reason), "none was run")
        say(f"error: No trial worked: {reason}")
        raise typer.Exit(1)
