"""`ddp-bench run`: watches the loaders of an unmodified command.

The command is started first, and all that is slow to import is imported while it starts.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.foreground import foreground
from ddp_bench.base.process.injection import command_environment
from ddp_bench.base.records.secrets import masked
from ddp_bench.base.suppression import suppress

if TYPE_CHECKING:
    from ddp_bench.base.records.run import Run

_LOG = logging.getLogger(__name__)


def watch_command(
    command: Sequence[str],
    *,
    out: Path,
    tune: bool,
    steps: int | None,
    min_workers: int | None,
    loader: str | None,
    decoded_cache: int | None,
    tensorboard: Path | None,
    say: Callable[[str], None],
    show: Callable[["Run"], None],
) -> int:
    """Runs the command while watching it, and then shows and stores the run.

    It returns the command's exit status, which is negative for a signal. Once the command has
    started, no fault of ours changes that status. `say` prints a line, and `show` prints the
    answer.
    """
    _check_writable(out, "--out")
    if tensorboard:
        _check_writable(tensorboard, "--tensorboard")
        if not find_spec("tensorboard"):
            raise UserError(
                "--tensorboard needs TensorBoard: pip install 'ddp-bench[tensorboard]'."
            )
    if loader and not min_workers:
        raise UserError("--loader chooses the loader for --min-workers: add --min-workers N.")
    if decoded_cache is not None:
        from ddp_bench.loader.decoded.node import check_size

        if not tune:
            raise UserError("--decoded-cache changes how batches are made: add --tune.")
        check_size(decoded_cache, "--decoded-cache")
    with tempfile.TemporaryDirectory(prefix="ddp-bench-run-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        origin = time.monotonic()
        environment = command_environment("tune" if tune else "watch", folder)
        environment |= {
            "DDP_BENCH_PID": str(os.getpid()),
            "DDP_BENCH_OUT": str(out.absolute()),
            "DDP_BENCH_STEPS": str(steps or ""),
            "DDP_BENCH_MIN_WORKERS": str(min_workers or ""),
            "DDP_BENCH_LOADER": loader or "",
            "DDP_BENCH_DECODED_CACHE": str(decoded_cache or ""),
        }
        options: dict[str, object] = {
            "tune": tune,
            "steps": steps,
            "min_workers": min_workers,
            "loader": loader,
            "decoded_cache": decoded_cache,
            "command": masked(command),
        }
        follower = None
        with foreground(command, environment) as child:
            try:
                from ddp_bench.job.collector.following import JobFollower

                follower = JobFollower(folder, origin, out, options, say, tensorboard)
                follower.follow(child, lambda path: say(f"ddp-bench: watching; storing in {path}"))
            except Exception as error:
                follower = None
                _report(error, "stopped watching", say)
                # This file tells the ranks that nobody reads their reports any more.
                with suppress(OSError):
                    (folder / "closed").touch()
        if follower is None:
            return child.returncode
        try:
            from ddp_bench.results.reports.watched import part_of_job

            run = follower.conclude()
            if where := follower.collector.others.whole_is_at:
                say(f"ddp-bench: {part_of_job(run)} The whole job's figures are on {where}.")
            else:
                show(run)
            if host := follower.collector.slow_host():
                say(host)
            if run.trials:
                stored = follower.save(run)
                from ddp_bench.results.reports.html import render_html

                stored.save_page(render_html)
                say(f"Details and plots: {stored.path / 'report.html'}")
        except Exception as error:
            _report(error, "could not finish its report", say)
        return 0 if follower.ended_the_command else child.returncode


def _check_writable(out: Path, flag: str) -> None:
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(
            f"Cannot store results in {out}: {existing} is not a folder that can be written. "
            f"Name another with {flag}."
        )


def _report(error: Exception, what: str, say: Callable[[str], None]) -> None:
    """Tells the user of a fault of ours, which has not reached their command."""
    _LOG.debug("The fault was:", exc_info=error)
    say(f"ddp-bench: {what} ({type(error).__name__}: {error}). The command is not affected.")
