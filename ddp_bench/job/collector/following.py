"""Follows a running command until it ends, and keeps its stored run up to date."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.injection import why_no_loader
from ddp_bench.base.records.run import Notice, Run
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.machine import this_machine, this_software
from ddp_bench.job.collector.collector import JobCollector
from ddp_bench.job.collector.tensorboard import TensorBoardLog
from ddp_bench.job.in_rank.messages import MATCHED_FILE
from ddp_bench.results.store.runs import RunFolder

_POLL_S = 1.0
# The job may need every core, so saving and diagnosing each get only this share of one.
_SAVING_DUTY = 0.002
_ASSESSING_DUTY = 0.001
_LONGEST_UNSAVED_S = 5.0  # new figures are saved within this time, unless saving is very costly
_FIRST_ASSESSMENT_S = 60.0  # from the first batches to the first diagnosis, which takes about 0.1 s
_EXIT_GRACE_S = 20.0  # from the end of --steps until the command is sent SIGTERM


class JobFollower:
    """Gathers a running command's figures, and saves them as often as little CPU time allows."""

    def __init__(
        self,
        folder: Path,
        origin: float,
        out: Path,
        options: dict[str, Any],
        say: Callable[[str], None],
        tensorboard: Path | None,
    ) -> None:
        self._folder = folder
        self._out = out
        self.collector = JobCollector(folder, origin, say)
        self._run = Run(
            command="run",
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            options=options,
            machine=this_machine(),
            software=this_software(),
            slurm_job_name=os.environ.get("SLURM_JOB_NAME") or None,
        )
        self._log = TensorBoardLog(tensorboard) if tensorboard else None
        self._stored: RunFolder | None = None
        self._save_at = 0.0
        self._assess_at = 0.0
        self.ended_the_command = False  # it went on after --steps, and we sent it SIGTERM

    def follow(self, child: "subprocess.Popen[bytes]", announce: Callable[[Path], None]) -> None:
        """Returns when the command has ended. `announce(folder)` is called at the first save."""
        unsaved = False
        waiter = threading.Thread(target=child.wait, daemon=True)  # wait(timeout) wakes too often
        waiter.start()
        while waiter.is_alive():
            unsaved |= self._poll()
            if unsaved and time.monotonic() > self._save_at:
                announced = self._stored is not None
                with suppress(UserError):  # the disk may have room again later
                    self._save_progress()
                    unsaved = False
                if self._stored and not announced:
                    announce(self._stored.path)
            reached = self.collector.steps_reached_at
            is_overdue = reached and time.monotonic() > reached + _EXIT_GRACE_S
            if is_overdue and not self.ended_the_command:
                child.terminate()
                self.ended_the_command = True
            waiter.join(_POLL_S)

    def conclude(self) -> Run:
        """Gathers the last figures after the command has ended, and returns the complete run."""
        self.collector.wait_for_ranks(timeout_s=3.0)
        self._poll()
        self.collector.usage.close()
        if self._log:
            self._log.close()
        self.collector.assess(final=True)
        run = self.collector.fill(self._run).model_copy(update={"complete": True})
        if not run.trials:
            notice = Notice(kind="no_loader", message=why_no_loader(self._folder))
            if batches := self.collector.hangs.batches:
                message = f"The command ended after batch {batches:,}, too soon for any figures."
                notice = Notice(kind="ended_early", message=message)
            return run.model_copy(update={"warnings": (notice,)})
        if run.options.get("min_workers") and not (self._folder / MATCHED_FILE).exists():
            return run.model_copy(update={"warnings": (_unmatched(run), *run.warnings)})
        return run

    def save(self, run: Run) -> RunFolder:
        """Stores the run, in a folder that is made at the first call."""
        self._stored = self._stored or RunFolder.create(self._out, run)
        self._stored.save(run)
        return self._stored

    def _poll(self) -> bool:
        """Reads the job's new messages, and returns whether any brought new figures."""
        news = self.collector.poll()
        if news and self._log and not self.collector.others.whole_is_at:
            with suppress(OSError):
                self._log.write(self.collector.loaders())
        return news

    def _save_progress(self) -> None:
        """Saves the figures so far, renews the diagnoses if they are due, and plans the next
        save."""
        now = time.monotonic()
        self._assess_at = self._assess_at or now + _FIRST_ASSESSMENT_S
        if now > self._assess_at:
            began_s = time.process_time()
            with suppress(Exception):  # the figures and the hang reports go on without a diagnosis
                self.collector.assess()
            self._assess_at = now + (time.process_time() - began_s) / _ASSESSING_DUTY
        began_s = time.process_time()
        self.save(self.collector.fill(self._run))
        pause_s = (time.process_time() - began_s) / _SAVING_DUTY
        self._save_at = now + max(min(pause_s, _LONGEST_UNSAVED_S - _POLL_S), pause_s / 10)


def _unmatched(run: Run) -> Notice:
    """The warning for a `--min-workers` that applied to no loader."""
    names = ", ".join(history.label or history.loader for history in run.loaders)
    if wanted := run.options.get("loader"):
        cause = f"the command built no loader at {wanted}"
    else:
        cause = "an IterableDataset or a loader with saved state gets workers only if it is named"
    message = f"--min-workers changed nothing: {cause}. Give --loader one of {names}."
    return Notice(kind="min_workers_unused", message=message)
