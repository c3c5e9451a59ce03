"""Reading one image file of any kind as RGB, or saying why it cannot be done."""

import errno
import io
import os
import warnings

from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 89_000_000  # about where Pillow suspects a decompression bomb
_TOO_LARGE = f"too large: over {MAX_PIXELS // 10**6} megapixels"
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")


class BadImage(Exception):
    """An image file cannot be used. The message is the reason, in a few words."""


def read_rgb(path: str) -> Image.Image:
    """Decodes an image file as RGB. Raises `BadImage` if the file is at fault."""
    try:
        # Pillow warns of odd EXIF data and palettes, which would flood the terminal.
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not file.peek(1):
                raise BadImage("empty")
            try:
                return _to_rgb(Image.open(file))
            # Pillow refuses a PNG with too much metadata, so try once more without that.
            except ValueError:
                file.seek(0)
                if file.read(len(_PNG)) != _PNG:
                    raise
                return _to_rgb(Image.open(_without_metadata(file)))
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # decoders raise errors of many kinds
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            raise  # the setting under trial is at fault, and must fail
        raise BadImage(_reason(error)) from error


def _without_metadata(chunks: io.BufferedReader) -> io.BytesIO:
    """The PNG without its colour profile and text, which Pillow refuses above 1 MB and does not
    need for the pixels. Raising that limit would raise it for the user's code too."""
    data = chunks.read()
    kept = [_PNG]
    at = 0
    while at < len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4], "big")  # length, type, data, checksum
        if data[at + 4 : at + 8] not in _PNG_METADATA or end > len(data):
            kept.append(data[at:end])
        at = end
    return io.BytesIO(b"".join(kept))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    if image.mode.startswith("I;16"):  # converting alone would clip it to white
        image = image.convert("I").point(lambda value: value * (1 / 257))
    return image.convert("RGB")


def _reason(error: Exception) -> str:
    """Why an image could not be loaded, in a few words."""
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "not an image"
    if isinstance(error, OSError) and error.errno:
        return f"unreadable: {os.strerror(error.errno)}"
    return "truncated" if "truncated" in str(error).lower() else f"corrupt: {error}"
