"""The program, and the one place where errors become exit statuses."""

import os
import shlex
import signal
import sys
from types import FrameType
from typing import NoReturn

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.commands.cli import watching
from ddp_bench.commands.cli.streams import say


def main() -> NoReturn:
    _interrupt_on_signals()
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Runs a command line and gives its exit status."""
    try:
        status = _invoke(arguments)
        sys.stdout.flush()
        return status
    except JobFailure as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt as interrupt:
        # A command that has stored a run gives its folder as the exception's argument.
        say(_interrupted(arguments[0], *interrupt.args[:1]) if arguments else "Interrupted.")
        return 130
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain of that too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE, which Windows lacks
    except (UserError, OSError) as error:
        say(f"error: {error}")
        return 2


def _invoke(arguments: list[str]) -> int:
    """Runs the command. A plain `run` skips typer, whose import would delay the user's job."""
    if sys.platform == "linux" and (flags := watching.plain_flags(arguments)):
        return watching.watch(**flags)
    from ddp_bench.commands.cli.app import invoke

    return invoke(_program_name(), arguments)


def _interrupted(command: str, folder: object = None) -> str:
    """The last line after Ctrl-C. `folder` is the run's, if anything has been stored."""
    if not folder:
        return "Interrupted."
    action = "Finish it with: {} sweep --resume {}"
    if command != "sweep":
        action = "See what was measured with: {} report {}"
    return "Interrupted. " + action.format(_program_name(), shlex.quote(str(folder)))


def _program_name() -> str:
    return "ddp-bench" if sys.argv[0].endswith("ddp-bench") else "python -m ddp_bench"


def _interrupt_on_signals() -> None:
    """Slurm's SIGTERM, or a closed terminal, saves the run and cleans up as Ctrl-C does."""
    pid = os.getpid()
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if os.getpid() != pid:  # a forked child, which its parent means to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not interrupted:  # Slurm and torchrun each send one: let the saving finish
            interrupted = True
            raise KeyboardInterrupt

    # A signal that is ignored, as under nohup, stays so. But SIGTERM must always save the run.
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        number = getattr(signal, name, None)
        if number and (name == "SIGTERM" or signal.getsignal(number) is not signal.SIG_IGN):
            signal.signal(number, handle)
