"""The device's part of a pipeline that sends uint8 images: converting and normalizing them."""

from typing import Any

import torch

# ImageNet's figures. A step takes as long with any others.
_MEAN = 0.449 * 255
_STD = 0.226 * 255


def normalized(batch: Any, device: torch.device) -> Any:
    """The batch with its uint8 images as floats on the device, for a step that expects floats."""
    if isinstance(batch, torch.Tensor) and batch.dtype == torch.uint8 and batch.ndim >= 4:
        return batch.to(device, non_blocking=True).float().sub_(_MEAN).div_(_STD)
    if type(batch) in (list, tuple):
        return type(batch)(normalized(part, device) for part in batch)
    if type(batch) is dict:
        return {key: normalized(part, device) for key, part in batch.items()}
    return batch
