"""The mark that `adaptive` leaves on a loader."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ddp_bench.data import loaders
from ddp_bench.training.adaptive.report import TuningReport


@dataclass(eq=False)
class AdaptiveCollate:
    """Stands in for the collate function, because Lightning and Accelerate carry that over when
    they rebuild a loader, and so does pickling."""

    collate_fn: Callable[[Any], Any]
    dataset: Any  # a loader of other data that borrows this function is not adaptive
    name: str
    report: TuningReport
    max_memory: int | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        import_module("ddp_bench.training.adaptive.attach").install()  # as in a spawned rank

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "collate_fn"), name)


def mark_of(loader: loaders.Loader) -> AdaptiveCollate | None:
    found, dataset = vars(loader).get("collate_fn"), vars(loader).get("dataset")
    if isinstance(found, AdaptiveCollate):
        inner = getattr(dataset, "__dict__", {}).get("dataset")  # Accelerate wraps a stream
        if found.dataset is dataset or (loaders.is_stream(loader) and found.dataset is inner):
            return found
    return None
