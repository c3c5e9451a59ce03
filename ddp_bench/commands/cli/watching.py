"""`run`, which watches the user's own command. Its stdout and exit status are the command's.

The job's start waits for whatever is imported here, and typer would add a quarter of a second.
"""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import parse_bytes, parse_path
from ddp_bench.base.suppression import suppress
from ddp_bench.commands.cli.streams import say

if TYPE_CHECKING:
    from ddp_bench.base.records.run import Run

_TEXT_FLAGS = "--out", "--loader", "--decoded-cache", "--tensorboard"
_COUNT_FLAGS = "--steps", "--min-workers"


def plain_flags(arguments: list[str]) -> dict[str, Any] | None:
    """The arguments of `watch`, from a line of the usual form. Any other is left to typer."""
    if arguments[:1] != ["run"] or "--" not in arguments:
        return None
    words = arguments[1:]
    flags = dict[str, Any]()
    while True:
        match words:
            case ["--", *command]:
                return {"command": command, **flags}
            case ["--tune", *words]:
                flags["tune"] = True
            case [flag, text, *words] if flag in _TEXT_FLAGS:
                flags[flag[2:].replace("-", "_")] = text
            case [flag, count, *words] if flag in _COUNT_FLAGS and count.isdecimal() and int(count):
                flags[flag[2:].replace("-", "_")] = int(count)
            case _:
                return None


def watch(
    command: list[str],
    tune: bool = False,
    steps: int | None = None,
    out: str | None = None,
    decoded_cache: str | None = None,
    tensorboard: str | None = None,
    min_workers: int | None = None,
    loader: str | None = None,
) -> int:
    """Runs `ddp-bench run` with these flags, and returns the command's exit status."""
    from ddp_bench.commands.api.run import watch_command

    if not command:
        raise UserError("Give the command to watch after --, such as: run -- python train.py")
    folder = Path(parse_path(out or "results", "--out")).expanduser()
    cache = None if decoded_cache is None else parse_bytes(decoded_cache, "--decoded-cache")
    logs = (
        None if tensorboard is None else Path(parse_path(tensorboard, "--tensorboard")).expanduser()
    )
    status = watch_command(
        command,
        out=folder,
        tune=tune,
        steps=steps,
        min_workers=min_workers,
        loader=loader,
        decoded_cache=cache,
        tensorboard=logs,
        say=say,
        show=_show,
    )
    if status < 0:
        _die_of(-status)
    return status if status >= 0 else 128 - status


def _show(run: "Run") -> None:
    """Prints the answer to stderr, since stdout is the command's."""
    from ddp_bench.results.reports.text import render_brief

    if not run.trials:
        notice = run.warnings[0]
        opening = "saw no loader. " if notice.kind == "no_loader" else ""
        say(f"ddp-bench: {opening}{notice.message}")
        return
    with suppress(OSError):
        print(f"\n{render_brief(run)}", file=sys.stderr, flush=True)


def _die_of(number: int) -> None:
    """Ends as the command did, since a shell treats a signal differently from a status."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
