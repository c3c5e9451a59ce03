"""One rank of a job. Its methods are all that the engine asks of a rank."""

from ddp_bench.measure.ceiling import time_ceiling
from ddp_bench.measure.observe import observe
from ddp_bench.measure.rank_state import RankState
from ddp_bench.process.heartbeat import Phase
from ddp_bench.safety.describe import describe
from ddp_bench.safety.streams import stream_repeats
from ddp_bench.schema.case import Case
from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.trace import Ceiling, Trace, Window


class Rank(RankState):
    def describe(self, case: Case) -> LoaderSpec:
        state = self.state(case)
        return describe(state.original, state.is_users)

    def observe(self, case: Case, window: Window) -> Trace:
        return observe(self, case, window)

    def time_ceiling(self, case: Case, seconds: float, sample: Window) -> Ceiling:
        return time_ceiling(self, case, seconds, sample)

    def stream_repeats(self, case: Case) -> str | None:
        """Why two workers would each give the whole stream, if they would."""
        self.prepare_workers(self.loader(case))
        tick = self.heartbeat.tick
        return stream_repeats(self.loader(case), self.scratch, lambda: tick(Phase.LOADING))
