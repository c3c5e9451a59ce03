"""The dimensions, file sizes and JPEG settings of a set of images that is like ImageNet.

The distributions are those of 1,000 real files, one from each class. The points that were not
measured (both ends, and 95 and 99.7) are chosen to give the real means.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FILES = 1024  # the images in the set; an epoch repeats them

Colour = Literal["4:4:4", "4:2:2", "4:2:0", "grey"]

# By percentile. The flat stretches are the commonest sizes: 500×333, and 500×375 either way up.
_KILOPIXELS = {
    0: 6,
    1: 20,
    10: 98,
    20: 166.5,
    30: 166.5,
    48: 187.5,
    75: 187.5,
    90: 250,
    95: 290,
    99: 853,
    99.7: 1400,
    100: 4400,
}
_KILOBYTES = {
    0: 2,
    1: 4,
    10: 25,
    25: 57,
    50: 107,
    75: 146,
    90: 188,
    95: 205,
    99: 374,
    99.7: 440,
    100: 1000,
}
# Each with its share, in the order of the bits per pixel that they tend to go with.
_QUALITIES = {75: 0.2, 80: 0.06, 85: 0.08, 90: 0.1, 94: 0.06, 96: 0.42, 99: 0.08}
_COLOURS: dict[Colour, float] = {"4:2:0": 0.2, "grey": 0.023, "4:2:2": 0.017, "4:4:4": 0.76}
# Not a count of real files: with the sizes above, this share gives the real mean cost of decoding.
_PROGRESSIVE_SHARE = 0.19


@dataclass(frozen=True)
class Encoding:
    """The JPEG settings of one generated image."""

    quality: int
    colour: Colour
    progressive: bool


@dataclass(frozen=True)
class PlannedImage:
    """The size and encoding that one generated image should have."""

    width: int
    height: int
    file_bytes: int
    encoding: Encoding


def plan_images(count: int, seed: int) -> list[PlannedImage]:
    """Plans `count` images whose sizes and settings have ImageNet's distributions.

    As in ImageNet, larger images tend to have larger files, and denser files a higher quality.
    """
    random = np.random.RandomState(seed)  # its stream is the same in every version of NumPy
    ranks = (random.permutation(count) + 0.5) / count
    pixels = 1000 * _at(ranks, _KILOPIXELS)
    file_bytes = 1000 * _at(_ranks(np.log(pixels) + random.normal(0, 0.47, count)), _KILOBYTES)
    density = _ranks(file_bytes / pixels)
    qualities = np.searchsorted(np.cumsum(list(_QUALITIES.values())), density)
    colours = np.searchsorted(
        np.cumsum(list(_COLOURS.values())), _ranks(density + random.normal(0, 0.2, count))
    )
    progressive = _ranks(random.uniform(size=count)) < _PROGRESSIVE_SHARE
    return [
        PlannedImage(
            *_dimensions(round(pixels[i]), random),
            file_bytes=round(file_bytes[i]),
            encoding=Encoding(
                list(_QUALITIES)[qualities[i]], list(_COLOURS)[colours[i]], bool(progressive[i])
            ),
        )
        for i in range(count)
    ]


def _at(ranks: NDArray[np.float64], percentiles: Mapping[float, float]) -> NDArray[np.float64]:
    """The values at these ranks, from a table of percentiles."""
    return np.asarray(np.interp(100 * ranks, list(percentiles), list(percentiles.values())))


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each value's place among them all, between 0 and 1."""
    return (values.argsort(kind="stable").argsort() + 0.5) / len(values)


def _dimensions(pixels: int, random: np.random.RandomState) -> tuple[int, int]:
    """A width and a height with about this many pixels."""
    # Most of ImageNet was scaled to a longer side of 500.
    long = 500 if 140_000 <= pixels <= 250_000 else round((pixels * 4 / 3) ** 0.5)
    short = round(pixels / long)
    upright = random.uniform() < 6 / 27 and short != 333
    return (short, long) if upright else (long, short)
