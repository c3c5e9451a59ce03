"""Serves `cv2.imread` and `cv2.imdecode` from the cache."""

import functools
import os
import sys
import types
from typing import Any

import numpy as np

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.arrays import add_array, read_array
from ddp_bench.loader.decoded.hooking import SERVING, Hook, hooks_everywhere
from ddp_bench.loader.decoded.sources import is_whole_image
from ddp_bench.loader.decoded.store import Store, key_of


def hooks() -> list[Hook]:
    """The hooks for OpenCV's two functions, or none if the script has replaced `imdecode`."""
    cv2: Any = sys.modules["cv2"]
    imdecode = cv2.imdecode  # a miss of either function decodes with this one
    if type(imdecode) is not types.BuiltinFunctionType:
        return []

    def decoded(store: Store, encoded: Any, flags: Any) -> Any:
        """The image, from the cache or decoded and added. None if the cache does not serve it."""
        if type(flags) is not int or not is_whole_image(encoded):
            return None
        key = key_of(encoded, "OpenCV", cv2.__version__, flags)
        if entry := store.find_counted(key):
            return read_array(store, entry)
        image = imdecode(np.frombuffer(encoded, np.uint8), flags)
        if type(image) is np.ndarray and image.flags.c_contiguous:
            add_array(store, key, image)
        return image

    def with_cache(stock: Any) -> Any:
        is_imread = stock.__name__ == "imread"

        @functools.wraps(stock)
        def decode_image(*args: Any, **kwargs: Any) -> Any:
            store = SERVING.store
            image = None
            others = [*args[1:], *kwargs.values()]  # only a call with just the flags is served
            if is_imread and not others:
                others = [cv2.IMREAD_COLOR]
            if store and args and len(others) == 1 and kwargs.keys() <= {"flags"}:
                encoded = _image_file(args[0]) if is_imread else _array_bytes(args[0])
                image = decoded(store, encoded, others[0])
            return stock(*args, **kwargs) if image is None else image

        return decode_image

    return [hook for n in ("imread", "imdecode") for hook in hooks_everywhere(cv2, n, with_cache)]


def _image_file(path: Any) -> bytes:
    """The bytes of a JPEG or PNG file. Any other gives no bytes, and so is not cached."""
    with suppress_in_script(OSError, ValueError):
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                if os.pread(file.fileno(), 4, 0).startswith((b"\xff\xd8", b"\x89PNG")):
                    return file.readall()
    return b""


def _array_bytes(array: Any) -> bytes:
    """The bytes of a flat uint8 array, and none for anything else."""
    plain = type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim == 1
    return array.tobytes() if plain else b""
