"""A fingerprint of what a sample or a batch holds, the same in every process."""

import hashlib
import numbers
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 12  # objects may refer to each other in a circle


def digest(item: Any) -> bytes:
    """16 bytes that are equal for equal content: tensors, arrays, images, text, numbers, and
    containers or objects of them. Of an object that hides its content, only the type counts."""
    hasher = hashlib.sha256()
    _feed(hasher, item, _MAX_DEPTH)
    return hasher.digest()[:16]


def _feed(hasher: Any, item: Any, depth: int) -> None:
    """Adds an item to the hash, with its type and size, so that different items cannot run
    together.
    """
    if isinstance(item, torch.Tensor):
        _feed_tensor(hasher, item, depth)
    elif isinstance(item, bytes | bytearray | memoryview):
        hasher.update(b"%d:%b" % (len(item), bytes(item)))
    elif item is None or isinstance(item, str | int | float | numbers.Number | PurePath | Enum):
        hasher.update(f"{item!r};".encode())
    elif hasattr(item, "__array__") or hasattr(item, "__array_interface__"):
        array = np.asarray(item)
        hasher.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype.hasobject:
            _feed(hasher, array.tolist(), depth - 1)
        else:
            hasher.update(array.tobytes())
    else:
        parts = _parts(item) if depth > 0 else []
        hasher.update(f"{type(item).__name__}[{len(parts)}]".encode())
        for part in parts:
            _feed(hasher, part, depth - 1)


def _feed_tensor(hasher: Any, tensor: torch.Tensor, depth: int) -> None:
    if tensor.is_nested:
        _feed(hasher, tensor.unbind(), depth)
        return
    hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        _feed(hasher, (tensor.indices(), tensor.values()), depth)
        return
    try:
        hasher.update(tensor.numpy(force=True).tobytes())
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        hasher.update(tensor.float().numpy().tobytes())


def _parts(item: Any) -> list[Any]:
    """What a container or an object holds, in an order that is the same in every process."""
    if isinstance(item, Mapping):
        return sorted(item.items(), key=lambda entry: str(entry[0]))
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, set | frozenset):
        return sorted(map(digest, item))
    if callable(item):
        return []
    if hasattr(item, "__dict__"):
        return list(vars(item).values())
    if hasattr(item, "isoformat"):
        return [item.isoformat()]
    return [getattr(item, slot, None) for slot in getattr(item, "__slots__", ())]
