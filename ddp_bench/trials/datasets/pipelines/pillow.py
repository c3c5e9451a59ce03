"""The usual ImageNet pipeline: Pillow decodes and crops, and workers send normalized floats.

Use it as `ImageFolder(root, transform, loader=load)`.
"""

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
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)
