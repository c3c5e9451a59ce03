"""The flags of `run`."""

from typing import Annotated

import typer

from ddp_bench.commands.cli import flags
from ddp_bench.commands.cli.watching import watch


def run_command(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="The line that starts the job, unchanged."),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Retune the loaders while the job trains.")
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="End the command after N training batches."),
    ] = None,
    decoded_cache: Annotated[
        flags.One,
        typer.Option(metavar="SIZE", help="With --tune: memory for decoded images, on each node."),
    ] = None,
    tensorboard: Annotated[
        flags.One,
        typer.Option(
            metavar="DIR", help="Also write the wait, rate and workers there, as it trains."
        ),
    ] = None,
    out: flags.Out = None,
) -> None:
    """Watch the loaders of an unmodified job; with --tune, retune them as it trains."""
    raise typer.Exit(watch(command or [], tune, steps, out, decoded_cache, tensorboard))
