"""One rank of a job. Its methods are all that the engine asks of a rank."""

from ddp_bench.base.process.heartbeat import Phase
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.trace import Ceiling, Trace, Window
from ddp_bench.loader.safety.describe import describe
from ddp_bench.loader.safety.growth import WorkerGrowth, measure_growth
from ddp_bench.loader.safety.streams import stream_repeats
from ddp_bench.trials.measure.ceiling import time_ceiling
from ddp_bench.trials.measure.observe import observe
from ddp_bench.trials.measure.rank_state import RankState


class Rank(RankState):
    """One rank, as the tasks that an executor sends to it see it."""

    def describe(self, case: Case) -> LoaderSpec:
        state = self.state(case)
        return describe(state.original, state.is_users)

    def observe(self, case: Case, window: Window) -> Trace:
        return observe(self, case, window)

    def time_ceiling(self, case: Case, seconds: float, sample: Window) -> Ceiling:
        return time_ceiling(self, case, seconds, sample)

    def worker_growth(self, case: Case, seconds: float) -> WorkerGrowth:
        return measure_growth(self.loader(case), seconds, self.tick)

    def stream_repeats(self, case: Case) -> str | None:
        """Why two workers would each give the whole stream, if they would."""
        self.prepare_workers(self.loader(case))
        tick = self.heartbeat.tick
        return stream_repeats(self.loader(case), self.scratch, lambda: tick(Phase.LOADING))
