"""What a loader's iterators share: the settings to run with, and the way back from them."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from ddp_bench.data import loaders
from ddp_bench.schema.settings import Settings
from ddp_bench.training.adaptive.checks import DatasetCheck, dataset_snapshot
from ddp_bench.training.adaptive.edits import EditWatch
from ddp_bench.training.adaptive.pool import WorkerPool
from ddp_bench.training.adaptive.seeds import SeededCalls
from ddp_bench.training.adaptive.worker_loop import WorkerSpec
from ddp_bench.training.costs import BatchCosts

_START_WORTH_HIDING = 0.01  # of an epoch


class LoaderControl:
    """Assign to `settings`, and each iterator follows at its next batch. This class and its
    iterators decide nothing, except to go back when workers fail."""

    def __init__(self, loader: loaders.Loader, costs: BatchCosts) -> None:
        self.loader, self.costs = loader, costs
        self.given = self.settings = self.running = loaders.settings_of(loader)
        self.check: DatasetCheck | None = None
        self.stateless = False  # any process makes the same batch from the same indices and seed
        self.keeps_workers = False  # between epochs, though the user's loader does not
        self.starting = False  # some workers have yet to deliver their first batch
        self.sampler_effect: str | None = None  # that drawing further ahead would have
        self.edited_in_epoch = False  # by a script with no workers
        self.before_batch: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Settings, str], None] = lambda failed, problem: None
        self.edits, self.seeded = EditWatch(), SeededCalls()
        self.batch_tensors = 1  # each holds a descriptor while it is in the queue
        self._earlier: list[Settings] = []
        self._idle: WorkerPool | None = None
        self._changes_between_epochs = False

    def poll_check(self, wait: bool = False) -> bool:
        """Begins the check of the dataset if need be, and returns whether it has finished."""
        self.check = self.check or DatasetCheck(self.loader)
        if finished := self.check.finished(wait):
            self.stateless = self.objection() is None
        return finished

    def objection(self) -> str | None:
        """Why the number of workers must stay as the user has it, as a sentence."""
        if self.edited_in_epoch:
            return "The script changes the dataset in mid-epoch, and workers would not see that."
        return self.check.objection() if self.check else None

    def inherit(self, earlier: "LoaderControl") -> None:
        """From the same loader as it was built before. Some scripts build one for every few
        steps, and could not afford a check of each."""
        self.sampler_effect, self.edited_in_epoch = earlier.sampler_effect, earlier.edited_in_epoch
        if earlier.check and earlier.check.structure == dataset_snapshot(self.loader).structure:
            self.check, self.edits, self.seeded = earlier.check, earlier.edits, earlier.seeded
            self.poll_check()

    def confirm_check(self) -> None:
        """Repeats the check if the script has since opened or replaced a part of the dataset.
        Raises RuntimeError if other workers than the user's are no longer safe."""
        if self.settings.num_workers == self.given.num_workers or not self.check:
            return
        if self.check.structure != dataset_snapshot(self.loader).structure:
            self.check = DatasetCheck(self.loader)
            self.poll_check(wait=True)
        if objection := self.objection():
            self.settings = self.given
            raise RuntimeError(objection)

    def now_running(self, settings: Settings) -> None:
        if settings != self.running:
            self._earlier = [*self._earlier[-16:], self.running]
        self.running = settings

    def fail(self, problem: str) -> None:
        """Goes back to the last setting that asked less of the machine."""
        failed = self.settings
        self._earlier = [each for each in self._earlier if _asks_less(each, failed)]
        if self.edited_in_epoch:
            self.settings = self.given
        elif not _asks_less(failed, self.given):
            smaller = [self.running] if _asks_less(self.running, failed) else self._earlier
            self.settings = smaller[-1] if smaller else self.given
        self.on_failure(failed, problem)

    def take_pool(self, base_seed: int, collate_fn: Callable[[Any], Any]) -> WorkerPool:
        """The last epoch's workers if they hold the dataset as it is now, or else an empty pool."""
        loader, pool, self._idle = self.loader, self._idle, None
        dataset = dataset_snapshot(loader)
        if pool and pool.dataset == dataset:
            return pool
        if pool:
            self.keeps_workers, self._changes_between_epochs = False, True
            pool.close()
        batched = loader.batch_sampler is not None
        spec = WorkerSpec(loader.dataset, collate_fn, batched, loader.worker_init_fn, base_seed)
        return WorkerPool(spec, self.context(), dataset, self.check.batch_s if self.check else 0.0)

    @property
    def may_keep_workers(self) -> bool:
        facts = self.check and self.check.facts
        unchanging = facts and not facts.mutating_method and not self._changes_between_epochs
        return bool(self.stateless and unchanging)

    def give_pool(self, pool: WorkerPool, start_share: float) -> None:
        """Takes an epoch's workers back. `start_share` is how much of it went on starting them."""
        worthwhile = self.keeps_workers or start_share > _START_WORTH_HIDING
        if worthwhile and self.may_keep_workers and pool.workers and not self._idle:
            self._idle, self.keeps_workers = pool, True
        else:
            pool.close()

    def close(self) -> None:
        if self._idle:
            self._idle.close()
        self._idle = None

    def context(self) -> Any:
        """A script with no workers may lack the `__main__` guard that other methods need."""
        if not (self.given.num_workers or loaders.asks_for_spawn(self.loader)):
            return multiprocessing.get_context("fork")
        return self.loader.multiprocessing_context or multiprocessing.get_context()


def _asks_less(one: Settings, other: Settings) -> bool:
    sizes = [(s.num_workers, s.queued_batches, s.pin_memory) for s in (one, other)]
    return sizes[0] != sizes[1] and all(a <= b for a, b in zip(*sizes, strict=True))
