"""The program's commands and their flags."""

import copy
import functools
import sys
from typing import Annotated, Any, NoReturn

import typer

from ddp_bench.base.errors import UserError
from ddp_bench.base.logs import log_verbosely
from ddp_bench.commands.cli.audit import audit_command
from ddp_bench.commands.cli.compare import compare_command
from ddp_bench.commands.cli.measuring import sweep_command, tune_command
from ddp_bench.commands.cli.run import run_command
from ddp_bench.commands.cli.stored import recommend_command, report_command
from ddp_bench.commands.cli.user_command import WithCommand

# typer exports no name for click's UsageError, and newer releases carry their own copy of click.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__mro__[1]

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command("sweep")(sweep_command)
app.command("tune")(tune_command)
app.command("run", context_settings={"allow_interspersed_args": False})(run_command)
app.command("recommend")(recommend_command)
app.command("compare", cls=WithCommand)(compare_command)
app.command("audit", cls=WithCommand)(audit_command)
app.command("report")(report_command)


def _log_verbosely(wanted: bool) -> None:
    if wanted:
        log_verbosely()


@app.callback(invoke_without_command=True)
def _program(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    verbose: Annotated[
        bool,
        typer.Option(
            "--verbose",
            help="Log each trial, decision and ignored error to stderr.",
            callback=_log_verbosely,
        ),
    ] = False,
) -> None:
    """Measure and tune PyTorch DataLoader settings inside real DDP jobs."""
    if version:
        from importlib import metadata

        print(f"ddp-bench {metadata.version('ddp-bench')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def invoke(program: str, arguments: list[str]) -> int:
    """Runs a command line and gives its exit status."""
    # Calling the app itself would swallow the KeyboardInterrupt that names the run's folder.
    command = _command_line()
    try:
        with command.make_context(program, list(arguments)) as context:
            command.invoke(context)
    except typer.Exit as ended:
        return ended.exit_code
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else program
        message = error.format_message()
        lists = " Write a list with commas: 0,2,4." if "extra argument" in message else ""
        explained = f"{message.rstrip('.')}.{lists} See {path} --help."
        raise UserError(explained.replace("?.", "?")) from None
    return 0


def _command_line() -> Any:
    """The app, with `--verbose` on every command, and the check of the platform."""
    program: Any = typer.main.get_command(app)
    verbose = copy.copy(next(option for option in program.params if option.name == "verbose"))
    verbose.expose_value = False
    for name, command in program.commands.items():
        command.params.append(verbose)
        if sys.platform != "linux" and name != "report":
            command.callback = functools.partial(_needs_linux, name)
    return program


def _needs_linux(name: str, /, **flags: object) -> NoReturn:
    raise UserError(
        f"{name} needs Linux, since it reads /proc and cgroups, and this is {sys.platform}. Run it "
        "on the training machine, in WSL or in a container. report works here, on a stored run."
    )
