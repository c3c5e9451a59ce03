"""Has a timed run's loader make its batches as `run --tune` would."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ddp_bench.base import _compat
from ddp_bench.base.records.trace import Window
from ddp_bench.base.telemetry.limits import memory_available
from ddp_bench.loader.decoded.node import NodeCache
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.resizable.allocator import keep_freed_memory
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.iterator import resizable_iterator

_CACHE_SHARE = 0.25  # the cache may take this share of the free memory; a run fills far less


@contextmanager
def sped_up(loader: loaders.Loader, window: Window) -> Iterator[None]:
    """Gives our copy of a loader the speed-up that the window asks for, if it asks for one."""
    if not window.speed_up:
        yield
        return
    costs = BatchCosts()
    control = LoaderControl(window.settings, costs)
    costs.worker_setups.append(keep_freed_memory)
    _compat.set_iterator_maker(loader, lambda: resizable_iterator(loader, control))
    if window.speed_up != "cache":
        yield
        return
    with closing(NodeCache(str(os.getppid()), int(_CACHE_SHARE * memory_available()))) as cache:
        costs.worker_setups.append(cache.setup)
        yield
