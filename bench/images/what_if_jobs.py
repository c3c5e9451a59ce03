"""Jobs for `image_pipelines`. Each can be built before and after one what-if's change."""

import random
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as T

from ddp_bench.datasets.imagenet_style import ensure_images

_LENGTH = 1_000_000  # so that the start of an epoch weighs nothing
_NORMALIZE = [T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]
_WORDS = [f"{random.Random(number).getrandbits(28):x}" for number in range(5000)]
_TEXT = " ".join(random.Random(0).choices(_WORDS, k=1500))


class Samples(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return _LENGTH

    def __getitem__(self, index):
        return self.make(index)


def photos(*transforms):
    folder = datasets.ImageFolder(
        ensure_images(), T.Compose([T.RandomResizedCrop(224), *transforms])
    )
    return Samples(lambda index: folder[index % len(folder)])


def floats_or_uint8(changed):
    return photos(*([T.PILToTensor()] if changed else _NORMALIZE))


def jittered(changed):
    return photos(*[T.ColorJitter(0.4, 0.4, 0.4, 0.1)] * (not changed), T.PILToTensor())


def small_images(changed):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    transform = T.Compose([T.RandomCrop(32, 4), *[T.RandAugment()] * (not changed), *_NORMALIZE])
    return Samples(lambda index: (transform(Image.fromarray(pixels)), 0))


def tokenize(text):
    return [zlib.crc32(piece.encode()) % 30000 for piece in re.findall(r"\w{1,3}", text)]


def mask(tokens):
    return torch.tensor([0 if random.random() < 0.15 else token for token in tokens])


def text(changed):
    tokens = tokenize(_TEXT)
    return Samples(lambda index: mask(tokens if changed else tokenize(_TEXT)))


def download():
    time.sleep(0.004)


def remote(changed):
    def sample(index):
        if not changed:
            download()
        return torch.tensor(tokenize(_TEXT))

    return Samples(sample)


def spectrogram(wave):
    return torch.stft(wave, 512, 64, window=torch.hann_window(512), return_complex=True).abs()[:40]


def audio(changed):
    wave = torch.randn(48000)
    stored = spectrogram(wave).clone()
    return Samples(
        lambda index: (stored if changed else spectrogram(wave)) + torch.randn(stored.shape)
    )


@dataclass(frozen=True)
class Job:
    dataset: Callable[[bool], Dataset]
    change: str  # words of the what-if's sentence
    step_s: float
    host_s: float = 0.0
    batch_size: int = 32
    workers: int = 2

    def loader(self, changed=False):
        return DataLoader(self.dataset(changed), self.batch_size, shuffle=True)


JOBS = {
    "text, tokenized ahead, busy step": Job(text, "Take tokenize", 0.008, 0.008),
    "photos as uint8": Job(floats_or_uint8, "as uint8", 0.013),
    "photos as uint8, busy step": Job(floats_or_uint8, "as uint8", 0.03, 0.03),
    "photos without ColorJitter": Job(jittered, "Drop ColorJitter", 0.013, batch_size=16),
    "small images without RandAugment, half-busy step": Job(
        small_images, "Drop RandAugment", 0.006, 0.003, batch_size=128
    ),
    "text from a local disk": Job(remote, "faster storage", 0.005),
    "text from a local disk, up to the ceiling": Job(remote, "faster storage", 0.05, 0.01),
    "audio, transformed ahead": Job(audio, "Take spectrogram", 0.002),
}
