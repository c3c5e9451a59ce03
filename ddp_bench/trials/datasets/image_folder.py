"""A folder of images, read for training as ImageNet is, through one of the pipelines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from ddp_bench.base.records.case import PipelineName
from ddp_bench.trials.datasets.image_file import read_rgb
from ddp_bench.trials.datasets.image_reader import ImageReader
from ddp_bench.trials.datasets.image_tensor import read_tensor
from ddp_bench.trials.datasets.pipelines import pillow, tensor, uint8
from ddp_bench.trials.datasets.resized_sample import ensure_resized

_LOAD_AND_TRANSFORM: dict[PipelineName, tuple[Callable[[str], Any], Callable[[Any], Any]]] = {
    "pillow": (read_rgb, pillow.transform),
    "uint8": (read_rgb, uint8.transform),
    "tensor": (read_tensor, tensor.transform),
    "spdl": (read_tensor, tensor.transform),
}


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """A dataset of the images in a folder, with their classes.

    A bad image is recorded for `bad_images`, and a neighbour takes its place.
    """

    def __init__(self, root: Path, pipeline: PipelineName = "pillow") -> None:
        load, self.transform = _LOAD_AND_TRANSFORM[pipeline]
        self._reader = ImageReader(root, load)
        self._index = self._reader.index
        self._length = len(self._index)
        self.root = self._index.root
        self._reader.read(0)  # a folder with no good image is refused here, and not in a worker

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        # Indexing a range turns a negative index around, and raises IndexError past the end.
        image, label = self._reader.read(range(self._length)[index])
        return self.transform(image), label

    @property
    def classes(self) -> list[str]:
        return self._index.classes

    def path_of(self, index: int) -> str:
        return self._index.path_of(range(self._length)[index] % len(self._index))

    def files(self) -> Iterator[str]:
        return map(self._index.path_of, range(len(self._index)))


class ResizedFolder(Dataset[tuple[torch.Tensor, int]]):
    """The `resized` pipeline. Its sample of copies is repeated to the folder's length."""

    def __init__(self, root: Path) -> None:
        sample = ensure_resized(root)
        self._sample = sample
        self._copies = [(sample.path_of(index), label) for index, label in sample.images]

    def __len__(self) -> int:
        return self._sample.dataset_images

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self._copies[range(len(self))[index] % len(self._copies)]
        return tensor.transform(read_tensor(path)), label

    def path_of(self, index: int) -> str:
        return self._copies[index % len(self._copies)][0]

    def files(self) -> Iterator[str]:
        return (path for path, _ in self._copies)
