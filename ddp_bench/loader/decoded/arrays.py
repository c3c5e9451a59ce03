"""Keeps NumPy arrays and tensors in the cache, and gives each back with its type and strides."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_bench.loader.decoded.store import Entry, Store

_INT16_SCALE = 2**15


class Layout(NamedTuple):
    """How an array lay in memory, and what else its decoder returned with it."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    as_int16: bool  # the floats are stored as the 16-bit samples that they were made from
    extra: Any


def add_array(store: Store, key: bytes, array: Any, extra: Any = None, audio: bool = False) -> None:
    """Adds an array or a CPU tensor. `extra` comes back as `Layout.extra`.

    With `audio`, floats are stored as 16-bit samples where that loses nothing.
    """
    if store.full:
        return
    if torch.is_tensor(array):
        values = array.numpy()
        strides = array.stride()
    else:
        values = array
        strides = tuple(stride // values.itemsize for stride in values.strides)
    data = np.ascontiguousarray(_in_memory_order(values))
    narrow = _as_int16(data) if audio else None
    layout = Layout(values.dtype.str, values.shape, strides, narrow is not None, extra)
    store.add(key, tuple(layout), (data if narrow is None else narrow).reshape(-1))


def layout_of(entry: Entry) -> Layout:
    return Layout(*entry.facts)


def read_array(store: Store, entry: Entry) -> Any:
    """A new NumPy array with the entry's values. The stored one must have been C-contiguous."""
    layout = layout_of(entry)
    array = np.empty(layout.shape, layout.dtype)
    fill(store, entry, array)
    return array


def read_tensor(store: Store, entry: Entry) -> torch.Tensor:
    """A new tensor with the entry's values."""
    layout = layout_of(entry)
    tensor = empty_tensor(layout.dtype, layout.shape, layout.strides)
    fill(store, entry, tensor.numpy())
    return tensor


def empty_tensor(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    torch_dtype = getattr(torch, np.dtype(dtype).name)
    return torch.empty_strided(shape, strides, dtype=torch_dtype, device="cpu")


def fill(store: Store, entry: Entry, target: Any) -> None:
    """Copies the entry's values into an array that has its shape and its strides."""
    target = _in_memory_order(target)
    as_int16 = layout_of(entry).as_int16
    if not target.size:
        return
    if target.flags.c_contiguous and not as_int16:
        store.read_into(entry, target)
        return
    stored = np.empty(target.shape, np.int16 if as_int16 else target.dtype)
    store.read_into(entry, stored)
    target[...] = stored
    if as_int16:
        target *= 1 / _INT16_SCALE


def _in_memory_order(array: Any) -> Any:
    """A view whose last axis has the smallest stride, as a channels-last image needs."""
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def _as_int16(samples: Any) -> Any:
    """The 16-bit samples that give exactly these floats, or None if there are none.

    Most audio has 16 bits, and so takes a half or a quarter of the memory.
    """
    if samples.dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):
        scaled = samples * _INT16_SCALE
        narrow = scaled.astype(np.int16)
    bits = f"u{samples.itemsize}"  # which tell -0.0 from 0.0
    is_exact = np.array_equal(narrow.astype(samples.dtype).view(bits), scaled.view(bits))
    return narrow if is_exact else None
