"""Applies sampled augmentation parameters to a record's pixels and boxes."""

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from common.boxes import compute_area
from common.data.records import Record
from common.data.transforms.sampling import TransformParams
from common.images.decoding import read_image
from common.spec import Preprocessing


def apply_transform(
    record: Record, transform: TransformParams, preprocessing: Preprocessing
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns the record's transformed image, of size `transform.size`. One warp crops, resizes and flips it."""
    (x0, y0, x1, y1), (height, width) = transform.crop_box, transform.size
    scaled_size = int(np.ceil(height / (y1 - y0))), int(np.ceil(width / (x1 - x0)))  # Of the image before the crop.
    pixels = np.asarray(read_image(record.picture, min_size=scaled_size, sixteen_bit=preprocessing.sixteen_bit))
    is_downscaled = pixels.shape[0] > 1.5 * scaled_size[0] or pixels.shape[1] > 1.5 * scaled_size[1]
    if is_downscaled and preprocessing.antialias:
        pixels = cv2.resize(pixels, scaled_size[::-1], interpolation=cv2.INTER_AREA)

    # Maps the center of each output pixel to its subpixel position in the source.
    source_height, source_width = pixels.shape[:2]
    if transform.is_flipped:
        x0, x1 = x1, x0
    dx, dy = (x1 - x0) * source_width / width, (y1 - y0) * source_height / height
    to_source = np.array([[dx, 0, x0 * source_width + (dx - 1) / 2], [0, dy, y0 * source_height + (dy - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    pixels = cv2.warpAffine(pixels, to_source, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return pixels if transform.color_matrix is None else cv2.transform(pixels, transform.color_matrix)


def transform_boxes(
    record: Record, transform: TransformParams
) -> tuple[Float[np.ndarray, "objects 4"], Int[np.ndarray, " objects"]]:
    """Returns the boxes to train on, as x0, y0, x1, y1 normalized by the transformed image's size, and their labels."""
    crop_min, crop_max = np.array(transform.crop_box[:2]), np.array(transform.crop_box[2:])
    boxes = (record.boxes / np.tile([record.width, record.height], 2)).clip(0, 1)
    boxes = (boxes - np.tile(crop_min, 2)) / np.tile(crop_max - crop_min, 2)
    clipped = boxes.clip(0, 1)
    # Limiting the area to the crop's keeps an object that fills much of the crop, however much of it lies outside.
    is_kept = ~record.crowd & (compute_area(clipped) > transform.min_visibility * compute_area(boxes).clip(max=1))
    if transform.is_flipped:
        clipped = clipped[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    return clipped[is_kept], record.labels[is_kept]
