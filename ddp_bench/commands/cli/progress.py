"""Progress on stderr: one live line on a terminal, and a few plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddp_bench.base.records.progress import Listener, Progress
from ddp_bench.commands.cli.streams import say
from ddp_bench.results.reports import escape

LOG_EVERY_S = 15.0


@contextmanager
def watching() -> Iterator[Listener]:
    """Yields a listener that shows progress in the way that suits stderr."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_interactive:
        yield log_listener()
        return
    # No refresh thread: it would take time from the ranks, and under torchrun this process forks.
    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def listen(progress: Progress) -> None:
        # Text, unlike a string, is never read as markup.
        if progress.notable:
            console.print(Text(escape.line(progress.doing)))
        else:
            live.start()  # not before, so that ranks with nothing to say leave the screen alone
            live.update(Text(_line(progress), no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        yield listen
    finally:
        live.stop()


def log_listener(clock: Callable[[], float] = time.monotonic) -> Listener:
    """A listener that prints each notable event, and any other at most every `LOG_EVERY_S`."""
    due = clock()

    def listen(progress: Progress) -> None:
        nonlocal due
        if progress.notable:
            say(_line(progress))
        elif clock() >= due:
            say(_line(progress))
            due = clock() + LOG_EVERY_S

    return listen


def _line(progress: Progress) -> str:
    if progress.seconds_left is None:
        return escape.line(progress.doing)
    minutes, seconds = divmod(max(round(progress.seconds_left), 0), 60)
    return f"[about {minutes}:{seconds:02} left] {escape.line(progress.doing)}"
