"""Serves the JPEG and PNG decoders of `torchvision.io` from the cache."""

import torch
import torchvision

from ddp_bench.loader.decoded.hooking import Hook
from ddp_bench.loader.decoded.tensor_images import operator_hooks


def hooks() -> list[Hook]:
    names = "decode_image", "decode_jpeg", "decode_png"
    return operator_hooks(torch.ops.image, names, torchvision.__version__)
