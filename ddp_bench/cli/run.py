"""`run`, which watches the user's own command. Its stdout and exit status are the command's."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddp_bench.cli import flags
from ddp_bench.cli.streams import say
from ddp_bench.errors import UserError
from ddp_bench.schema.parsing import parse_path

if TYPE_CHECKING:
    from ddp_bench.schema.run import Run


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
    out: flags.Out = None,
) -> None:
    """Watch the loaders of an unmodified job; with --tune, retune them as it trains."""
    from ddp_bench.api.run import watch_command

    if not command:
        raise UserError("Give the command to watch after --, such as: run -- python train.py")
    folder = Path(parse_path(out or "results", "--out")).expanduser()
    status = watch_command(command, out=folder, tune=tune, steps=steps, say=say, show=_show)
    if status < 0:
        _die_of(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _show(run: "Run") -> None:
    from ddp_bench.reports.text import render_run

    if not run.trials:
        say(f"ddp-bench: saw no loader. {run.warnings[0].message}")
        return
    with contextlib.suppress(OSError):
        print(f"\n{render_run(run)}\n", file=sys.stderr, flush=True)


def _die_of(number: int) -> None:
    """Ends as the command did, since a shell treats a signal differently from a status."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
