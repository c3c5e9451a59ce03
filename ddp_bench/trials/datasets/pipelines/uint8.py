"""Pillow decodes and crops, and workers send uint8, which is a quarter of the bytes.

Use it as `ImageFolder(root, transform, loader=load)`, and call `to_device` in the training step.
"""

import torch
from PIL import Image
from torchvision import transforms

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


def load(path: str) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


transform = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
)


def to_device(images: torch.Tensor, device: torch.device) -> torch.Tensor:
    images = images.to(device, non_blocking=True) / 255
    return transforms.functional.normalize(images, MEAN, STD, inplace=True)
