"""The `resized` pipeline's files: smaller copies of a sample of a folder, kept in our cache."""

import hashlib
import os
import random
import time
from pathlib import Path

from filelock import FileLock
from PIL.Image import Image

from ddp_bench.base.files import write_whole
from ddp_bench.base.records.base import Record
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.image_cache import index_path, write_to_cache
from ddp_bench.trials.datasets.image_file import read_rgb
from ddp_bench.trials.datasets.image_reader import ImageReader
from ddp_bench.trials.datasets.pipelines.resized import smaller_jpeg

_MOST_IMAGES = 1024  # the images that are copied
_CONVERTING_S = 10.0  # copying stops after this long, so large photos give a smaller sample
_LEAST_IMAGES = 32  # but never before so many


class ResizedSample(Record):
    """Describes the smaller copies that were made of some of a folder's images."""

    folder: Path
    originals: str  # a digest of the sampled files' paths, sizes and times
    images: tuple[tuple[int, int], ...]  # each copy's index in the original folder, and its label
    dataset_images: int
    dataset_bytes: int  # what copies of all of them would take, estimated from the sample

    def path_of(self, index: int) -> str:
        return str(self.folder / f"{index}.jpg")


def ensure_resized(root: Path) -> ResizedSample:
    """Converts the sample, unless the cache holds a whole one of the same files."""
    reader = ImageReader(root, read_rgb)
    count = len(reader.index)
    chosen = random.Random(0).sample(range(count), min(count, _MOST_IMAGES))
    originals = _digest([reader.index.path_of(index) for index in chosen], count)

    def write(cache: Path) -> ResizedSample:
        folder = cache / "resized" / index_path(cache, root).stem
        folder.mkdir(parents=True, exist_ok=True)
        manifest = folder / "sample.json"
        with FileLock(folder / "lock"):
            with suppress(OSError, ValueError):
                sample = ResizedSample.model_validate_json(manifest.read_bytes())
                whole = all(os.path.isfile(sample.path_of(index)) for index, _ in sample.images)
                if whole and sample.originals == originals:
                    return sample
            sample = _convert(reader, chosen, folder, originals)
            write_whole(manifest, sample.model_dump_json())
            return sample

    return write_to_cache(f"smaller copies of some images of {root}", write)


def _convert(
    reader: ImageReader[Image], chosen: list[int], folder: Path, originals: str
) -> ResizedSample:
    """Replaces the folder's contents by smaller copies of the `chosen` images."""
    for stale in [folder / "sample.json", *folder.glob("*.jpg")]:
        stale.unlink(missing_ok=True)
    images: list[tuple[int, int]] = []
    deadline = time.monotonic() + _CONVERTING_S
    total_bytes = 0
    for index in chosen:
        if len(images) >= _LEAST_IMAGES and time.monotonic() > deadline:
            break
        image, label = reader.read(index)
        data = smaller_jpeg(image)
        write_whole(folder / f"{index}.jpg", data, sync=False)
        images.append((index, label))
        total_bytes += len(data)
    return ResizedSample(
        folder=folder,
        originals=originals,
        images=tuple(sorted(images)),
        dataset_images=len(reader.index),
        dataset_bytes=total_bytes * len(reader.index) // len(images),
    )


def _digest(paths: list[str], count: int) -> str:
    """A hash that changes if any of these files does, or the number of images."""
    digest = hashlib.sha256(str(count).encode())
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            digest.update(ascii((path, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
