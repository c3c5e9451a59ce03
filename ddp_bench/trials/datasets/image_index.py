"""An image folder's listing, saved once and mapped into every rank and worker.

The file is a NumPy array of bytes. It holds, as int64: the numbers of images and of classes, each
class's first image, and where each string starts. Then come the strings, each ended by a NUL: the
images' paths below the root, and the classes' names.
"""

import bisect
import io
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ddp_bench.base.files import write_whole
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.bad_images import forget_bad_images, record_bad_image
from ddp_bench.trials.datasets.image_cache import absolute, index_path, saved_index, write_to_cache
from ddp_bench.trials.datasets.image_listing import Listing, list_images

_KEEP_S = 30 * 24 * 3600  # an index that is older than this is deleted


def ensure_index(root: Path) -> Path:
    """Lists the folder afresh, forgets its bad images, and returns the saved index's path."""
    return _index(absolute(root), relist=True)


class ImageIndex:
    """The saved index of a folder, which is listed only if it has none."""

    def __init__(self, root: Path) -> None:
        self.root = absolute(root)
        self.file = saved_index(self.root) or _index(self.root, relist=False)
        data = np.asarray(np.load(self.file, mmap_mode="r"))
        self._images, classes = data[:16].view(np.int64).tolist()
        text_start = 8 * (2 + classes + self._images + classes + 1)
        # Indexing NumPy arrays would cost a fiftieth of a sample's time.
        numbers = data[16:text_start].data.cast("q")
        self._text = data[text_start:].data
        self._class_starts = numbers[:classes]
        self._string_starts = numbers[classes:]
        self._prefix = os.path.join(self.root, "")

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageIndex, (self.root,)  # a spawned worker maps the file, and is sent no copy

    def __len__(self) -> int:
        return int(self._images)

    @property
    def classes(self) -> list[str]:
        return [self._string(len(self) + label) for label in range(len(self._class_starts))]

    def path_of(self, image: int) -> str:
        return self._prefix + self._string(image)

    def label_of(self, image: int) -> int:
        return bisect.bisect_right(self._class_starts, image) - 1

    def _string(self, number: int) -> str:
        """One of the index's strings: an image's path, or after those a class's name."""
        start, end = self._string_starts[number : number + 2]
        return os.fsdecode(self._text[start : end - 1].tobytes())


def _index(root: Path, relist: bool) -> Path:
    """Returns the path of the folder's index, and writes it if it is missing or with `relist`."""
    listing: Listing | None = None

    def write(cache: Path) -> Path:
        nonlocal listing
        path = index_path(cache, root)
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if relist or not path.exists():  # else another rank listed it while we waited
                listing = listing or list_images(root)
                write_whole(path, *_encode(listing))
                forget_bad_images(path)
                for folder, reason in listing.unreadable:
                    record_bad_image(path, folder, f"a folder that cannot be listed: {reason}")
        _remove_old(path.parent)
        return path

    return write_to_cache(f"the index of {root}", write)


def _encode(listing: Listing) -> list[bytes]:
    """The parts of the index file, in the layout that the top of this file gives."""
    classes = sorted(listing.paths)
    counts = [listing.paths[name].count(0) for name in classes]
    text = b"".join([*(listing.paths[name] for name in classes), b"\0".join(classes), b"\0"])
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == 0) + 1
    class_starts = np.cumsum([0, *counts[:-1]])
    numbers = np.concatenate([[sum(counts), len(classes)], class_starts, [0], ends], dtype=np.int64)
    header = io.BytesIO()
    layout = {"descr": "|u1", "fortran_order": False, "shape": (numbers.nbytes + len(text),)}
    np.lib.format.write_array_header_1_0(header, layout)
    return [header.getvalue(), numbers.tobytes(), text]


def _remove_old(indexes: Path) -> None:
    """Deletes old indexes. Every command lists its folder again, so they are of no use."""
    for index in indexes.glob("*.npy"):
        with suppress(OSError):
            if time.time() - index.stat().st_mtime > _KEEP_S:
                index.unlink()
                forget_bad_images(index)
