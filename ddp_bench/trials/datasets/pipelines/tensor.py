"""JPEGs are decoded straight to tensors and cropped as uint8, and workers send uint8.

Use it as `ImageFolder(root, transform, loader=load)`, and call `to_device` in the training step.
"""

import random
import re
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2

try:
    from torchcodec.decoders import decode_jpeg
except (ImportError, OSError, RuntimeError):  # absent, or built for another torch
    from torchvision.io import decode_jpeg

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that begin a JPEG segment
APP1 = b"\xff\xe1"
COMMENT = b"\xff\xfe"
START_OF_SCAN = b"\xff\xda"


def decode(data: bytes) -> torch.Tensor:
    # TorchCodec rotates a photo as its EXIF segments say. Pillow does not, so turn each into a
    # comment. Skip each segment by its length, since a thumbnail has markers of its own.
    plain = bytearray(data)
    at = 2
    while (marker := MARKER.search(data, at)) and marker[0] != START_OF_SCAN:
        at = marker.end()
        if marker[0] == APP1:
            plain[at - 2 : at] = COMMENT
        at += int.from_bytes(data[at : at + 2], "big")
    return decode_jpeg(torch.frombuffer(plain, dtype=torch.uint8), mode="RGB")


def load(path: str) -> torch.Tensor:
    try:
        return decode(Path(path).read_bytes())
    except RuntimeError:  # not a JPEG
        with Image.open(path) as image:
            return v2.functional.pil_to_tensor(image.convert("RGB"))


def random_box(height: int, width: int) -> tuple[int, int, int, int]:
    """The crops of RandomResizedCrop, whose own draws cost a tenth of a sample's time."""
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1.0)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        h = round((area / ratio) ** 0.5)
        w = round((area * ratio) ** 0.5)
        if 0 < h <= height and 0 < w <= width:
            return random.randint(0, height - h), random.randint(0, width - w), h, w
    h = min(height, round(width * 4 / 3))
    w = min(width, round(height * 4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w


def transform(image: torch.Tensor) -> torch.Tensor:
    """v2's RandomResizedCrop and RandomHorizontalFlip, in three quarters of their time: the same
    kernel is quickest on channels-last pixels, and NumPy flips and reorders those in one pass."""
    top, left, h, w = random_box(*image.shape[1:])
    crop = image[None, :, top : top + h, left : left + w]
    crop = crop.contiguous(memory_format=torch.channels_last)
    pixels = torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True)[0].numpy()
    return torch.from_numpy((pixels[..., ::-1] if random.random() < 0.5 else pixels).copy())


def to_device(images: torch.Tensor, device: torch.device) -> torch.Tensor:
    images = images.to(device, non_blocking=True) / 255
    return v2.functional.normalize(images, MEAN, STD, inplace=True)
