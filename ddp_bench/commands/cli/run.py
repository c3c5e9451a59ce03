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
        bool,
        typer.Option(
            "--tune",
            help="While the job trains, change num_workers and prefetch_factor of each loader "
            "that has two or more workers.",
        ),
    ] = False,
    min_workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Build each loader that asks for fewer workers as if the script had said N.",
        ),
    ] = None,
    loader: Annotated[
        flags.One,
        typer.Option(
            metavar="FILE:LINE",
            help="Apply --min-workers only to the loader built there. An IterableDataset or a "
            "StatefulDataLoader gets workers only if it is named like this.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="End the command after N training batches."),
    ] = None,
    decoded_cache: Annotated[
        flags.One,
        typer.Option(
            metavar="SIZE",
            help="With --tune: the memory on each node for decoded images, frames and audio.",
        ),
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
    raise typer.Exit(
        watch(command or [], tune, steps, out, decoded_cache, tensorboard, min_workers, loader)
    )
