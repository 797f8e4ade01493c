"""Encodes images as the content of a file."""

import io
from typing import Any

from PIL import Image


def encode_image(image: Image.Image, suffix: str = ".jpg", **options: Any) -> bytes:
    """Returns `image` in the format of `suffix`, or as JPEG if Pillow cannot write that. `options` go to `save`."""
    image_format = Image.registered_extensions().get(suffix.lower())
    image_format = image_format if image_format in Image.SAVE else "JPEG"
    defaults = {"compression": "tiff_lzw"} if image_format == "TIFF" else {"quality": 90, "compress_level": 1}
    image.save(buffer := io.BytesIO(), image_format, **defaults | options)
    return buffer.getvalue()
