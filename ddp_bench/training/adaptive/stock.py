"""For loaders that keep torch's own iterator: only their prefetching is changed."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from ddp_bench import _compat
from ddp_bench.data import loaders, wrappers
from ddp_bench.training.adaptive.control import LoaderControl


def why_untuned(loader: loaders.Loader) -> str | None:
    """Why nothing about the loader can be changed, as a line to log."""
    reason = _why_opaque(loader)
    return reason and f"Its settings stay as they are. {reason}"


def _why_opaque(loader: loaders.Loader) -> str | None:
    context = loader.multiprocessing_context
    if _compat.has_own_iterator(loader) or hasattr(loader, "state_dict"):
        return (
            f"{type(loader).__name__} has an iterator or saved state of its own, which may fit "
            "only these settings."
        )
    if context and not type(context).__module__.startswith("multiprocessing."):
        return "Its workers are not ordinary processes."
    return wrappers.why_fixed(loader)


def why_stock(loader: loaders.Loader) -> str | None:
    """Why the worker count must stay, as far as can be told without reading the dataset."""
    if loaders.is_stream(loader):
        return "A stream's samples and their order depend on the number of workers."
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "A DataPipe is sharded by the number of workers."
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "With in_order=False, the order of batches depends on the number of workers."
    return None


class StockIterator(_compat.Resettable):
    """Passes torch's batches on, and has its queue follow the settings."""

    def __init__(self, control: LoaderControl, iterator: Iterator[Any]) -> None:
        self._control, self._stock = control, iterator
        self._prefetch = control.given.prefetch_factor

    def restart(self) -> None:
        _compat.restart_iterator(self._stock, self._control.loader)

    def close(self) -> None:
        _compat.stop_iterator(self._stock, grace_s=5.0)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __iter__(self) -> "StockIterator":
        return self

    def __len__(self) -> int:
        return len(self._stock)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        control = self._control
        control.before_batch()
        if self._prefetch and (wanted := control.settings.prefetch_factor or 1) != self._prefetch:
            _compat.change_prefetch(self._stock, self._prefetch, wanted)
            self._prefetch = wanted
        control.running = control.settings
        return next(self._stock)
