"""An epoch's index batches, drawn so that prefetching does not change the sampler's results."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from ddp_bench.loader.safety.loader_rules import fixes_order_at_start, sampler_chain


class IndexStream:
    """Call `advance` whenever the script's loader would ask its sampler for a batch.

    `take` draws earlier than that only from a sampler that fixes its order at its first draw.
    `drew(seconds, is_first)` is told what each draw took.
    """

    def __init__(
        self, sampler: Any, iterator: Iterator[Any], drew: Callable[[float, bool], None]
    ) -> None:
        self._sampler, self._iterator, self._drew = sampler, iterator, drew
        self.may_draw_ahead = fixes_order_at_start(sampler)
        self._ready: deque[Any] = deque()
        self.due = self._drawn = 0  # batches that the script's loader would have drawn, and we have
        self._most_drawn = 0 if not self.may_draw_ahead else _drawn_without_effect(sampler)
        self._batch_size = self._present_batch_size()

    def advance(self) -> None:
        if self.due < self._drawn or self._draw():
            self.due += 1

    def take(self) -> list[Any]:
        """The next index batch, or an empty list if none may be drawn yet or none is left."""
        if not self._ready and 0 < self._drawn < self._most_drawn and not self._draw():
            self._most_drawn = 0
        return [self._ready.popleft()] if self._ready else []

    @property
    def is_resized(self) -> bool:
        """Whether the script has set another batch size since the draws that were made early."""
        return self._batch_size != self._present_batch_size()

    def put_back(self, batches: list[Any]) -> None:
        """Takes back the batches beyond `due`, to cut them to the present size."""
        sampler, self._batch_size = self._sampler, self._present_batch_size()
        self._most_drawn = 0
        if batches:
            rest = itertools.chain.from_iterable(itertools.chain(batches, self._iterator))
            self._iterator = iter(lambda: list(itertools.islice(rest, sampler.batch_size)), [])
            self._drawn -= len(batches)

    def _present_batch_size(self) -> int | None:
        follows = type(self._sampler) is BatchSampler and not self._sampler.drop_last
        return self._sampler.batch_size if follows else None

    def _draw(self) -> bool:
        began = time.monotonic()
        try:
            self._ready.append(next(self._iterator))
        except StopIteration:
            return False
        self._drew(time.monotonic() - began, not self._drawn)
        self._drawn += 1
        return True


def _drawn_without_effect(sampler: Any) -> float:
    """An epoch's last draw may advance a generator or count the epoch, so it is not made early."""
    inner = sampler_chain(sampler)[-1]
    has_effect = getattr(inner, "generator", None) is not None or hasattr(inner, "initial_seed")
    return len(sampler) - 1 if has_effect else float("inf")
