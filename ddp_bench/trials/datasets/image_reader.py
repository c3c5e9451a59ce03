"""Reading a folder's images by index, with a neighbour in the place of a bad one."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Generic, TypeVar

from ddp_bench.base.errors import UserError
from ddp_bench.trials.datasets.bad_images import record_bad_image
from ddp_bench.trials.datasets.image_file import BadImage
from ddp_bench.trials.datasets.image_index import ImageIndex

T = TypeVar("T")


class ImageReader(Generic[T]):
    """Reads a folder's images by number, and puts a neighbour in place of a bad one.

    `load` raises `BadImage` for a bad file, which is then recorded for `bad_images`.
    """

    def __init__(self, root: Path, load: Callable[[str], T]) -> None:
        self.index = ImageIndex(root)
        self._load = load
        self._bad: dict[int, str] = {}  # the reasons, for those that this process has met

    def read(self, number: int) -> tuple[T, int]:
        """Returns the image with this number and its label. A later image replaces a bad one.

        `number` wraps around, since a spawned worker's index may be shorter than its rank's: files
        may have been deleted, and the folder listed again, between the two.
        """
        index = self.index
        count = len(self.index)
        # Doubling steps leave a run of bad files quickly. If they all fail, every image is tried.
        steps = chain([0], (2**power for power in range(count.bit_length())), range(count))
        for step in steps:
            image = (number + step) % count
            if image in self._bad:
                continue
            path = index.path_of(image)
            try:
                return self._load(path), index.label_of(image)
            except BadImage as error:
                self._bad[image] = str(error)
                record_bad_image(index.file, path, str(error))
            if not index.root.is_dir():
                raise UserError(f"The folder {index.root} has gone: check that it is mounted.")
        raise UserError(
            f"None of the {count:,} images in {index.root} can be loaded ({index.path_of(0)}: "
            f"{self._bad[0]}): check that the download or copy finished."
        )
