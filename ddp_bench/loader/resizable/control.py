"""What a tuner shares with a loader's iterators: the settings, and the fallback if workers fail."""

from collections.abc import Callable

from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.safety.live_check import DatasetCheck
from ddp_bench.loader.safety.policy import why_workers_fixed


class LoaderControl:
    """Assign to `settings`, and each iterator follows at its next batch, as far as `allowed`. It
    outlives a loader that the script builds again, and holds nothing of the loader's."""

    def __init__(self, given: Settings, costs: BatchCosts) -> None:
        self.given = self.settings = self.running = given
        self.costs = costs
        self.reuses_memory = True  # workers keep the buffers that their batches travel in
        self.check: DatasetCheck | None = None
        self.check_wanted = False  # an iterator then runs it before its next batch
        self.before_batch: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Settings, str], None] = lambda failed, problem: None
        self._earlier: list[Settings] = []

        # What the iterators have seen.
        self.why_workers_fixed: str | None = None
        self.may_draw_ahead = False  # of the script's own queue
        self.starting = False  # some workers have yet to deliver their first batch
        self.start_method = "fork"
        self.start_cpu_s: float | None = None  # of one worker
        self.batch_tensors = 1  # each holds a descriptor while it is in the queue

    @property
    def objection(self) -> str | None:
        """Why the workers must stay as the script has them, as a sentence."""
        return self.why_workers_fixed or (
            why_workers_fixed(self.check.facts) if self.check else None
        )

    @property
    def stateless(self) -> bool:
        """Whether any process is known to make the same batch from the same indices and seed."""
        return bool(self.check and not self.objection)

    def allowed(self) -> Settings:
        """`settings`, with the script's own workers unless the dataset is stateless."""
        if self.stateless:
            return self.settings
        return self.given.model_copy(update={"pin_memory": self.settings.pin_memory})

    def now_running(self, settings: Settings) -> None:
        if settings != self.running:
            self._earlier = [*self._earlier[-16:], self.running]
        self.running = settings

    def fail(self, problem: str) -> None:
        """Goes back to the last setting that asked less of the machine, or else the script's."""
        failed = self.settings
        self._earlier = [each for each in (*self._earlier, self.running) if asks_less(each, failed)]
        self.settings = self._earlier[-1] if self._earlier and self.stateless else self.given
        if self.settings != failed:
            self.on_failure(failed, problem)

    def fix_workers(self, reason: str) -> None:
        """Keeps the script's own number of workers from now on."""
        self.why_workers_fixed = self.why_workers_fixed or reason
        self.fail(reason)


def asks_less(one: Settings, other: Settings) -> bool:
    sizes = [(s.num_workers, s.queued_batches, s.pin_memory) for s in (one, other)]
    return sizes[0] != sizes[1] and all(a <= b for a, b in zip(*sizes, strict=True))
