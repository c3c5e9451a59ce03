"""Serves TorchCodec's JPEG and PNG decoders from the cache."""

import sys

import torchcodec

from ddp_bench.loader.decoded.hooking import Hook
from ddp_bench.loader.decoded.tensor_images import operator_hooks


def hooks() -> list[Hook]:
    module = sys.modules[torchcodec.decoders.decode_jpeg.__module__]
    return operator_hooks(module, ("_decode_jpeg", "_decode_png"), torchcodec.__version__)
