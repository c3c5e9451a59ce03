"""Advice for a loader that `adaptive` was given, and whose settings it may not change.

Under `run`, the command itself gives this advice, from the figures of all ranks.
"""

from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.online_round import advice
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.process.launchers import ranks_on_node
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.job.in_rank.messages import Suggestion
from ddp_bench.job.in_rank.periods import Period, profile_of_periods, resources_of
from ddp_bench.job.tuner.report import ChangeLog
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy

_LEAST_SECONDS = 1.0  # advice rests on at least this much training,
_LEAST_BATCHES = 8  # and so many batches
_MOST_SECONDS = 30.0  # if even so long a look finds nothing to advise, it looks no more
_IF_IT_BEARS_THEM = "if the dataset can be read by that many workers"


class Adviser:
    """A listener of the loader's monitor. It advises once, when it can predict better settings.

    A job's first second may not be like the rest, so it looks again, each time for twice as long.
    """

    def __init__(self, change_log: ChangeLog, spec: LoaderSpec, max_memory: int | None) -> None:
        self._change_log = change_log
        self._spec = spec
        self._max_memory = max_memory
        self._periods: list[Period] | None = []  # None once it has stopped looking
        self._look_s = _LEAST_SECONDS

    def __call__(self, period: Period) -> None:
        if (periods := self._periods) is None:
            return
        periods.append(period)
        batches = sum(p.batches for p in periods)
        seconds = sum(p.seconds for p in periods)
        if batches >= _LEAST_BATCHES and seconds >= self._look_s:
            has_advised = self._advise(periods, batches, seconds)
            self._periods = None if has_advised or self._look_s > _MOST_SECONDS else []
            self._look_s *= 2

    def _advise(self, periods: list[Period], batches: int, seconds: float) -> bool:
        """Logs better settings if the periods predict any, and returns whether they did."""
        spec = self._spec
        now = periods[-1].settings
        on_node = ranks_on_node() or 1
        resources = resources_of([periods], *cores_per_rank([spec.place] * on_node))
        wait = sum(period.wait_s for period in periods) / seconds
        profile = profile_of_periods([periods])
        reading = JobReading(now, batches, seconds, 0.0, wait, profile, resources)
        budget = MemoryBudget([spec], self._max_memory, on_node)
        policy = SafetyPolicy([spec])
        budget.learn_sizes(periods[-1].batch_bytes, periods[-1].batch_bytes)

        def fits(settings: Settings) -> bool:
            return not (budget.lacks(settings) or policy.objection(settings))

        advised = advice(reading, Space(resources.cores, fixed={**now}), fits)
        if not advised:
            return False
        settings, gain = advised
        condition = _IF_IT_BEARS_THEM if settings.num_workers > now.num_workers else ""
        self._change_log.suggest([Suggestion(settings, gain, condition)])
        return True
