"""An epoch's index batches, drawn so that the sampler cannot tell how deep our queue is."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ddp_bench.data import loaders
from ddp_bench.training.adaptive.seeds import GlobalRandomState
from ddp_bench.training.adaptive.snapshot import Snapshot, snapshot


class IndexStream:
    """Draws from the sampler when the user's loader would: `own_depth` batches ahead of the loop.

    It draws further ahead only where that has no effect. It would have one if the sampler used a
    global generator as it went, which the training step uses too, or if it kept state that
    outlives a `break`.
    """

    def __init__(self, loader: loaders.Loader, sampler_iter: Iterator[Any], own_depth: int) -> None:
        self._sampler, self._dataset = loaders.index_sampler(loader), loader.dataset
        self._iter: Iterator[Any] | None = sampler_iter
        self._own_depth, self._length = own_depth, loaders.batches_in(loader)
        self._ready: deque[Any] = deque()
        self._drawn = self._delivered = 0
        self._trusted = _draws_only_at_start(self._sampler)
        self._state: Snapshot | None = None
        self._draws_randomly = False
        self._follow_loop()

    def take(self) -> list[Any]:
        """The next index batch, or an empty list if none may be drawn yet or none is left."""
        # The draw that ends an epoch is left until its time: RandomSampler advances its generator.
        if not self._ready and self._drawn + 1 != self._length != self._drawn:
            self._draw()
        return [self._ready.popleft()] if self._ready else []

    def delivered(self) -> None:
        """The loop has been given one more batch."""
        self._delivered += 1
        self._follow_loop()

    def side_effect(self) -> str | None:
        """What drawing further ahead would change, as far as the draws so far have shown."""
        if self._draws_randomly:
            return "the sampler draws from a global random generator as it goes"
        if self._state is not None and self._state != snapshot(self._sampler, skip=self._dataset):
            return "the sampler's state changes as it goes"
        return None

    def _follow_loop(self) -> None:
        while self._iter is not None and self._drawn < self._delivered + self._own_depth:
            self._draw()

    def _draw(self) -> None:
        if self._iter is None:
            return
        watched = not self._trusted and self._drawn and not self._draws_randomly
        before = GlobalRandomState() if watched else None
        try:
            self._ready.append(next(self._iter))
        except StopIteration:
            self._iter = self._state = None
            return
        self._drawn += 1
        if before and before.has_moved() and self._drawn != self._length:
            self._draws_randomly = True
        if self._drawn == 1 and not self._trusted:
            self._state = snapshot(self._sampler, skip=self._dataset)


def _draws_only_at_start(sampler: Any) -> bool:
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        once = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        return once or sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)
