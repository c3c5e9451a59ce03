"""What `ddp-bench run` has received about one loader, from every rank on this node."""

import math
from collections import deque
from dataclasses import replace

import numpy as np
import psutil

from ddp_bench.monitor.messages import Content, LoaderFacts, SettingsChanged, TunerAdvice
from ddp_bench.monitor.periods import Period
from ddp_bench.safety.policy import SafetyPolicy
from ddp_bench.schema.history import LoaderHistory, RatePoint, SettingsChange
from ddp_bench.schema.settings import Settings
from ddp_bench.watch.tally import SettingTally

_MOST_POINTS = 400  # on the plot; beyond it, neighbours are merged
_KEPT_EVENTS = 1000


class LoaderRecord:
    """`origin` is the `time.monotonic()` at which the command started."""

    def __init__(self, name: str, origin: float) -> None:
        self.name, self._origin = name, origin
        self.facts: dict[int, LoaderFacts] = {}  # by rank
        self.tallies: dict[Settings, SettingTally] = {}  # in the order first used
        self.latest: dict[int, Period] = {}  # by rank
        self.advice: TunerAdvice | None = None
        self.changes: deque[SettingsChange] = deque(maxlen=_KEPT_EVENTS)
        self.ranks_by_pid: dict[int, int] = {}
        self._epoch_starts_s: deque[float] = deque(maxlen=_KEPT_EVENTS)
        self._bucket_s = 1.0
        self._buckets = np.zeros((_MOST_POINTS, 3))  # samples, seconds, seconds of waiting

    def add(self, pid: int, content: Content) -> None:
        if isinstance(content, LoaderFacts):
            # Processes with no process group all say 0. A restarted rank takes its old place.
            taken = {rank for other, rank in self.ranks_by_pid.items() if psutil.pid_exists(other)}
            rank = content.rank if content.rank not in taken else max(taken) + 1
            self.facts[self.ranks_by_pid.setdefault(pid, rank)] = content
        elif isinstance(content, Period):
            self._add_period(self.ranks_by_pid[pid], content)
        elif self.ranks_by_pid[pid] == min(self.facts):
            if isinstance(content, TunerAdvice):
                self.advice = content
            elif isinstance(content, SettingsChanged):
                at_s = round(content.at - self._origin, 2)
                change = SettingsChange(at_s=at_s, settings=content.settings, reason=content.reason)
                self.changes.append(change)

    @property
    def current(self) -> SettingTally:
        """The first rank's latest setting."""
        return self.tallies[self.latest[min(self.latest)].settings]

    @property
    def chosen(self) -> SettingTally:
        """The setting that --tune settled on, or else the latest."""
        advised = self.advice and self.tallies.get(self.advice.settings)
        return advised or self.current

    @property
    def first_facts(self) -> LoaderFacts:
        return self.facts[min(self.facts)]

    @property
    def policy(self) -> SafetyPolicy:
        facts = self.facts.values()
        return SafetyPolicy([replace(f.spec, own_settings=f.values.settings()) for f in facts])

    @property
    def trains(self) -> bool:
        return any(period.trains for period in self.latest.values())

    def settle_pauses(self, final: bool) -> None:
        heard_until = math.inf if final else min(period.ended for period in self.latest.values())
        for tally in self.tallies.values():
            tally.settle_pauses(heard_until)

    def history(self) -> LoaderHistory:
        ranks = [rank for tally in self.tallies.values() for rank in tally.ranks.values()]
        current = self.current.ranks.values()
        points = (
            RatePoint(
                at_s=(bucket + 0.5) * self._bucket_s,
                samples_per_s=float(f"{samples / seconds * len(self.latest):.5g}"),
                data_wait=round(wait_s / seconds, 4),
            )
            for bucket, (samples, seconds, wait_s) in enumerate(self._buckets.tolist())
            if seconds > 0
        )
        return LoaderHistory(
            loader=self.name,
            purpose="training" if self.trains else "validation",
            initial_settings=self.first_facts.values.settings(),
            batches=round(sum(rank.batches for rank in ranks) / len(self.latest)),
            paused_s=max(0.0, sum(rank.paused_s for rank in ranks) / len(self.latest)),
            step_core_wait=min(
                1.0, sum(r.queued_s for r in current) / sum(r.step_s for r in current)
            ),
            epoch_starts_s=tuple(self._epoch_starts_s),
            points=tuple(points),
            changes=tuple(self.changes),
        )

    def _add_period(self, rank: int, period: Period) -> None:
        if period.settings not in self.tallies:
            self.tallies[period.settings] = SettingTally(period.settings)
        self.tallies[period.settings].add(rank, period)
        self.latest[rank] = period
        if period.start_s is not None and rank == min(self.facts):
            self._epoch_starts_s.append(round(period.start_s, 4))
        middle_s = (period.began + period.ended) / 2 - self._origin
        while middle_s >= _MOST_POINTS * self._bucket_s:
            merged = self._buckets[0::2] + self._buckets[1::2]
            self._buckets = np.concatenate([merged, np.zeros_like(merged)])
            self._bucket_s *= 2
        self._buckets[int(middle_s / self._bucket_s)] += (
            period.samples,
            period.seconds,
            period.wait_s,
        )
