"""Finding an image classifier's input in a batch of any structure."""

from typing import Any

import numpy as np
import torch

from ddp_bench.base.errors import UserError
from ddp_bench.loader.inspection.batches import leaves

_CHANNELS = (1, 3)


def images_and_labels(batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The largest N×C×H×W tensor, and the first N whole numbers, if there are any.

    Nothing is copied, so a pinned batch stays pinned.
    """
    tensors = [torch.as_tensor(leaf) for leaf in leaves(batch) if _is_numeric(leaf)]
    stacks = [stack for stack in map(_channels_first, tensors) if stack is not None]
    if not stacks:
        shapes = ", ".join("×".join(map(str, each.shape)) or "a scalar" for each in tensors[:4])
        raise UserError(
            f"--model needs batches of N×3×H×W images, and this one holds {shapes or 'no tensor'}: "
            "give your own --step, or --step-time."
        )
    images = max(stacks, key=torch.numel)
    labels = (
        each.reshape(-1)
        for each in tensors
        if each.ndim <= 2 and each.numel() == len(images) and not each.is_floating_point()
    )
    return images, next(labels, None)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "fiub"
    return isinstance(leaf, torch.Tensor)


def _channels_first(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor as N×C×H×W, or None if it does not look like a batch of images."""
    if tensor.ndim != 4:
        return None
    if tensor.shape[1] in _CHANNELS:
        return tensor
    return tensor.permute(0, 3, 1, 2) if tensor.shape[3] in _CHANNELS else None
