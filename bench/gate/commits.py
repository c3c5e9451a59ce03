"""An ordinary image pipeline, and realistic commits that slow it or change its data."""

from typing import NamedTuple

from ddp_bench.trials.datasets.imagenet_style import ensure_images

BASE = """\
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms as T

crop = T.RandomResizedCrop(128)


class Photos(Dataset):
    def __init__(self):
        self.paths = sorted(Path(FOLDER).glob("*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = Image.open(path).convert("RGB")
        image = image.resize((256, 256), Image.BILINEAR)
        image = crop(image)
        pixels = T.functional.to_tensor(image)
        pixels = (pixels - 0.45) / 0.22
        return pixels, index


class Stream(IterableDataset):
    def __iter__(self):
        photos = Photos()
        order = random.SystemRandom().sample(range(len(photos)), 200)
        return map(photos.__getitem__, order)


def loader():
    return DataLoader(Photos(), batch_size=8, num_workers=2)
"""


class Edit(NamedTuple):
    name: str
    old: str  # a part of one line
    new: str  # what replaces it; the line that costs time is the last of these
    data: str = "changed"
    says: str = ""  # a part of the note on the data
    costs: bool = True
    base: tuple[str, str] = ("", "")  # a replacement in both versions
    budget_s: float | None = None


def added(name, after, line, **expected):
    return Edit(name, after, f"{after}\n        {line}", **expected)


OPENED, CROPPED = 'image = Image.open(path).convert("RGB")', "image = crop(image)"
SCALED, AS_STREAM = (
    "pixels = (pixels - 0.45) / 0.22",
    ("DataLoader(Photos()", "DataLoader(Stream()"),
)
EDITS = [
    added("an added transform", CROPPED, "image = T.ColorJitter(0.4, 0.4, 0.4)(image)"),
    Edit("another interpolation", "Image.BILINEAR", "Image.LANCZOS"),
    added("a file opened twice", OPENED, "size = np.asarray(Image.open(path)).shape", data="same"),
    added("a blur", CROPPED, "image = image.filter(ImageFilter.GaussianBlur(1))"),
    added(
        "a rotation", CROPPED, "image = T.RandomRotation(10, T.InterpolationMode.BILINEAR)(image)"
    ),
    added("a check for NaN", SCALED, "assert np.median(pixels.numpy()) < 99", data="same"),
    added("a remote label", SCALED, "time.sleep(0.0005)", data="same"),
    added(
        "a manifest read each time", SCALED, "json.loads(json.dumps([*range(4000)]))", data="same"
    ),
    Edit("a larger resize", "(256, 256)", "(448, 448)"),
    added("added noise", SCALED, "pixels = pixels + 0.01 * torch.randn_like(pixels)"),
    Edit("BGR for RGB", "pixels, index", "pixels.flip(0), index", says="BGR", costs=False),
    Edit("a wrong mean", "0.45", "0.54", says="other values", costs=False),
    Edit("a dropped sample", '"*/*"))', '"*/*"))[1:]', says="number of samples", costs=False),
    Edit("a reordering", "batch_size=8", "batch_size=8, shuffle=True", says="order", costs=False),
    Edit("a pure refactor", SCALED, "pixels.sub_(0.45).div_(0.22)", data="same", costs=False),
    Edit(
        "an unseeded stream", "0.22", "0.220", "unknown", costs=False, base=AS_STREAM, budget_s=10
    ),
]


def write(folder, edit):
    """Writes both versions. Returns their factories, and the edited line as `data.py:N`."""
    base = BASE.replace("FOLDER", repr(str(ensure_images()))).replace(*edit.base)
    assert base.count(edit.old) == 1
    line = base[: base.index(edit.old)].count("\n") + edit.new.count("\n") + 1
    factories = []
    for version, text in (("base", base), ("new", base.replace(edit.old, edit.new))):
        (folder / version).mkdir(exist_ok=True)
        (folder / version / "data.py").write_text(text)
        factories.append(f"{folder / version / 'data.py'}:loader")
    return *factories, f"data.py:{line}"
