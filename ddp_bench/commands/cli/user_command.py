"""The user's own launch line, after `--`, for `compare` and `audit`."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ddp_bench.base.errors import UserError

_KEY = "user_command"

LoaderFlag = Annotated[
    str | None,
    typer.Option(
        "--loader", metavar="FILE:LINE", help="Which of the command's loaders is the training one."
    ),
]


class WithCommand(TyperCommand):
    """A subcommand that takes the user's launch line after `--`, apart from its own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.meta[_KEY] = args[:split], args[split + 1 :]
            if not ctx.meta[_KEY]:
                raise UserError("Nothing follows --: add the command, such as python train.py.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


def user_command(context: typer.Context) -> list[str]:
    """The words after `--`; empty if there were none."""
    return list(context.meta.get(_KEY, ()))
