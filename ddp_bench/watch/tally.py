"""Adds up the periods of one loader at one setting, in memory that does not grow with the job."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from ddp_bench.monitor.pauses import LEAST_PAUSE_S
from ddp_bench.monitor.periods import Period, unhindered_step_s
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trial import Observation

_RECENT_PERIODS = 120
_RECENT_BATCHES = 600
_KEPT_INTERVALS = 2000
_IN_STEP = 1.15  # ranks whose times for a batch are this close are taken to wait for each other


@dataclass
class RankTally:
    """One rank's sums."""

    batches: int = 0
    samples: int = 0
    wait_s: float = 0.0
    step_s: float = 0.0
    paused_s: float = 0.0
    queued_s: float = 0.0
    cpu_s: float = 0.0  # of the rank and its workers
    first_start_s: float | None = None  # the wait for the loader's very first batch
    later_starts: int = 0
    later_starts_s: float = 0.0
    ended_an_epoch: bool = False
    latest_start: Period | None = None
    recent: deque[Period] = field(default_factory=deque)

    def add(self, period: Period) -> None:
        self.batches += period.batches
        self.samples += period.samples
        self.wait_s += period.wait_s
        self.step_s += period.step_s
        self.paused_s += period.paused_s
        self.queued_s += float(period.queued_s.sum())
        self.cpu_s += period.step_cpu_s + period.receive_cpu_s
        if period.settings.num_workers and len(records := period.records):
            self.cpu_s += float((records["cpu_s"] + records["pool_cpu_s"]).mean()) * period.batches
        self.ended_an_epoch |= period.ends_epoch
        if period.start_s is not None:
            self.latest_start = period
            if period.first_batch:
                self.later_starts += 1
                self.later_starts_s += period.start_s
            else:
                self.first_start_s = period.start_s
        self.recent.append(period)
        batches = sum(kept.batches for kept in self.recent)
        while len(self.recent) > 4 and (
            len(self.recent) > _RECENT_PERIODS or batches > _RECENT_BATCHES
        ):
            batches -= self.recent.popleft().batches

    @property
    def periods(self) -> list[Period]:
        """The recent ones, with the latest epoch's start even if that is older."""
        older = self.latest_start and self.latest_start.began < self.recent[0].began
        return [self.latest_start, *self.recent] if self.latest_start and older else [*self.recent]

    @property
    def start_s(self) -> float | None:
        return self.later_starts_s / self.later_starts if self.later_starts else self.first_start_s

    def long_run_wait_s(self, workers: int) -> float:
        """The wait, with the one-off start weighed as an epoch's start is in a long job."""
        if self.first_start_s is None or self.batches <= 2 * max(workers, 1):
            return self.wait_s
        rest_s = self.wait_s - self.first_start_s
        if self.later_starts:
            return rest_s + self.later_starts_s / self.later_starts
        length = self.batches if self.ended_an_epoch else self.recent[-1].epoch_batches
        share = min(1.0, self.batches / length) if length else 0.0
        burst = max(workers, 1)  # batches that were made during the start
        making_s = min(self.first_start_s, rest_s * burst / (self.batches - burst))
        return rest_s + making_s + share * (self.first_start_s - making_s)


