"""Joins the ranks' sums for one loader at one setting into the job's figures."""

from collections import Counter, OrderedDict, deque
from functools import reduce

import numpy as np

from ddp_bench.analysis.estimates.tokens import TokenSums, token_counts
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.tokens import TokenCounts
from ddp_bench.base.records.trial import Observation
from ddp_bench.job.in_rank.periods import LateSteps, Period, unhindered_step_s
from ddp_bench.job.in_rank.rank_tally import RankTally

_KEPT_EVENTS = 8192  # the pauses and long waits that are kept to be matched between ranks
_IN_STEP = 1.15  # ranks whose times for a batch are this close are taken to wait for each other
_PROFILED_RANKS = 16  # a larger job's costs are taken from only so many of its ranks


class SettingTally:
    """Adds up what all ranks measured for one loader at one setting.

    Ranks are matched by their batches' numbers, since nodes share no clock.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks: dict[int, RankTally] = {}
        self.pss_bytes: int | None = None
        self.shm_bytes: int | None = None
        self.nvml_sum = 0.0
        self.nvml_readings = 0
        self._pauses: deque[tuple[int, int, float]] = deque()  # rank, batch, seconds
        self._long_waits_s = OrderedDict[int, float]()  # of any rank, by batch
        self._not_paused_s: dict[int, float] = {}  # by rank: what `settle_pauses` has moved

    def add(self, rank: int, period: Period | LateSteps) -> None:
        """Adds one period of a rank on this node."""
        tally = self.ranks.setdefault(rank, RankTally())
        known = tally.pause_count
        tally.add(period)
        self._take_events(rank, known)

    def replace(self, rank: int, tally: RankTally) -> None:
        """Takes the sums of a rank on another node, which sends all of them each time."""
        known = self.ranks[rank].pause_count if rank in self.ranks else 0
        moved_s = self._not_paused_s.get(rank, 0.0)
        tally.step_s += moved_s
        tally.paused_s -= moved_s
        self.ranks[rank] = tally
        self._take_events(rank, known)

    def forget(self, rank: int) -> None:
        self.ranks.pop(rank, None)
        self._not_paused_s.pop(rank, None)
        self._pauses = deque(pause for pause in self._pauses if pause[0] != rank)

    def settle_pauses(self, before: float) -> None:
        """Counts as step time those pauses in which a rank was waiting for another rank's data.
        Every rank must have reported its waits up to batch number `before`."""
        while self._pauses and (self._pauses[0][1] < before or len(self._pauses) > _KEPT_EVENTS):
            rank, batch, paused_s = self._pauses.popleft()
            tally = self.ranks[rank]
            # A GPU's host may block a step late, and a loop may fetch several batches at once.
            near = range(batch - tally.recent[-1].fetch_batches, batch + 1)
            own_s = sum(wait_s for number, wait_s in tally.long_waits if number in near)
            if sum(self._long_waits_s.get(number, 0.0) for number in near) - own_s > paused_s / 2:
                tally.step_s += paused_s
                tally.paused_s -= paused_s
                self._not_paused_s[rank] = self._not_paused_s.get(rank, 0.0) + paused_s

    @property
    def batches(self) -> int:
        return min(rank.batches for rank in self.ranks.values())

    @property
    def profiled_ranks(self) -> list[int]:
        """All ranks or, of a large job, those that wait most and some of all the others."""
        by_wait = sorted(self.ranks, key=lambda n: -self.ranks[n].wait_s / self.ranks[n].batches)
        half = _PROFILED_RANKS // 2
        stride = max(1, (len(by_wait) - half) // half)
        others = by_wait[half:][::-stride]
        return sorted(by_wait[:half] + others)

    @property
    def by_rank(self) -> list[list[Period]]:
        """The latest periods of each profiled rank."""
        return [self.ranks[rank].periods for rank in self.profiled_ranks]

    def observation(self, world_size: int) -> Observation:
        """Combines the ranks' sums into the figures of the job.

        `world_size` ranks read the loader. Under --tune only some of them may have had this
        setting, and their figures are then scaled up.
        """
        ranks = [self.ranks[rank] for rank in sorted(self.ranks)]
        waits_s = np.array([rank.long_run_wait_s(self.settings.num_workers) for rank in ranks])
        seconds = waits_s + [rank.step_s for rank in ranks]
        counts = np.array([rank.batches for rank in ranks])
        batch_s = seconds / counts
        if batch_s.max() < _IN_STEP * batch_s.min():
            seconds = batch_s.max() * counts  # what a rank left out, it spent waiting for others
        open_s = np.array([rank.open_wait_s for rank in ranks])
        waits_s = waits_s + open_s
        seconds = seconds + open_s.max()  # all ranks wait for the one that hangs
        rate = float(np.mean([rank.samples for rank in ranks] / seconds)) * world_size
        mean_s = float(seconds.mean())
        batches = max(rank.batches for rank in ranks)
        least_step_s = min(rank.step_s for rank in ranks)
        return Observation(
            whole=all(rank.ended_an_epoch for rank in ranks),
            batches=batches,
            samples=max(1, round(sum(rank.samples for rank in ranks) * world_size / len(ranks))),
            seconds=max(rank.wait_s + rank.step_s + rank.open_wait_s for rank in ranks),
            steady_batch_s=mean_s / batches,
            start_s=max(rank.start_s or 0.0 for rank in ranks),
            cpu_s=sum(rank.cpu_s for rank in ranks) * world_size / len(ranks),
            epoch_samples=rate * mean_s,
            epoch_s=mean_s,
            wait_s=tuple((waits_s / seconds * mean_s).tolist()),
            step_s=least_step_s * self._own_share_of_step(),
            wait_histogram=dict(sum((rank.wait_histogram for rank in ranks), Counter[int]())),
            loader_load=self._loader_load(mean_s / batches),
            pss_bytes=self.pss_bytes,
            shm_bytes=self.shm_bytes,
            nvml_utilization=self.nvml_sum / self.nvml_readings if self.nvml_readings else None,
            token_counts=self._token_counts(ranks, world_size),
        )

    def _token_counts(self, ranks: list[RankTally], world_size: int) -> TokenCounts | None:
        sums = reduce(TokenSums.plus, (rank.tokens for rank in ranks))
        if not sums.batches:
            return None
        batches = sum(rank.batches for rank in ranks) * world_size / len(ranks)
        latest = [np.concatenate([p.numbered_records() for p in rank.recent]) for rank in ranks]
        return token_counts(sums, batches, latest, ranks[0].recent[-1].epoch_batches)

    def _own_share_of_step(self) -> float:
        """The share of the quickest rank's step that was not spent waiting for other ranks."""
        by_rank = self.by_rank
        least_s = min(unhindered_step_s([own], queued=True) for own in by_rank)
        return min(1.0, unhindered_step_s(by_rank, queued=True) / least_s) if least_s else 1.0

    def _loader_load(self, batch_s: float) -> float | None:
        """The share of their time in which the busiest rank's workers were making batches."""
        tables = [np.concatenate([period.records for period in own]) for own in self.by_rank]
        making_s = [np.mean(t["end_s"] - t["start_s"] - t["queued_s"]) for t in tables if len(t)]
        if not (making_s and self.settings.num_workers):
            return None
        return min(1.0, float(max(making_s)) / (self.settings.num_workers * batch_s))

    def _take_events(self, rank: int, known_pauses: int) -> None:
        """Takes a rank's new pauses and long waits, for `settle_pauses` to match."""
        tally = self.ranks[rank]
        waits_s = self._long_waits_s
        if (new := tally.pause_count - known_pauses) > 0:
            self._pauses += ((rank, *pause) for pause in list(tally.pauses)[-new:])
        for batch, wait_s in tally.long_waits:
            waits_s[batch] = max(wait_s, waits_s.get(batch, 0.0))
        while len(waits_s) > _KEPT_EVENTS:
            waits_s.popitem(last=False)
