"""What `ddp-bench run` has received about one loader, from every rank."""

import math
import time
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import psutil

from ddp_bench.base.records.history import CacheUse, LoaderHistory, RatePoint, SettingsChange
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.stacks import Stuck
from ddp_bench.job.collector.memory_growth import MemoryGrowth
from ddp_bench.job.collector.tally import SettingTally
from ddp_bench.job.in_rank.messages import (
    CacheUsed,
    Content,
    LoaderFacts,
    LoaderNote,
    SettingsChanged,
    TunerAdvice,
)
from ddp_bench.job.in_rank.periods import LateSteps, Period
from ddp_bench.job.in_rank.rank_tally import RankTally
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy

LEAST_BATCHES = 8  # the fewest batches from which a diagnosis or a recommendation is made
_MOST_POINTS = 400  # the points on the plot of the rate; beyond that, neighbours are merged
_KEPT_EVENTS = 1000  # the latest changes of setting, and epoch starts, that are kept


class LoaderRecord:
    """The figures, settings and events of one loader, over all ranks.

    `origin` is the `time.monotonic()` at which the command started.
    """

    def __init__(self, name: str, origin: float) -> None:
        self.name = name
        self._origin = origin
        self.facts: dict[int, LoaderFacts] = {}  # by rank
        self.tallies: dict[Settings, SettingTally] = {}  # in the order first used
        self.latest: dict[int, Period] = {}  # by rank
        self.advice: TunerAdvice | None = None
        self.changes: deque[SettingsChange] = deque(maxlen=_KEPT_EVENTS)
        self.ranks_by_pid: dict[int, int] = {}
        self._processes: dict[int, str] = {}  # of the ranks that are under another `run`
        self.worker_pids: set[int] = set()  # on this node
        self.worker_peak_bytes = 0  # of the memory that a worker does not share
        self.cache: CacheUse | None = None
        self.memory_growth = MemoryGrowth()
        self.stuck: dict[int, Stuck | None] = {}  # by rank, for a batch that has not come
        self.other_load: str | None = None  # a sentence, if other programs kept the cores busy
        self.uneven_ranks: str | None = None  # a sentence, if a rank ran out before the others
        self.heard_at = 0.0  # time.monotonic() of the latest period from this node
        self._epoch_starts_s = defaultdict[int, deque[float]](lambda: deque(maxlen=_KEPT_EVENTS))
        # The plot's points. Each bucket of time holds the samples, and the seconds in all, spent
        # waiting and spent paused.
        self._bucket_s = 1.0
        self._buckets = np.zeros((_MOST_POINTS, 4))

    def add(self, pid: int, content: Content) -> None:
        """Takes one message about this loader from the process `pid`, on this node."""
        if isinstance(content, LoaderFacts):
            self._add_rank(pid, content)
            return
        rank = self.ranks_by_pid[pid]
        if rank not in self.facts:
            return  # a late message from a rank that the job no longer has
        if isinstance(content, Period):
            self._add_period(rank, content)
        elif isinstance(content, CacheUsed):
            self.cache = content.use
        elif isinstance(content, LateSteps):
            tally = self.tallies.get(content.values.settings())
            if tally and rank in tally.ranks:
                tally.add(rank, content)
        elif rank == min(self.facts):  # all tuners make the same changes, so one speaks for them
            if isinstance(content, TunerAdvice):
                self.advice = content
            elif isinstance(content, SettingsChanged):
                at_s = round(content.at - self._origin, 2)
                change = SettingsChange(at_s=at_s, settings=content.settings, reason=content.reason)
                self.changes.append(change)

    def _add_rank(self, pid: int, facts: LoaderFacts) -> None:
        # Processes with no process group all say 0. A restarted rank takes its old place.
        taken = {rank for other, rank in self.ranks_by_pid.items() if psutil.pid_exists(other)}
        rank = facts.rank if facts.rank not in taken else max(taken) + 1
        rank = self.ranks_by_pid.setdefault(pid, rank)
        if rank in self.facts and self.facts[rank].world_size > facts.world_size:
            for gone in [number for number in self.facts if number >= facts.world_size]:
                self._forget(gone)  # an elastic job has shrunk
        self.facts[rank] = facts

    def add_note(self, rank: int, process: str, note: LoaderNote) -> None:
        """Takes the sums of a rank under another `run`.

        A restarted rank's replace its earlier ones.
        """
        if self._processes.get(rank) != process:
            self._forget(rank)
        self._processes[rank] = process
        self.facts[rank] = note.facts
        for values, new in note.tallies.items():
            tally = self._tally(values.settings())
            old = tally.ranks.get(rank) or RankTally()
            tally.replace(rank, new)
            self.latest[rank] = new.recent[-1]
            wait_s = new.wait_s - old.wait_s
            seconds = wait_s + new.step_s - old.step_s
            self._plot(time.monotonic() - seconds / 2, new.samples - old.samples, seconds, wait_s)

    def set_open_wait(self, pid: int, seconds: float, stuck: Stuck | None) -> None:
        """Notes how long a rank has waited for a batch that has not come; 0 if it is not
        waiting."""
        if (rank := self.ranks_by_pid.get(pid, -1)) in self.latest:
            for tally in self.tallies.values():
                if rank in tally.ranks:
                    is_current = tally.settings == self.latest[rank].settings
                    tally.ranks[rank].open_wait_s = seconds if is_current else 0.0
            self.stuck[rank] = stuck

    @property
    def label(self) -> str:
        """The loader's name as reports show it."""
        label = self.first_facts.label if self.facts else None
        return label or self.name

    @property
    def longest_wait_s(self) -> float:
        ranks = (rank for tally in self.tallies.values() for rank in tally.ranks.values())
        return max((rank.longest_wait_s for rank in ranks), default=0.0)

    @property
    def nodes(self) -> dict[int, int]:
        """Each rank's node: the launcher's number for it, or our own if those do not tell them
        apart.
        """
        places = {rank: self.facts[rank].spec.place for rank in sorted(self.facts)}
        keys = list(dict.fromkeys((place.host, place.node) for place in places.values()))
        numbered = len({node for _, node in keys}) == len(keys)
        numbers = {key: key[1] if numbered else order for order, key in enumerate(keys)}
        return {rank: numbers[place.host, place.node] for rank, place in places.items()}

    @property
    def current(self) -> SettingTally:
        """The tally of the first rank's latest setting."""
        return self.tallies[self.latest[min(self.latest)].settings]

    @property
    def chosen(self) -> SettingTally:
        """The setting that --tune settled on, or else the latest that ran long enough to judge."""
        advised = (
            self.tallies.get(self.advice.settings) if self.advice and self.advice.settings else None
        )
        known = filter(None, [advised, self.current, *reversed(self.tallies.values())])
        return next((tally for tally in known if tally.batches >= LEAST_BATCHES), self.current)

    @property
    def first_facts(self) -> LoaderFacts:
        return self.facts[min(self.facts)]

    @property
    def policy(self) -> SafetyPolicy:
        """The rules on which settings are safe for this loader."""
        facts = self.facts.values()
        return SafetyPolicy([replace(f.spec, own_settings=f.values.settings()) for f in facts])

    def memory_budget(self) -> MemoryBudget:
        """The budget that advice must keep, with the sizes of this loader's batches and workers."""
        budget = MemoryBudget([facts.spec for facts in self.facts.values()])
        batch_bytes = max(period.batch_bytes for period in self.latest.values())
        budget.learn_sizes(batch_bytes, batch_bytes, self.worker_peak_bytes)
        return budget

    @property
    def trains(self) -> bool:
        return any(period.trains for period in self.latest.values())

    def settle_pauses(self, final: bool) -> None:
        """Decides what the pauses were, up to the batch that every rank has reported."""
        batches = (period.first_batch + period.batches for period in self.latest.values())
        heard_until = math.inf if final else min(batches)
        for tally in self.tallies.values():
            tally.settle_pauses(heard_until)

    def history(self) -> LoaderHistory:
        """The loader's course over the job, as it is stored in the run."""
        ranks = [rank for tally in self.tallies.values() for rank in tally.ranks.values()]
        current = self.current.ranks.values()
        growth = self.memory_growth.found
        points = (
            RatePoint(
                at_s=(bucket + 0.5) * self._bucket_s,
                samples_per_s=float(f"{samples / seconds * len(self.latest):.5g}"),
                data_wait=round(wait_s / seconds, 4),
                paused_s=round(paused_s / len(self.latest), 3),
            )
            for bucket, (samples, seconds, wait_s, paused_s) in enumerate(self._buckets.tolist())
            if seconds > 0
        )
        return LoaderHistory(
            loader=self.name,
            label=self.label,
            framework=self.first_facts.framework,
            purpose="training" if self.trains else "validation",
            initial_settings=self.first_facts.values.settings(),
            batches=round(sum(rank.batches for rank in ranks) / len(self.latest)),
            paused_s=max(0.0, sum(rank.paused_s for rank in ranks) / len(self.latest)),
            step_core_wait=min(
                1.0, sum(r.queued_s for r in current) / sum(r.step_s for r in current)
            ),
            epoch_starts_s=tuple(self._epoch_starts_s[min(self._epoch_starts_s, default=0)]),
            worker_growth_bytes_per_s=growth.bytes_per_s if growth else None,
            points=tuple(points),
            changes=tuple(self.changes),
            ranks=tuple(sorted(self.latest)),
            nodes=tuple(node for rank, node in self.nodes.items() if rank in self.latest),
        )

    def _tally(self, settings: Settings) -> SettingTally:
        if settings not in self.tallies:
            self.tallies[settings] = SettingTally(settings)
        return self.tallies[settings]

    def _forget(self, rank: int) -> None:
        self.facts.pop(rank, None)
        if self.latest.pop(rank, None):
            for tally in self.tallies.values():
                tally.forget(rank)
            self.tallies = {key: tally for key, tally in self.tallies.items() if tally.ranks}

    def _add_period(self, rank: int, period: Period) -> None:
        self._tally(period.settings).add(rank, period)
        self.latest[rank], self.heard_at = period, time.monotonic()
        if period.stacks:
            self.worker_pids |= period.stacks.worker_pids
            self.worker_peak_bytes = max(self.worker_peak_bytes, period.stacks.workers.peak_bytes)
        if period.start_s is not None:
            self._epoch_starts_s[rank].append(round(period.start_s, 4))
        self._plot(
            (period.began + period.ended) / 2,
            period.samples,
            period.seconds,
            period.wait_s,
            float(period.pauses_s.sum()),
        )

    def _plot(
        self, at: float, samples: int, seconds: float, wait_s: float, paused_s: float = 0.0
    ) -> None:
        """Adds a stretch to the plot, and halves the plot's resolution when it is full."""
        at_s = max(0.0, at - self._origin)
        while at_s >= _MOST_POINTS * self._bucket_s:
            merged = self._buckets[0::2] + self._buckets[1::2]
            self._buckets = np.concatenate([merged, np.zeros_like(merged)])
            self._bucket_s *= 2
        self._buckets[int(at_s / self._bucket_s)] += samples, seconds, wait_s, paused_s
