"""Converts pixel arrays of any dtype to uint8."""

from collections.abc import Mapping

import cv2
import numpy as np
from jaxtyping import Shaped, UInt8

from common.errors import UserError
from common.spec import SixteenBitRule

_MAX_UNIT_VALUE = 2  # Interpolation overshoots the range 0..1.


def stretch_contrast(pixels: Shaped[np.ndarray, "height width ..."]) -> UInt8[np.ndarray, "height width ..."]:
    """Returns `pixels` with their range mapped to 0..255. Isolated dead or hot pixels do not extend the range."""
    if pixels.dtype.kind == "u" and not (pixels % 257).any():  # An 8-bit image that was saved with 16 bits.
        return (pixels // 257).astype(np.uint8)
    values = pixels.astype(np.float32)
    if not (is_finite := np.isfinite(values)).all():
        values[~is_finite] = values[is_finite].min() if is_finite.any() else 0
    filtered = cv2.medianBlur(values, 3)
    inliers = filtered if filtered.min() < filtered.max() else values
    low, high = float(inliers.min()), float(inliers.max())
    return np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)


def convert_to_uint8(pixels: np.ndarray, sixteen_bit: SixteenBitRule, float_scale: int | None = None) -> np.ndarray:
    """Returns `pixels` as uint8. `float_scale`, 255 or 1, multiplies floats, and by default is inferred from them."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "buif":
        raise UserError(f"expected pixels of dtype uint8, not {pixels.dtype}")
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        if sixteen_bit == "stretch":
            return stretch_contrast(pixels)
        scale = 1 / 257
    elif not -0.01 <= pixels.min() <= pixels.max() <= 255.5:
        low, high = float(pixels.min()), float(pixels.max())
        raise UserError(f"pixel values range from {low:g} to {high:g}; expected 0 to 255, or 0 to 1, not normalized")
    else:
        scale = (float_scale or choose_float_scale({0: pixels})) if pixels.dtype.kind in "bf" else 1
    return np.rint(pixels * np.float32(scale)).clip(0, 255).astype(np.uint8)


def choose_float_scale(arrays: Mapping[int, np.ndarray]) -> int:
    """Returns one factor for all float `arrays`, keyed by their index in the input: 255 if they are in 0..1, else 1."""
    maxima = {index: float(array.max(initial=0)) for index, array in arrays.items()}
    in_unit_range = [index for index, maximum in maxima.items() if maximum < _MAX_UNIT_VALUE]
    if len(in_unit_range) == len(arrays):
        return 255
    if ambiguous := [index for index in in_unit_range if (arrays[index] % 1).any()]:
        brightest = max(maxima, key=maxima.__getitem__)
        raise UserError(
            f"The float image at index {ambiguous[0]} has values up to {maxima[ambiguous[0]]:g}, and the one at index "
            f"{brightest} up to {maxima[brightest]:g}, so their range is ambiguous. Convert them to uint8."
        )
    return 1
