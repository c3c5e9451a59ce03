"""The monitor of a loader under `ddp-bench run`, which sends all that it sees to that command."""

from __future__ import annotations

import atexit
import dataclasses
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Subset

from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.job.in_rank import messages
from ddp_bench.job.in_rank.activity import ACTIVITY
from ddp_bench.job.in_rank.messages import LoaderFacts, Suggestion
from ddp_bench.job.in_rank.monitor import LoaderMonitor, batch_size_of
from ddp_bench.job.in_rank.periods import LateSteps, Period, SettingsValues
from ddp_bench.job.in_rank.progress import progress_cells
from ddp_bench.job.in_rank.rank_stacks import RankStacks
from ddp_bench.loader.hooks import interception
from ddp_bench.loader.inspection.ranks import rank_and_world_size
from ddp_bench.loader.safety.inspection import inspect_loader
from ddp_bench.loader.safety.state import DatasetState

if TYPE_CHECKING:
    from ddp_bench.base.records.history import CacheUse
    from ddp_bench.base.records.settings import Settings

_CHECKED_BATCH = 2  # by then a dataset has opened what it opens on first use


class ReportingMonitor(LoaderMonitor):
    """A monitor that sends its periods to `run`, and ends the process after `--steps` batches."""

    def __init__(
        self, name: str, tell_others: Callable[[str, LoaderFacts, Period | LateSteps], None]
    ) -> None:
        super().__init__(name)
        self._tell_others = tell_others
        self._folder = exchange_folder()
        self._collector = int(os.environ["DDP_BENCH_PID"])
        self.step_limit = int(os.environ.get("DDP_BENCH_STEPS") or 0)
        self._facts: LoaderFacts | None = None
        self._sent_facts: LoaderFacts | None = None
        self._late: LateSteps | None = None
        self._unchecked: Callable[[], interception.Loader | None] = lambda: None
        self.progress, self.stacks = progress_cells(self._folder, name), RankStacks(self.costs)
        self.listeners.append(self._send_period)
        atexit.register(self._close_at_exit)
        # Processes that multiprocessing starts leave without running atexit.
        multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def settings_changed(self, settings: Settings, reason: str) -> None:
        super().settings_changed(settings, reason)
        self.safely(self._send, messages.SettingsChanged(time.monotonic(), settings, reason))

    def recommend(
        self, settings: Settings | None, note: str | None, suggestions: tuple[Suggestion, ...]
    ) -> None:
        self.safely(self._send, messages.TunerAdvice(settings, note, suggestions))

    def cache_used(self, use: CacheUse) -> None:
        self._send(messages.CacheUsed(use))

    def _end_process(self) -> None:
        self._send(messages.StepsReached())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the other ranks need this one's last all-reduce
        super()._end_process()

    def describe(self, loader: interception.Loader) -> None:
        """Gathers the loader's facts at each `iter`, to be sent with the next message."""
        self._send_late_steps()
        if self.stacks:
            self.stacks.has_own_code = type(loader).__iter__ is not DataLoader.__iter__
        if self.stacks and loader.num_workers:
            self.stacks.expect_workers()
        if not self._facts:  # what the script set first; a rebuilt loader is not looked into again
            self._spec = inspect_loader(loader, this_rank())
            self._own = SettingsValues.of(loader)
            if not (loader.num_workers or self._spec.stream):
                self._unchecked = weakref.ref(loader)
        dataset = loader.dataset.dataset if isinstance(loader.dataset, Subset) else loader.dataset
        self._facts = LoaderFacts(
            *rank_and_world_size(),
            spec=self._spec,
            gpu_uuid=self._sent_facts.gpu_uuid if self._sent_facts else None,
            dataset=type(dataset).__name__,
            values=self._own,
            batch_size=batch_size_of(loader),
            in_background=False,
            framework=interception.NAMES.framework(self.name),
        )

    def waiting_for(self, call: Callable[[], Any], token: object) -> Any:
        """Makes the call, and once also checks whether making a batch changes the dataset.

        That is done only for a loader with no workers, which are then not advised. The dataset is
        held only for as long as that one call.
        """
        loader = self._unchecked() if token and self.log.batches == _CHECKED_BATCH else None
        if loader is None:
            return super().waiting_for(call, token)
        self._unchecked = lambda: None
        state = self.safely(DatasetState, loader.dataset, loader.collate_fn)
        batch = super().waiting_for(call, token)
        if state and self._facts and (part := self.safely(state.first_change)):
            facts = dataclasses.replace(self._spec.facts, changes_itself=part)
            self._spec = dataclasses.replace(self._spec, facts=facts)
            self._facts = dataclasses.replace(self._facts, spec=self._spec)
        return batch

    def _send_period(self, period: Period) -> None:
        self._send(
            dataclasses.replace(period, stacks=self.stacks.take(period) if self.stacks else None)
        )

    def end_epoch(self, token: object, exhausted: bool) -> None:
        """Closes the epoch, and begins to count any optimizer steps that follow its last batch."""
        is_current = token is self.current
        super().end_epoch(token, exhausted)
        if is_current and exhausted and self.log.optimizes:
            ACTIVITY.late = self._late = LateSteps(self.settings, time.monotonic())

    def _send_late_steps(self) -> None:
        late = self._late
        self._late = None
        if late and late.steps:
            self._send(dataclasses.replace(late))

    def _send(self, content: messages.Content) -> None:
        """Sends a message to `run`, after the loader's facts if those have changed."""
        os.kill(self._collector, 0)  # raises if nobody is left to read the files
        if (self._folder / "closed").exists():
            self.on = False  # `run` has said why
            return
        facts = self._facts
        assert facts
        if isinstance(content, Period):
            in_background = threading.current_thread() is not threading.main_thread()
            label = interception.NAMES.label(self.name)
            uuid = facts.gpu_uuid or _gpu_uuid()
            facts = dataclasses.replace(
                facts, gpu_uuid=uuid, in_background=in_background, label=label
            )
        if facts != self._sent_facts:
            messages.send(self._folder, self.name, facts)
        self._facts = self._sent_facts = facts
        messages.send(self._folder, self.name, content)
        if isinstance(content, Period | LateSteps):
            self._tell_others(self.name, facts, content)

    def flush(self) -> None:
        """Sends the steps that have ended, unless another thread may be adding to them."""
        if self.current and self._facts and not self._facts.in_background:
            self.close_period()
        self.safely(self._send_late_steps)

    def _close_at_exit(self) -> None:
        self.safely(self._send_late_steps)
        if self.current:
            self.safely(self.end_epoch, self.current, False)


def _gpu_uuid() -> str | None:
    """The GPU that holds most of this process's tensors. Many scripts set no current device."""
    if not torch.cuda.is_initialized():
        return None
    device = torch.cuda.current_device()
    with suppress_in_script(RuntimeError):  # a pluggable allocator keeps no statistics
        device = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"
