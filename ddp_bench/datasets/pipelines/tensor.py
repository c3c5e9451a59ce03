"""JPEGs are decoded straight to tensors and cropped as uint8, and workers send uint8.

Use it as `ImageFolder(root, transform, loader=load)`, and call `to_device` in the training step.
"""

from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2

try:
    from torchcodec.decoders import decode_jpeg
except (ImportError, OSError, RuntimeError):  # absent, or built for another torch
    from torchvision.io import decode_jpeg

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def decode(data: bytes) -> torch.Tensor:
    # TorchCodec rotates a photo as its EXIF block says. Pillow does not, so hide the block.
    plain = bytearray(data.replace(b"Exif\0\0", b"Skip\0\0", 1))
    return decode_jpeg(torch.frombuffer(plain, dtype=torch.uint8), mode="RGB")


def load(path: str) -> torch.Tensor:
    try:
        return decode(Path(path).read_bytes())
    except RuntimeError:  # not a JPEG
        with Image.open(path) as image:
            return v2.functional.pil_to_tensor(image.convert("RGB"))


def transform(image: torch.Tensor) -> torch.Tensor:
    """RandomResizedCrop(224) and RandomHorizontalFlip(), without the classes' overhead."""
    box = v2.RandomResizedCrop.get_params(image, scale=[0.08, 1.0], ratio=[3 / 4, 4 / 3])
    image = v2.functional.resized_crop(image, *box, size=[224, 224])
    return image.flip(-1) if torch.rand(1) < 0.5 else image


def to_device(images: torch.Tensor, device: torch.device) -> torch.Tensor:
    images = images.to(device, non_blocking=True) / 255
    return v2.functional.normalize(images, MEAN, STD, inplace=True)
