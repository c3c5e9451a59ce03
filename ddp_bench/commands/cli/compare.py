"""`compare`, whose exit status is the gate."""

from typing import Annotated

import typer

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import parse_choice
from ddp_bench.commands.cli import flags
from ddp_bench.commands.cli.streams import show, stdout_to_stderr
from ddp_bench.commands.cli.user_command import LoaderFlag, user_command

_Targets = Annotated[
    flags.Many,
    typer.Argument(
        metavar="[BASE] NEW",
        help="Two pipelines (file.py:factory, or any --dataset), two stored runs or two "
        "pytest-benchmark JSON files. With --base-ref: one or more factories.",
        show_default=False,
    ),
]
_Dataset = Annotated[
    flags.Many, typer.Option(metavar="X", help="A pipeline to compare, in place of an argument.")
]
_BaseRef = Annotated[
    flags.One, typer.Option(metavar="REF", help="Compare the working tree with this git commit.")
]
_Margin = Annotated[str, typer.Option(metavar="SHARE", help="The slowdown that is allowed.")]
_Strict = Annotated[bool, typer.Option("--strict", help="Exit 2 if it is inconclusive.")]
_SameData = Annotated[
    bool, typer.Option("--same-data", help="Exit 1 also if the versions give different batches.")
]
_Budget = Annotated[
    flags.One,
    typer.Option(metavar="TIME", help="The most time to measure for. Default: 50 s a case."),
]
_Number = Annotated[flags.One, typer.Option(metavar="N", help="Replaces the loader's own setting.")]
_Switch = Annotated[
    flags.One, typer.Option(metavar="BOOL", help="Replaces the loader's own setting.")
]
_Format = Annotated[
    flags.One, typer.Option("--format", metavar="NAME", help="table, markdown or json.")
]


def compare_command(
    context: typer.Context,
    targets: _Targets = None,
    dataset: _Dataset = None,
    base_ref: _BaseRef = None,
    loader: LoaderFlag = None,
    gpus: flags.Gpus = None,
    margin: _Margin = "5%",
    strict: _Strict = False,
    same_data: _SameData = False,
    budget: _Budget = None,
    timeout: flags.Timeout = None,
    batch_size: flags.BatchSize = None,
    global_batch_size: flags.GlobalBatchSize = None,
    num_workers: _Number = None,
    prefetch_factor: _Number = None,
    persistent_workers: _Switch = None,
    pin_memory: _Switch = None,
    model: flags.Model = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    step_cpu: flags.StepCpu = None,
    emulate: flags.Emulate = None,
    form: _Format = None,
    as_json: flags.Json = False,
) -> None:
    """Did the input pipeline get slower? Exits 1 if so.

    With `--base-ref REF -- COMMAND`, each version's set-up runs, and its training never begins.
    """
    from ddp_bench.base.records.options import Options
    from ddp_bench.commands.api.compare import run_compare
    from ddp_bench.commands.cli.progress import watching
    from ddp_bench.results.reports import comparison as report
    from ddp_bench.trials.ranks.command_spec import Command

    renderers = {
        "table": report.comparison_text,
        "markdown": report.comparison_markdown,
        "json": report.comparison_json,
    }
    form = form or ("json" if as_json else "table")
    form = parse_choice({"md": "markdown", "text": "table"}.get(form, form), "--format", renderers)
    # In a list, empty text is refused and not taken as absent.
    if as_json and form != "json":
        raise UserError(f"--json and --format {form} exclude each other: give only one.")
    given = {
        name: [value] if isinstance(value, str) else value  # in a list, empty text is refused
        for name, value in context.params.items()
        if name in Options.model_fields and name != "dataset"
    }
    with stdout_to_stderr(), watching() as listener:
        comparison = run_compare(
            [*(targets or ()), *(dataset or ())],
            given,
            Command.of(user_command(context), loader),
            base_ref=base_ref,
            margin=margin,
            strict=strict,
            same_data=same_data,
            listener=listener,
        )
    show(renderers[form](comparison))
    if not comparison.passed:
        data_changed = same_data and comparison.data == "changed"
        raise typer.Exit(1 if comparison.verdict == "regressed" or data_changed else 2)
