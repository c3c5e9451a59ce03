"""The `audit` command."""

from typing import Annotated

import typer

from ddp_bench.commands.cli import flags
from ddp_bench.commands.cli.streams import show, stdout_to_stderr
from ddp_bench.commands.cli.user_command import LoaderFlag, user_command


def audit_command(
    context: typer.Context,
    dataset: Annotated[
        flags.Many,
        typer.Option(metavar="FILE.py:NAME", help="A function that returns the job's DataLoader."),
    ] = None,
    gpus: Annotated[
        flags.Many, typer.Option(metavar="N", help="Ranks; they need no GPU. Default: 2.")
    ] = None,
    batch_size: flags.BatchSize = None,
    num_workers: Annotated[
        flags.Many, typer.Option(metavar="N", help="Workers for each rank. Default: the loader's.")
    ] = None,
    loader: LoaderFlag = None,
    timeout: flags.Timeout = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if a check could not run.")
    ] = False,
    allow: Annotated[
        flags.Many,
        typer.Option(metavar="KIND", help="Do not fail on this kind of finding. Repeatable."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Check that every rank gets the data it should.

    With `-- COMMAND`, the script's set-up runs, and its training never begins.
    """
    from ddp_bench.base.records.options import parse_options
    from ddp_bench.commands.api.audit import run_audit
    from ddp_bench.results.reports import escape
    from ddp_bench.results.reports.audit import audit_text
    from ddp_bench.trials.ranks.command_spec import Command

    sizes = {"gpus": gpus, "batch_size": batch_size, "num_workers": num_workers}
    options = parse_options({"dataset": dataset, "timeout": timeout, **sizes})
    with stdout_to_stderr():
        found = run_audit(options, Command.of(user_command(context), loader), strict, allow or ())
    if found is None:  # under torchrun, only rank 0 speaks
        return
    text = "\n".join(map(escape.line, audit_text(found).splitlines()))
    show(found.model_dump_json(indent=2) if as_json else text)
    if not found.ok:
        raise typer.Exit(1)