class SettingTally:
    """The sums of all ranks on this node."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks: dict[int, RankTally] = {}
        self.pss_bytes: int | None = None
        self.shm_bytes: int | None = None
        self.nvml_sum, self.nvml_readings = 0.0, 0
        self._histogram = Counter[int]()
        self._pauses: deque[tuple[int, float, float, float]] = deque()  # rank, from, to, seconds
        self._long_waits: deque[tuple[float, float]] = deque(maxlen=_KEPT_INTERVALS)

    def add(self, rank: int, period: Period) -> None:
        self.ranks.setdefault(rank, RankTally()).add(period)
        waits_s, arrived = period.waits_s, period.began + period.arrived_s
        bins = np.rint(20 * np.log10(np.maximum(waits_s * 1e6, 1.0))).astype(int)
        self._histogram.update(bins.tolist())
        for batch in np.flatnonzero(waits_s > LEAST_PAUSE_S / 2):
            if period.first_batch + batch:
                self._long_waits.append((arrived[batch] - waits_s[batch], arrived[batch]))
        for batch in np.flatnonzero(period.pauses_s):
            ended = period.began + period.stepped_s[batch]
            self._pauses.append((rank, arrived[batch], ended, period.pauses_s[batch]))

    def settle_pauses(self, before: float) -> None:
        """Counts as step time those pauses in which a rank was waiting for another rank's data.
        Every rank must have reported its waits up to `before`."""
        waits = np.array(self._long_waits).reshape(-1, 2)
        while self._pauses and (self._pauses[0][2] < before or len(self._pauses) > _KEPT_INTERVALS):
            rank, began, ended, paused_s = self._pauses.popleft()
            overlaps_s = np.minimum(waits[:, 1], ended) - np.maximum(waits[:, 0], began)
            if overlaps_s.max(initial=0.0) > paused_s / 2:
                self.ranks[rank].step_s += paused_s
                self.ranks[rank].paused_s -= paused_s

    @property
    def batches(self) -> int:
        return min(rank.batches for rank in self.ranks.values())

    @property
    def by_rank(self) -> list[list[Period]]:
        return [self.ranks[rank].periods for rank in sorted(self.ranks)]

    def observation(self, world_size: int) -> Observation:
        """`world_size` ranks read the loader. Under --tune only some may have had this setting."""
        ranks = [self.ranks[rank] for rank in sorted(self.ranks)]
        waits_s = np.array([rank.long_run_wait_s(self.settings.num_workers) for rank in ranks])
        seconds = waits_s + [rank.step_s for rank in ranks]
        counts = np.array([rank.batches for rank in ranks])
        if (slowest_s := (seconds / counts).max()) < _IN_STEP * (seconds / counts).min():
            seconds = slowest_s * counts  # what a rank left out, it spent waiting for the others
        rate = float(np.mean([rank.samples for rank in ranks] / seconds)) * world_size
        mean_s, batches = float(seconds.mean()), max(rank.batches for rank in ranks)
        least_step_s = min(rank.step_s for rank in ranks)
        return Observation(
            whole=all(rank.ended_an_epoch for rank in ranks),
            batches=batches,
            samples=max(1, round(sum(rank.samples for rank in ranks) * world_size / len(ranks))),
            seconds=max(rank.wait_s + rank.step_s for rank in ranks),
            steady_batch_s=mean_s / batches,
            start_s=max(rank.start_s or 0.0 for rank in ranks),
            cpu_s=sum(rank.cpu_s for rank in ranks) * world_size / len(ranks),
            epoch_samples=rate * mean_s,
            epoch_s=mean_s,
            wait_s=tuple((waits_s / seconds * mean_s).tolist()),
            step_s=least_step_s * self._own_share_of_step(),
            wait_histogram=dict(self._histogram),
            loader_load=self._loader_load(mean_s / batches),
            pss_bytes=self.pss_bytes,
            shm_bytes=self.shm_bytes,
            nvml_utilization=self.nvml_sum / self.nvml_readings if self.nvml_readings else None,
        )

    def _own_share_of_step(self) -> float:
        """Of the quickest rank's step, the share that was not spent waiting for other ranks."""
        by_rank = self.by_rank
        least_s = min(unhindered_step_s([own], queued=True) for own in by_rank)
        return min(1.0, unhindered_step_s(by_rank, queued=True) / least_s) if least_s else 1.0

    def _loader_load(self, batch_s: float) -> float | None:
        tables = [np.concatenate([period.records for period in own]) for own in self.by_rank]
        making_s = [np.mean(t["end_s"] - t["start_s"] - t["queued_s"]) for t in tables if len(t)]
        if not (making_s and self.settings.num_workers):
            return None
        return min(1.0, float(max(making_s)) / (self.settings.num_workers * batch_s))
