"""From the name after `--dataset` to one rank's loader."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, PipelineName
from ddp_bench.base.records.synthetic import is_synthetic, parse_recipe
from ddp_bench.loader.inspection.factories import call_factory
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.loader.inspection.wrappers import unwrap
from ddp_bench.samplers.named import sampler_arguments
from ddp_bench.trials.datasets.names import IMAGENET_IMAGES, image_root, is_image_dataset
from ddp_bench.trials.datasets.synthetic import Synthetic, pad_collate

Maker = Callable[[], Any]


class Repeated(Dataset[Any]):
    """A small dataset repeated to a real one's length, so that epochs start as seldom."""

    def __init__(self, dataset: Any, length: int) -> None:
        self.dataset = dataset
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index % len(self.dataset)]

    def files(self) -> Iterator[str]:
        yield from self.dataset.files()

    def path_of(self, index: int) -> str:
        return Path(self.dataset.path_of(index % len(self.dataset))).name


def open_source(name: str, pipeline: PipelineName | None = None) -> Any:
    """Opens what `--dataset` names: a Dataset, or whatever the user's factory returns.

    With a factory, `pipeline` asks for a changed copy of that, as a what-if.
    """
    if is_synthetic(name):
        return Synthetic(parse_recipe(name))
    if not is_image_dataset(name):
        source = unwrap(call_factory(name))
        if pipeline == "uint8" or pipeline == "tensor":
            from ddp_bench.trials.datasets.rewrite import rewrite

            if changed := rewrite(source, pipeline):
                return changed.source
            raise UserError(f"{name} has no torchvision pipeline to change into {pipeline}.")
        return source
    # torchvision takes seconds to import
    from ddp_bench.trials.datasets.image_folder import ImageFolder, ResizedFolder

    root = image_root(name)
    folder = (
        ResizedFolder(root) if pipeline == "resized" else ImageFolder(root, pipeline or "pillow")
    )
    return Repeated(folder, IMAGENET_IMAGES) if name == "imagenet-style" else folder


def build_loader(source: Any, case: Case, rank: int, world_size: int) -> Loader:
    """Builds one rank's loader around a dataset. The user's own DataLoader is returned as it is."""
    variant = case.variant
    if isinstance(source, DataLoader):
        if variant.sampler or variant.batch_size or variant.parallel == "dp":
            raise UserError(
                f"{case.dataset} returns a DataLoader, whose sampler and batch size we keep: "
                "return its Dataset to compare samplers, batch sizes or DataParallel."
            )
        return source
    batch_size = case.batch_size * (case.world_size if variant.parallel == "dp" else 1)
    if isinstance(source, IterableDataset):
        if variant.sampler:
            raise UserError(f"{case.dataset} is a stream, which takes no sampler: drop --sampler.")
        return DataLoader(source, batch_size=batch_size)
    is_map_style = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not is_map_style or isinstance(source, str | dict):
        raise UserError(
            f"{case.dataset} returned {type(source).__name__}: return a DataLoader, an "
            "IterableDataset, or a Dataset with __getitem__ and __len__."
        )
    if not len(source):
        raise UserError(f"{case.dataset} is empty: check the path or filter that it is built from.")
    name = variant.sampler or "distributed"
    ragged = isinstance(source, Synthetic) and source.recipe.length
    loader_class: type[Loader] = DataLoader
    if variant.pipeline == "spdl":
        from ddp_bench.trials.datasets.spdl_loader import SpdlLoader  # SPDL is an optional extra

        loader_class = SpdlLoader
    return loader_class(
        source,
        collate_fn=pad_collate if ragged else None,
        **sampler_arguments(name, source, batch_size, rank, world_size),
    )
