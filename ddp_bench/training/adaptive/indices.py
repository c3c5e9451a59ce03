"""An epoch's index batches, drawn so that the sampler cannot tell how deep our queue is."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ddp_bench.data import loaders
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.seeds import GlobalRandomState
from ddp_bench.training.adaptive.snapshot import StateDigest, snapshot

_DRAWS_WATCHED = (2, 6)  # after which the sampler's state is compared with that after the first


class IndexStream:
    """Draws from the sampler when the user's loader would: its own queue's depth ahead of the loop.

    It draws further ahead only where that has no effect. It would have one if the sampler used a
    global generator as it went, which the training step uses too, or if it kept state that
    outlives a `break`. What it finds of that goes into `control.sampler_effect`.
    """

    def __init__(self, control: LoaderControl) -> None:
        self._control, self._sampler = control, loaders.index_sampler(control.loader)
        self._iter: Iterator[Any] | None = iter(self._sampler)
        self._own_depth, self._length = control.given.queued_batches or 2, _length(self._sampler)
        self._ready: deque[Any] = deque()
        self._drawn = self._delivered = 0
        self._trusted = _draws_only_at_start(self._sampler)
        self._state: StateDigest | None = None
        self._follow_loop()

    def take(self) -> list[Any]:
        """The next index batch, or an empty list if none may be drawn yet or none is left."""
        # The draws that end an epoch are left until their time, as they may advance a generator.
        last = self._length is not None and self._drawn + 1 >= self._length
        if not (self._ready or last or self._control.sampler_effect):
            self._draw()
        return [self._ready.popleft()] if self._ready else []

    def delivered(self) -> None:
        """The loop has been given one more batch."""
        self._delivered += 1
        self._follow_loop()

    def _follow_loop(self) -> None:
        while self._iter is not None and self._drawn < self._delivered + self._own_depth:
            self._draw()

    def _draw(self) -> None:
        control = self._control
        if self._iter is None:
            return
        watched = not (self._trusted or control.sampler_effect)
        before = GlobalRandomState() if watched and self._drawn else None
        try:
            self._ready.append(next(self._iter))
        except StopIteration:
            self._iter = None
            return
        self._drawn += 1
        if not watched or (self._length is not None and self._drawn + 1 >= self._length):
            return
        if before and before.has_moved():
            control.sampler_effect = "the sampler draws from a global random generator as it goes"
        elif self._drawn == 1:
            self._state = snapshot(self._sampler, skip=control.loader.dataset)
        elif self._drawn in _DRAWS_WATCHED and self._has_changed():
            control.sampler_effect = "the sampler's state changes as it goes"

    def _has_changed(self) -> bool:
        return self._state != snapshot(self._sampler, skip=self._control.loader.dataset)


def _length(sampler: Any) -> int | None:
    """A custom batch sampler is not asked: counting may be slow, or draw from its generator."""
    with contextlib.suppress(Exception):
        if type(sampler).__module__.split(".")[0] in ("torch", "accelerate", "builtins"):
            return len(sampler)
    return None


def _draws_only_at_start(sampler: Any) -> bool:
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        once = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        return once or sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)
