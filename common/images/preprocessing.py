"""Turns images into a network's input. The host resizes them, and the device normalizes and pads them."""

import cv2
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8
from PIL import Image

from common.images.decoding import read_image
from common.images.sources import LazyImageSource
from common.spec import Preprocessing, Size


def load_resized_image(
    preprocessing: Preprocessing, source: LazyImageSource, size: Size
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns the image resampled to `size`, a (height, width), as the official evaluation code does it."""
    # Decoding at twice the size leaves the last reduction to the filter that the weights were trained with.
    min_size = (2 * size[0], 2 * size[1]) if preprocessing.antialias else None
    image = read_image(source, min_size=min_size, sixteen_bit=preprocessing.sixteen_bit)
    if not preprocessing.antialias:
        return cv2.resize(np.asarray(image), size[::-1], interpolation=cv2.INTER_LINEAR_EXACT)
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def normalize_images(
    preprocessing: Preprocessing, pixels: UInt8[Array, "batch height width 3"], sizes: Int[Array, "batch 2"]
) -> Float[Array, "batch height width 3"]:
    """Returns standardized images, with the padding value outside each image's (height, width) in `sizes`."""
    mean, deviation = np.array(preprocessing.mean, np.float32), np.array(preprocessing.deviation, np.float32)
    padding_value = (
        (preprocessing.padding - mean) / deviation
        if preprocessing.resize == "square" and preprocessing.padding is not None
        else 0
    )
    images = pixels.astype(np.float32) * (1 / (255 * deviation)) - mean / deviation
    mask = make_padding_mask(sizes, *pixels.shape[1:3])
    return pixels.__array_namespace__().where(mask[..., None], images, padding_value)


def make_padding_mask(sizes: Int[Array, "batch 2"], height: int, width: int) -> Bool[Array, "batch height width"]:
    """Returns a mask that is True on each image, at the top left, and False on its padding.

    `sizes` has each image's (height, width). `height` and `width` are the padded shape.
    """
    arange = sizes.__array_namespace__().arange  # In an export, the sides are symbolic, which NumPy rejects.
    return (sizes[:, 0, None, None] > arange(height)[:, None]) & (sizes[:, 1, None, None] > arange(width))
