"""Generated JPEG files that cost as much to read and decode as ImageNet's."""

import io
import os
from functools import cache, partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from PIL import Image

from ddp_bench.base.files import write_whole
from ddp_bench.base.records.progress import Listener, Progress
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.image_cache import cache_folders, write_to_cache
from ddp_bench.trials.datasets.imagenet_plan import FILES, Encoding, PlannedImage, plan_images

_FOLDER = "imagenet-style-1"  # a change to the images needs a new name
_IMAGES = FILES  # in the generated set
_CLASSES = 16  # the folders that they are spread over
_SEED = 0  # fixed, so that every machine generates the same files
_TILE = 128  # the side of the square that each image repeats, in pixels
_SPECTRUM = 0.5  # the power of the frequency by which the texture's amplitude falls
_CONTRASTS = np.geomspace(0.5, 160, 14)


def ensure_images(listener: Listener | None = None) -> Path:
    """The folder of images. Generates those that are missing or cut short."""
    for folder in cache_folders():
        if not _missing(folder / _FOLDER):
            return folder / _FOLDER
    generate = partial(_generate, tell=listener or (lambda progress: None))
    return write_to_cache("the imagenet-style images (about 110 MB)", generate)


def _generate(cache_folder: Path, tell: Listener) -> Path:
    """Generates the missing images under a lock, since several ranks may want them at once."""
    root = cache_folder / _FOLDER
    lock = FileLock(cache_folder / f"{_FOLDER}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        tell(Progress(doing="Waiting for another process to generate the imagenet-style images"))
        lock.acquire()
    try:
        _write(root, _missing(root), tell)
    finally:
        lock.release()
    return root


def _write(root: Path, numbers: list[int], tell: Listener) -> None:
    plan = plan_images(_IMAGES, _SEED)
    try:
        for done, number in enumerate(numbers):
            if done % 64 == 0:
                tell(Progress(doing=f"Generating imagenet-style images: {done}/{len(numbers)}"))
            path = _path(root, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, _draw(number, plan[number]), sync=False)
    except OSError:
        for number in numbers:  # do not leave the disk full
            with suppress(OSError):
                _path(root, number).unlink()
        raise


def _path(root: Path, number: int) -> Path:
    return root / f"class{number % _CLASSES:02}" / f"{number:04}.JPEG"


def _missing(root: Path) -> list[int]:
    return [number for number in range(_IMAGES) if not _is_whole(_path(root, number))]


def _is_whole(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"  # JPEG's end marker
    return False


def _draw(number: int, planned: PlannedImage) -> bytes:
    """Draws one JPEG: a tiled texture on its class's colour, at the contrast that gives its size.

    JPEG codes each block alone, so repeating a tile makes the file no smaller or cheaper.
    """
    header_bytes, bytes_per_pixel = _size_curve(planned.encoding)
    wanted = (planned.file_bytes - header_bytes) / (planned.width * planned.height)
    contrast = np.exp(np.interp(wanted, bytes_per_pixel, np.log(_CONTRASTS)))
    shift = np.random.RandomState(number).randint(_TILE, size=2)
    # Two bits of the class's number choose each channel's level.
    background = 104 + 16 * (number % _CLASSES >> np.arange(3) & 3)
    tile = _tile(np.roll(_texture(), tuple(shift), (0, 1)) * contrast + background)
    image = Image.new("RGB", (planned.width, planned.height))
    for top in range(0, planned.height, _TILE):
        for left in range(0, planned.width, _TILE):
            image.paste(tile, (left, top))
    return _encode(image, planned.encoding)


@cache
def _size_curve(encoding: Encoding) -> tuple[int, list[float]]:
    """The bytes of the headers, and the bytes per pixel at each of the contrasts."""
    header_bytes = len(_encode(Image.new("RGB", (1, 1)), encoding))
    files = (_encode(_tile(_texture() * each + 128), encoding) for each in _CONTRASTS)
    return header_bytes, [(len(file) - header_bytes) / _TILE**2 for file in files]


@cache
def _texture() -> NDArray[np.float64]:
    """Seamless noise of unit contrast, with more detail in brightness than in colour."""
    random = np.random.RandomState(_SEED)
    noise = random.normal(size=(_TILE, _TILE, 1)) + 0.4 * random.normal(size=(_TILE, _TILE, 3))
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(_TILE), np.fft.fftfreq(_TILE)))
    gain = np.maximum(frequency, 4 / _TILE)[..., None] ** -_SPECTRUM
    texture = np.fft.ifft2(np.fft.fft2(noise, axes=(0, 1)) * gain, axes=(0, 1)).real
    return np.asarray(texture / texture.std())


def _tile(pixels: NDArray[np.float64]) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _encode(image: Image.Image, encoding: Encoding) -> bytes:
    file = io.BytesIO()
    grey = encoding.colour == "grey"
    (image.convert("L") if grey else image).save(
        file,
        "JPEG",
        quality=encoding.quality,
        subsampling="4:4:4" if grey else encoding.colour,
        progressive=encoding.progressive,
    )
    return file.getvalue()
