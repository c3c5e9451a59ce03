"""Serves Pillow's JPEG and PNG pixels from the cache.

Only the decoder is replaced. Pillow still opens the file and runs its own `load`, so the mode, the
palette, `info`, EXIF, warnings and errors are its own.
"""

import functools
import io
import os
from typing import Any

from ddp_bench.base.signals import raised_by_handler
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.decoded.store import ImageStore, is_whole_image, key_of

_DECODER = "ddp_bench"
_CLASSES = ("PIL.JpegImagePlugin.JpegImageFile", "PIL.PngImagePlugin.PngImageFile")
_MOST_ENCODED_BYTES = 2**26


def install(store: ImageStore) -> None:
    import PIL
    from PIL import Image, ImageFile

    class FromCache(ImageFile.PyDecoder):
        _pulls_fd = True

        def decode(self, buffer: Any) -> tuple[int, int]:
            pixels, is_jpeg = self.args[:2]
            self.set_as_raw(pixels)
            if is_jpeg and self.fd:  # Pillow itself reads on to a PNG's end
                self.fd.seek(0, os.SEEK_END)
            return -1, 0

    stock_load = ImageFile.ImageFile.load

    @functools.wraps(stock_load)
    def load(self: Any) -> Any:
        try:
            encoded = _encoded(self) if self.tile else None
        except Exception as error:
            if raised_by_handler(error):
                raise
            encoded = None
        if encoded is None:
            return stock_load(self)
        tile, lenient = self.tile[0], ImageFile.LOAD_TRUNCATED_IMAGES
        key = key_of(encoded, PIL.__version__, self.mode, tuple(tile), lenient)
        if entry := store.find(key):
            fields = _DECODER, tile[1], tile[2], (store.read(entry), self.format == "JPEG")
            self.tile = [type(tile)(*fields) if hasattr(tile, "_fields") else fields]
            return stock_load(self)
        if store.full:
            return stock_load(self)
        with _SameBytes(self.fp, encoded) as source:
            access = stock_load(self)
            with suppress(OSError, ValueError):
                if source.is_unchanged():
                    store.add(key, Image.Image.tobytes(self))
        return access

    Image.register_decoder(_DECODER, FromCache)
    ImageFile.ImageFile.load = load  # type: ignore[method-assign]


def _encoded(image: Any) -> bytes | None:
    """The image's file, if it is about to be decoded in the usual way."""
    kind, file = type(image), image.fp
    usual = (
        f"{kind.__module__}.{kind.__name__}" in _CLASSES
        and not (image.decoderconfig or getattr(image, "is_animated", False))  # as after `draft`
        and len(image.tile) == 1
        and tuple(image.tile[0][1]) == (0, 0, *image.size)
    )
    on_disk = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
    if not (usual and (on_disk or type(file) is io.BytesIO)):
        return None
    if (size := file.seek(0, os.SEEK_END)) > _MOST_ENCODED_BYTES:
        return None
    file.seek(0)
    encoded: bytes = file.read(size)
    return encoded if is_whole_image(encoded) else None


class _SameBytes:
    """Tells whether a file was changed while it was decoded, by when Pillow may have closed it."""

    def __init__(self, file: Any, encoded: bytes) -> None:
        self._encoded, self._in_memory, self._copy = encoded, type(file) is io.BytesIO, -1
        with suppress(OSError):
            self._copy = os.dup(file.fileno())

    def is_unchanged(self) -> bool:
        return self._in_memory or os.pread(self._copy, len(self._encoded) + 1, 0) == self._encoded

    def __enter__(self) -> "_SameBytes":
        return self

    def __exit__(self, *error: object) -> None:
        if self._copy >= 0:
            os.close(self._copy)
