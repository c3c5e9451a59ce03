"""A folder of images, read as ImageNet is for training."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from ddp_bench.datasets.bad_images import record_bad_image
from ddp_bench.datasets.image_file import BadImage, read_rgb
from ddp_bench.datasets.image_index import ImageIndex
from ddp_bench.errors import UserError


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """A bad image is recorded for `bad_images`, and a neighbour takes its place."""

    def __init__(self, root: Path) -> None:
        self._index = ImageIndex(root)
        self._length = len(self._index)
        self._bad: dict[int, str] = {}  # the reasons, for those that this process has met
        self.root = self._index.root
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
            ]
        )
        self._read_near(0)  # a folder with no good image is refused here, and not in a worker

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self._read_near(range(self._length)[index])
        return self.transform(image), label

    @property
    def classes(self) -> list[str]:
        return self._index.classes

    def path_of(self, index: int) -> str:
        return self._index.path_of(range(self._length)[index] % len(self._index))

    def files(self) -> Iterator[str]:
        return map(self._index.path_of, range(len(self._index)))

    def _read_near(self, index: int) -> tuple[Image.Image, int]:
        # A spawned worker's index is shorter than `_length` if files went and another command
        # listed the folder since. Doubling steps leave a long run of bad files quickly.
        count = len(self._index)
        steps = chain([0], (2**power for power in range(count.bit_length())), range(count))
        for step in steps:
            image = (index + step) % count
            if image in self._bad:
                continue
            path = self._index.path_of(image)
            try:
                return read_rgb(path), self._index.label_of(image)
            except BadImage as error:
                self._bad[image] = str(error)
                record_bad_image(self._index.file, path, str(error))
            if not self.root.is_dir():
                raise UserError(f"The folder {self.root} has gone: check that it is mounted.")
        raise UserError(
            f"None of the {count:,} images in {self.root} can be loaded ({self._index.path_of(0)}: "
            f"{self._bad[0]}): check that the download or copy finished."
        )
