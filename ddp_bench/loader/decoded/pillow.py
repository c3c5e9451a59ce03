"""Serves Pillow's JPEG and PNG pixels from the cache.

Only the decoder is replaced. Pillow still opens the file and runs its own `load`, so the mode, the
palette, `info`, EXIF, warnings and errors are its own.
"""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import PIL
from PIL import Image, ImageFile

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.hooking import SERVING, Hook, is_own_function
from ddp_bench.loader.decoded.sources import is_whole_image
from ddp_bench.loader.decoded.store import key_of

_DECODER = "ddp_bench"
_CLASSES = ("PIL.JpegImagePlugin.JpegImageFile", "PIL.PngImagePlugin.PngImageFile")
_MOST_ENCODED_BYTES = 2**26


class _FromCache(ImageFile.PyDecoder):
    """A Pillow decoder whose argument is the pixels."""

    _pulls_fd = True

    def decode(self, buffer: Any) -> tuple[int, int]:
        """Sets all the pixels at once. To Pillow, (-1, 0) means finished with no error."""
        pixels, is_jpeg = self.args[:2]
        self.set_as_raw(pixels)
        if is_jpeg and self.fd:  # Pillow itself reads on to a PNG's end
            self.fd.seek(0, os.SEEK_END)
        return -1, 0


def hooks() -> list[Hook]:
    """The hook for `ImageFile.load`, which every Pillow image calls to decode itself."""
    stock_load = ImageFile.ImageFile.load

    @functools.wraps(stock_load)
    def load(self: Any) -> Any:
        store = SERVING.store
        encoded = None
        if store and self.tile:
            with suppress_in_script(Exception):
                encoded = _encoded(self)
        if store is None or encoded is None:
            return stock_load(self)
        with _reading_from(self, encoded):
            if not is_whole_image(encoded):
                return stock_load(self)
            # A tile names a decoder, a box, an offset and the decoder's arguments. On a hit it is
            # swapped for one that names our decoder.
            tile = self.tile[0]
            lenient = ImageFile.LOAD_TRUNCATED_IMAGES
            key = key_of(encoded, PIL.__version__, self.mode, tuple(tile), lenient)
            if entry := store.find_counted(key):
                fields = _DECODER, tile[1], tile[2], (store.read(entry), self.format == "JPEG")
                self.tile = [type(tile)(*fields) if hasattr(tile, "_fields") else fields]
            access = stock_load(self)
        if not (entry or store.full):
            store.add(key, data=Image.Image.tobytes(self))
        return access

    if not is_own_function(stock_load, ImageFile):
        return []
    Image.register_decoder(_DECODER, _FromCache)
    return [Hook(ImageFile.ImageFile, "load", stock_load, load)]


def _encoded(image: Any) -> bytes | None:
    """The bytes of the image's file, if it is about to be decoded in the usual way; else None."""
    kind = type(image)
    file = image.fp
    usual = (
        f"{kind.__module__}.{kind.__name__}" in _CLASSES
        and not (image.decoderconfig or getattr(image, "is_animated", False))  # as after `draft`
        and len(image.tile) == 1
        and tuple(image.tile[0][1]) == (0, 0, *image.size)
    )
    if usual and type(file) is io.BytesIO:
        return file.getvalue() if len(file.getvalue()) <= _MOST_ENCODED_BYTES else None
    if usual and type(file) is io.BufferedReader and type(file.raw) is io.FileIO:
        size = os.fstat(file.fileno()).st_size
        if 0 < size <= _MOST_ENCODED_BYTES:
            data = os.pread(file.fileno(), size, 0)
            return data if len(data) == size else None
    return None


@contextmanager
def _reading_from(image: Any, encoded: bytes) -> Iterator[None]:
    """Has Pillow decode the bytes that we have read and hashed, so that it reads no file again.

    Afterwards the image's own file is where Pillow would have left it, or closed.
    """
    file = image.fp
    memory = io.BytesIO(encoded)
    memory.seek(file.tell())
    readers = [image, image.png] if getattr(image, "png", None) else [image]
    for reader in readers:
        reader.fp = memory
    try:
        yield
    finally:
        for reader in readers:
            if reader.fp is memory:
                reader.fp = file
        if memory.closed:
            file.close()
        else:
            file.seek(memory.tell())
