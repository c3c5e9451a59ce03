"""Serves an operator that turns a tensor of JPEG or PNG bytes into a tensor of pixels.

Both torchvision and TorchCodec decode images so. Only the operator is replaced, so the checks,
conversions and warnings of the functions around it stay the library's own.
"""

from typing import Any

import torch

from ddp_bench.loader.decoded.arrays import add_array, read_tensor
from ddp_bench.loader.decoded.hooking import SERVING, Hook, are_plain
from ddp_bench.loader.decoded.sources import is_whole_image
from ddp_bench.loader.decoded.store import key_of


def operator_hooks(owner: Any, names: tuple[str, ...], version: str) -> list[Hook]:
    """Hooks for those of the owner's attributes that are operators of torch."""
    operators = {name: getattr(owner, name, None) for name in names}
    return [
        Hook(owner, name, operator, _with_cache(operator, version))
        for name, operator in operators.items()
        if type(operator).__module__.startswith("torch.")
    ]


def _with_cache(operator: Any, version: str) -> Any:
    decoder = str(operator), version

    def decode_image(data: Any, *arguments: Any, **named: Any) -> Any:
        store = SERVING.store
        if not (store and _is_bytes(data) and are_plain(*arguments) and not named):
            return operator(data, *arguments, **named)
        encoded = data.numpy()
        if not is_whole_image(encoded):
            return operator(data, *arguments)
        key = key_of(encoded, decoder, arguments)
        if entry := store.find_counted(key):
            return read_tensor(store, entry)
        image = operator(data, *arguments)
        add_array(store, key, image)
        return image

    return decode_image


def _is_bytes(data: Any) -> bool:
    is_tensor = type(data) is torch.Tensor and data.dtype == torch.uint8 and data.is_cpu
    return is_tensor and data.ndim == 1 and data.is_contiguous()
