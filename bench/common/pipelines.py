"""Pipelines, and slower forms of them, for `compare` to tell apart."""

import io
import time

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Jpegs(Dataset):
    """Decodes and resizes. `redone`: the share of samples for which it does that twice."""

    def __init__(self, redone=0.0):
        self.redone = redone
        self.files = [_jpeg(seed) for seed in range(8)]

    def __len__(self):
        return 288

    def __getitem__(self, index):
        if int((index + 1) * self.redone) > int(index * self.redone):
            self._load(index)
        return self._load(index)

    def _load(self, index):
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        return torch.from_numpy(np.array(image.resize((112, 112), Image.Resampling.BILINEAR)))


def _jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _loader(ratio):
    return DataLoader(Jpegs(1 / ratio - 1), batch_size=12, num_workers=2, persistent_workers=True)


def identical():
    return _loader(1.0)


def slower_3():
    return _loader(0.97)


def slower_9():
    return _loader(0.91)


def slower_20():
    return _loader(0.8)


class Waits(Dataset):
    def __init__(self, seconds, length=8):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def waiting():
    return DataLoader(Waits(0.01), batch_size=2)


def waiting_longer():
    return DataLoader(Waits(0.03), batch_size=2)


def _remote(ratio):
    """Each sample waits for 5 ms, as on remote storage. A sleep takes about 0.1 ms too long."""
    return DataLoader(Waits(0.0051 / ratio - 0.0001, 4000), batch_size=8, num_workers=2)


def remote_identical():
    return _remote(1.0)


def remote_slower_3():
    return _remote(0.97)


def remote_slower_9():
    return _remote(0.91)
