"""Serves `cv2.imread` and `cv2.imdecode` from the cache."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ddp_bench.base.suppression import suppress
from ddp_bench.loader.decoded.store import ImageStore, is_whole_image, key_of

_TYPES = (np.dtype("uint8"), np.dtype("uint16"))


def install(store: ImageStore) -> None:
    """Also where a module has them from `from cv2 import imread`."""
    cv2: Any = sys.modules["cv2"]
    for name, encoded_of in (("imread", _file_bytes), ("imdecode", _array_bytes)):
        stock = getattr(cv2, name)
        cached = _cached(store, stock, encoded_of, (name, cv2.__version__))
        for module in list(sys.modules.values()):
            if type(module) is type(sys) and vars(module).get(name) is stock:
                setattr(module, name, cached)


def _cached(
    store: ImageStore, stock: Any, encoded_of: Callable[[Any], bytes], decoder: object
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def decode_image(*args: Any, **kwargs: Any) -> Any:
        flags = [*args[1:], *kwargs.values()]
        usual = args and kwargs.keys() <= {"flags"} and all(type(flag) is int for flag in flags)
        encoded = encoded_of(args[0]) if usual and len(flags) <= 1 else b""
        if not is_whole_image(encoded):
            return stock(*args, **kwargs)
        key = key_of(encoded, decoder, flags)
        if entry := store.find(key):
            *shape, kind = entry.numbers
            store.read_into(entry, image := np.empty([n for n in shape if n], _TYPES[kind]))
            return image
        image = stock(*args, **kwargs)
        plain = type(image) is np.ndarray and image.dtype in _TYPES and image.flags.c_contiguous
        if plain and not store.full and encoded_of(args[0]) == encoded:
            height, width, channels = (*image.shape, 0)[:3]
            with suppress(OSError):
                store.add(key, image, (height, width, channels, _TYPES.index(image.dtype)))
        return image

    return decode_image


def _file_bytes(path: Any) -> bytes:
    with suppress(OSError, ValueError):
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return file.readall()
    return b""


def _array_bytes(array: Any) -> bytes:
    plain = type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim == 1
    return array.tobytes() if plain else b""
