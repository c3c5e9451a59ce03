"""Smaller copies of the images, made once and then read by the `tensor` pipeline.

This changes the pixels: a crop is enlarged from fewer of them, and they are compressed again.
"""

import io

from PIL import Image

SHORT_SIDE = 256


def smaller_jpeg(image: Image.Image) -> bytes:
    if (scale := SHORT_SIDE / min(image.size)) < 1:
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.BILINEAR)
    file = io.BytesIO()
    image.convert("RGB").save(file, "JPEG", quality=90, comment=b"")
    return file.getvalue()
