"""Which names after `--dataset` are our image datasets. It needs no torch."""

from pathlib import Path

from ddp_bench.base.records.progress import Listener
from ddp_bench.base.records.synthetic import is_synthetic

IMAGENET_IMAGES = 1_281_167  # the length of an `imagenet-style` epoch


def is_image_dataset(name: str) -> bool:
    return name == "imagenet-style" or (not is_synthetic(name) and Path(name).expanduser().is_dir())


def image_root(name: str, listener: Listener | None = None) -> Path:
    """An image dataset's folder. That of `imagenet-style` is generated if it is missing."""
    if name != "imagenet-style":
        return Path(name).expanduser()
    from ddp_bench.trials.datasets.imagenet_style import ensure_images  # which imports Pillow

    return ensure_images(listener)
