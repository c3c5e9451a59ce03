"""Reading one image file of any kind as a uint8 tensor, with the pixels that `read_rgb` gives."""

import os
import struct

import torch
from torchvision.transforms.v2.functional import pil_to_tensor

from ddp_bench.base.suppression import suppress
from ddp_bench.trials.datasets.image_file import MAX_PIXELS, read_rgb
from ddp_bench.trials.datasets.pipelines.tensor import decode

_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive


def read_tensor(path: str) -> torch.Tensor:
    """Decodes an image file.

    Anything but a sound JPEG goes to Pillow, which may say what is wrong.
    """
    with suppress(OSError, RuntimeError, struct.error), open(path, "rb", buffering=0) as file:
        if os.pread(file.fileno(), 2, 0) == b"\xff\xd8":
            data = file.read()
            if 0 < _jpeg_pixels(data) <= MAX_PIXELS:
                return decode(data)
    image: torch.Tensor = pil_to_tensor(read_rgb(path))
    return image


def _jpeg_pixels(data: bytes) -> int:
    """Reads width times height from a JPEG's header, or 0 if it has none.

    Asking Pillow for the size would cost a twentieth of a sample's time.
    """
    offset = 2
    while True:
        marker, length, _, height, width = struct.unpack_from(">HHBHH", data, offset)
        if marker in _FRAME_MARKERS:
            return int(height * width)
        if marker < 0xFF00:
            return 0
        offset += 2 + length
