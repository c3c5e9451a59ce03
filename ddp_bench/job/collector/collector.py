"""Runs in `ddp-bench run` itself: gathers what the job's processes report, and makes a `Run`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ddp_bench.base.records.run import Diagnosis, Notice, Recommendation, Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress
from ddp_bench.job.collector.assessment import assess, trial_of
from ddp_bench.job.collector.hangs import HangWatch
from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.collector.node_usage import NodeUsage
from ddp_bench.job.collector.notices import labelled, machine_notices, notices, unseen_ranks
from ddp_bench.job.collector.other_nodes import OtherNodes
from ddp_bench.job.collector.seen_causes import open_wait
from ddp_bench.job.in_rank import messages
from ddp_bench.job.in_rank.periods import Period

_BETWEEN_PERIODS_S = 5.0  # a loader that is in use reports at least this often
_PART = (
    "This is one node's part of a larger job. The run that was stored on the node of rank 0 has "
    "every rank's figures, and the recommendation."
)


class _Assessment(NamedTuple):
    """What was last concluded about one loader."""

    diagnosis: Diagnosis | None = None
    recommendation: Recommendation | None = None
    straggler_rank: int | None = None


class JobCollector:
    """Collects the messages that the job's ranks write into `folder`, by loader.

    `origin` is the `time.monotonic()` of the command's start, and `say` prints a hang's report.
    """

    def __init__(
        self, folder: Path, origin: float, say: Callable[[str], None] = lambda text: None
    ) -> None:
        self._folder = folder
        self._origin = origin
        self._records: dict[str, LoaderRecord] = {}
        self._assessments: dict[str, _Assessment] = {}
        self._pids: set[int] = set()
        self._gpus: set[str] = set()  # on this node
        self.usage = NodeUsage(origin)
        self.others = OtherNodes(folder)
        self.hangs = HangWatch(folder, say)
        self._final = False
        self.steps_reached_at: float | None = None

    def poll(self) -> bool:
        """Reads the new messages. Returns whether there were any periods."""
        active: dict[str, LoaderRecord] = {}
        for message in messages.receive(self._folder):
            record = self._record(message.loader)
            if isinstance(message.content, messages.StepsReached):
                self.steps_reached_at = self.steps_reached_at or time.monotonic()
            elif isinstance(message.content, Period):
                active[record.name] = record
            self._pids.add(message.pid)
            record.add(message.pid, message.content)
            if isinstance(message.content, messages.LoaderFacts) and message.content.gpu_uuid:
                self._gpus.add(message.content.gpu_uuid)
        lately = time.monotonic() - _BETWEEN_PERIODS_S
        in_use = [record for record in self.loaders() if record.heard_at > lately]
        self.usage.sample(in_use, self._pids, self._gpus)
        self.hangs.poll(self._records)
        active |= {record.name: record for record in self.loaders() if open_wait(record)}
        for rank, process, loaders in self.others.news():
            for name, note in loaders.items():
                active[name] = self._record(name)
                active[name].add_note(rank, process, note)
        return bool(active)

    def wait_for_ranks(self, timeout_s: float) -> None:
        """Waits for every rank to end. Under Lightning, the command may end just before they do."""
        deadline = time.monotonic() + timeout_s
        for pid in self._pids:
            with suppress(psutil.Error):
                rank = psutil.Process(pid)
                while rank.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)

    def assess(self, final: bool = False) -> None:
        """Renews the diagnoses and recommendations, which takes far longer than the figures."""
        self._final = final
        for record in self.loaders():
            record.settle_pauses(final)
            found = _Assessment() if self.others.whole_is_at else _Assessment(*assess(record))
            # The time in the step may be a wait for ranks that we know nothing of.
            keeps_up = found.diagnosis and found.diagnosis.bottleneck == "step"
            if keeps_up and self._is_partial(record):
                found = _Assessment()
            self._assessments[record.name] = found

    def fill(self, run: Run) -> Run:
        """The run with the figures so far, and the latest diagnoses and recommendations."""
        trials: list[Trial] = []
        warnings: list[tuple[str, Notice]] = []
        histories = []
        diagnoses = []
        picks = []
        for record in self.loaders():
            record.settle_pauses(final=False)
            diagnosis, pick, straggler = self._assessments.get(record.name, _Assessment())
            for tally in record.tallies.values():
                trial = trial_of(record, tally)
                if diagnosis and tally is record.chosen:
                    found = {"bottleneck": diagnosis.bottleneck, "straggler_rank": straggler}
                    trial = trial.model_copy(update=found)
                if self._is_partial(record):
                    trial = trial.model_copy(update={"step_s": None})
                trials.append(trial)
            history = record.history()
            histories.append(history)
            if diagnosis:
                diagnoses.append(diagnosis)
            if pick:
                picks.append(pick)
            said = notices(record, history, pick, self.others, self._final)
            warnings += ((record.label, notice) for notice in said)
        all_warnings = [*machine_notices(self.loaders()), *labelled(warnings)]
        if self.others.whole_is_at:
            all_warnings = [Notice(kind="part_of_job", message=_PART)]
        caches = (record.cache for record in self._records.values() if record.cache)
        results = {
            "decoded_cache": max(caches, key=lambda use: use.hits + use.misses, default=None),
            "seconds": time.monotonic() - self._origin,
            "trials": tuple(trials),
            "loaders": tuple(histories),
            "diagnoses": tuple(diagnoses),
            "recommendations": tuple(picks),
            "warnings": tuple(all_warnings),
            "memory": tuple(self.usage.memory),
            "job_ranks": max(
                (max(r.first_facts.world_size, len(r.latest)) for r in self.loaders()), default=None
            ),
            "ranks_had_gpus": bool(self._gpus),
        }
        return run.model_copy(update=results)

    def slow_host(self) -> str | None:
        """A line that names the slow rank's host. A stored run holds no host names."""
        for record in self.loaders():
            rank = self._assessments.get(record.name, _Assessment()).straggler_rank
            if rank is not None and len(set(record.nodes.values())) > 1:
                return f"Node {record.nodes[rank]} is {record.facts[rank].spec.place.host}."
        return None

    def _is_partial(self, record: LoaderRecord) -> bool:
        """Whether a training loader has ranks that we have not heard from."""
        return record.trains and bool(unseen_ranks(record, self.others))

    def _record(self, name: str) -> LoaderRecord:
        if name not in self._records:
            self._records[name] = LoaderRecord(name, self._origin)
        return self._records[name]

    def loaders(self) -> list[LoaderRecord]:
        """The loaders that have given batches, the training ones first."""
        used = (record for record in self._records.values() if record.latest)
        return sorted(used, key=lambda record: not record.trains)
