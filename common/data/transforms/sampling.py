"""Samples augmentation parameters. They depend only on the annotated size, so no image is decoded."""

import dataclasses

import cv2
import numpy as np
from jaxtyping import Float

from common.config.augmentation import DETR_CROP_RANGE, DETR_SHORT_SIDES, AugmentationConfig
from common.spec import Preprocessing, Size, fit_long_side, fit_short_side

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass(frozen=True)
class TransformParams:
    """A crop, a resize, an optional horizontal flip and an optional color transform."""

    crop_box: tuple[float, float, float, float]  # x0, y0, x1, y1, normalized by the image's size.
    size: Size  # Of the output.
    is_flipped: bool = False
    color_matrix: Float[np.ndarray, "3 4"] | None = None  # An affine map of RGB values in 0..255.
    min_visibility: float = 0.0  # A box with at most this fraction of its area inside the crop is dropped.


def sample_transform(
    size: Size, augmentation: AugmentationConfig, preprocessing: Preprocessing, rng: np.random.Generator
) -> TransformParams:
    """Returns random parameters for an image whose original (height, width) is `size`."""
    if augmentation.recipe == "detr":
        transform = _sample_crop_and_resize(size, preprocessing, rng)
    else:
        transform = _sample_scale_and_crop(size, augmentation, preprocessing, rng)
    is_flipped = augmentation.flip and rng.random() < 0.5
    color_matrix = _sample_color_matrix(augmentation.colour, rng) if augmentation.colour else None
    return dataclasses.replace(transform, is_flipped=is_flipped, color_matrix=color_matrix)


def _sample_crop_and_resize(size: Size, preprocessing: Preprocessing, rng: np.random.Generator) -> TransformParams:
    """Samples DETR's recipe. Its output sizes are for a short side of 800, and scale with `preprocessing.size`."""
    crop_box = (0.0, 0.0, 1.0, 1.0)
    if rng.random() < 0.5:
        scaled_size = fit_short_side(size, int(rng.choice(DETR_SHORT_SIDES)), np.inf)
        min_side, max_side = DETR_CROP_RANGE
        height, width = (int(rng.integers(min_side, min(side, max_side) + 1)) for side in scaled_size)
        size = height, width
        crop_box = _make_crop_box(scaled_size, size, *rng.integers(np.subtract(scaled_size, size) + 1).tolist())
    short_side = int(rng.integers(15, 26)) * preprocessing.size // 25  # 480, 512, ..., 800
    if preprocessing.resize == "square":
        return TransformParams(crop_box, fit_long_side(size, short_side))
    return TransformParams(crop_box, fit_short_side(size, short_side, preprocessing.max_size))


def _sample_scale_and_crop(
    size: Size, augmentation: AugmentationConfig, preprocessing: Preprocessing, rng: np.random.Generator
) -> TransformParams:
    """Samples scale jitter, then a crop to the padded shape.

    The `pix2seq` recipe samples one offset for both axes, and keeps boxes that are barely visible. `zoom` samples two
    offsets, and drops such boxes.
    """
    is_pix2seq, evaluation_size = augmentation.recipe == "pix2seq", preprocessing.compute_resized_size(size)
    scale = rng.uniform(min(augmentation.scales), max(augmentation.scales))
    scaled_size = fit_long_side(size, max(evaluation_size) * scale)
    padded_shape = preprocessing.compute_padded_shape([evaluation_size])
    crop_size = min(scaled_size[0], padded_shape[0]), min(scaled_size[1], padded_shape[1])
    offsets = rng.random(1 if is_pix2seq else 2) * np.subtract(scaled_size, crop_size)
    crop_box = _make_crop_box(scaled_size, crop_size, *offsets.astype(int).tolist())
    return TransformParams(crop_box, crop_size, min_visibility=0 if is_pix2seq else 0.3)


def _make_crop_box(image_size: Size, crop_size: Size, top: int, left: int) -> tuple[float, float, float, float]:
    height, width = image_size
    return left / width, top / height, (left + crop_size[1]) / width, (top + crop_size[0]) / height


def _sample_color_matrix(strength: float, rng: np.random.Generator) -> Float[np.ndarray, "3 4"]:
    """Returns brightness, contrast, saturation and hue jitter as one affine map of RGB."""
    brightness, contrast, saturation = 1 + 0.8 * strength * rng.uniform(-1, 1, 3)
    hue_angle = 2 * np.pi * 0.2 * strength * rng.uniform(-1, 1)
    to_grayscale = np.tile(_LUMA_WEIGHTS, (3, 1))
    hue_rotation, _ = cv2.Rodrigues(np.full(3, hue_angle / 3**0.5))  # About the gray axis.
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * to_grayscale) @ hue_rotation
    return brightness * np.column_stack([matrix, np.full(3, 128 * (1 - contrast))])
