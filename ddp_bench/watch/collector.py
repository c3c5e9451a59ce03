"""Runs in `ddp-bench run` itself: gathers what the job's processes report, and makes a `Run`."""

import contextlib
import time
from pathlib import Path

import psutil

from ddp_bench.monitor import messages
from ddp_bench.monitor.periods import Period
from ddp_bench.schema.run import Diagnosis, Notice, Recommendation, Run
from ddp_bench.schema.trial import Trial
from ddp_bench.watch.assessment import assess, trial_of
from ddp_bench.watch.loader_record import LoaderRecord
from ddp_bench.watch.node_usage import NodeUsage
from ddp_bench.watch.notices import notices

_Assessment = tuple[Diagnosis | None, Recommendation | None, int | None]


class JobCollector:
    """Reads the messages in `folder`. `origin` is the `time.monotonic()` of the command's start."""

    def __init__(self, folder: Path, origin: float) -> None:
        self._folder, self._origin = folder, origin
        self._records: dict[str, LoaderRecord] = {}
        self._assessments: dict[str, _Assessment] = {}
        self._pids: set[int] = set()
        self.usage = NodeUsage()
        self.steps_reached_at: float | None = None

    def poll(self) -> bool:
        """Reads the new messages. Returns whether there were any periods."""
        active: dict[str, LoaderRecord] = {}
        for message in messages.receive(self._folder):
            if message.loader not in self._records:
                self._records[message.loader] = LoaderRecord(message.loader, self._origin)
            record = self._records[message.loader]
            if isinstance(message.content, messages.StepsReached):
                self.steps_reached_at = self.steps_reached_at or time.monotonic()
            elif isinstance(message.content, Period):
                active[record.name] = record
            self._pids.add(message.pid)
            record.add(message.pid, message.content)
        facts = [facts for record in self._records.values() for facts in record.facts.values()]
        uuids = {known.gpu_uuid for known in facts if known.gpu_uuid}
        self.usage.sample([record.current for record in active.values()], self._pids, uuids)
        return bool(active)

    def wait_for_ranks(self, timeout_s: float) -> None:
        """Under Lightning, the command's own process may end just before the other ranks."""
        deadline = time.monotonic() + timeout_s
        for pid in self._pids:
            with contextlib.suppress(psutil.Error):
                rank = psutil.Process(pid)
                while rank.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)

    def assess(self, final: bool = False) -> None:
        """Renews the diagnoses and recommendations, which takes far longer than the figures."""
        for record in self._loaders():
            record.settle_pauses(final)
            self._assessments[record.name] = assess(record)

    def fill(self, run: Run) -> Run:
        """The run with the figures so far, and the latest diagnoses and recommendations."""
        trials: list[Trial] = []
        warnings: list[Notice] = []
        histories, diagnoses, picks = [], [], []
        for record in self._loaders():
            record.settle_pauses(final=False)
            diagnosis, pick, straggler = self._assessments.get(record.name, (None, None, None))
            for tally in record.tallies.values():
                trial = trial_of(record, tally)
                if diagnosis and tally is record.chosen:
                    found = {"bottleneck": diagnosis.bottleneck, "straggler_rank": straggler}
                    trial = trial.model_copy(update=found)
                trials.append(trial)
            histories.append(history := record.history())
            diagnoses += [diagnosis] if diagnosis else []
            picks += [pick] if pick else []
            warnings += notices(record, history, pick)
        results = {
            "seconds": time.monotonic() - self._origin,
            "trials": tuple(trials),
            "loaders": tuple(histories),
            "diagnoses": tuple(diagnoses),
            "recommendations": tuple(picks),
            "warnings": tuple(warnings),
        }
        return run.model_copy(update=results)

    def _loaders(self) -> list[LoaderRecord]:
        """Those that gave batches, the training ones first."""
        used = (record for record in self._records.values() if record.latest)
        return sorted(used, key=lambda record: not record.trains)
