"""An epoch's index batches, drawn so that prefetching does not change the sampler's results."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from ddp_bench.loader.safety.loader_rules import fixes_order_at_start, sampler_chain


class IndexStream:
    """Hands out the index batches of one epoch.

    A sampler may depend on the training, as one that picks the hardest samples does. So call
    `advance` exactly when the script's own loader would ask its sampler for a batch. `take` draws
    earlier than that only from a sampler that is known to fix its order at its first draw.

    `on_draw(seconds, is_first)` is told what each draw took.
    """

    def __init__(
        self, sampler: Any, iterator: Iterator[Any], on_draw: Callable[[float, bool], None]
    ) -> None:
        self._sampler = sampler
        self._iterator = iterator
        self._on_draw = on_draw
        self.may_draw_ahead = fixes_order_at_start(sampler)
        self.due = 0  # the batches that the script's loader would have drawn by now
        self._drawn = 0  # the batches that we have drawn
        self._most_drawn_early = _harmless_draws(sampler) if self.may_draw_ahead else 0
        self._ready: deque[Any] = deque()
        self._batch_size = self._present_batch_size()

    def advance(self) -> None:
        """Notes that the script's loader would draw a batch now, and draws it unless we already
        have.
        """
        if self.due < self._drawn or self._draw():
            self.due += 1

    def take(self) -> list[Any]:
        """The next index batch in a list, which is empty if none may be drawn or none is left."""
        may_draw_early = 0 < self._drawn < self._most_drawn_early
        if not self._ready and may_draw_early and not self._draw():
            self._most_drawn_early = 0
        return [self._ready.popleft()] if self._ready else []

    @property
    def batch_size_changed(self) -> bool:
        """Whether the script has set another batch size since the draws that were made early."""
        return self._batch_size != self._present_batch_size()

    def put_back(self, batches: list[Any]) -> None:
        """Takes back the batches that were drawn early, to cut them to the present batch size."""
        sampler = self._sampler
        self._batch_size = self._present_batch_size()
        self._most_drawn_early = 0
        if batches:
            rest = itertools.chain.from_iterable(itertools.chain(batches, self._iterator))
            self._iterator = iter(lambda: list(itertools.islice(rest, sampler.batch_size)), [])
            self._drawn -= len(batches)

    def _present_batch_size(self) -> int | None:
        """None for a sampler that does not follow a change of its size in mid-epoch."""
        follows = type(self._sampler) is BatchSampler and not self._sampler.drop_last
        return self._sampler.batch_size if follows else None

    def _draw(self) -> bool:
        """Draws one batch from the sampler, and returns whether there was one."""
        began = time.monotonic()
        try:
            self._ready.append(next(self._iterator))
        except StopIteration:
            return False
        self._on_draw(time.monotonic() - began, not self._drawn)
        self._drawn += 1
        return True


def _harmless_draws(sampler: Any) -> float:
    """How many of an epoch's draws have no effect that the script could see.

    The last one may advance the sampler's generator or count the epoch.
    """
    inner = sampler_chain(sampler)[-1]
    has_effect = getattr(inner, "generator", None) is not None or hasattr(inner, "initial_seed")
    return len(sampler) - 1 if has_effect else math.inf
